"""The request that a condition was measured with, and what is needed to send it again."""

from typing import NamedTuple

from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.conditions import Condition
from evalkit.store.manifest import ExampleRequest
from evalkit.store.race import Backend
from evalkit.task.variant import TaskVariant


class MeasuredRequest(NamedTuple):
    """An example request, with the variant, backend and concurrency that it was sent with."""

    sent: ExampleRequest
    items: list[dict[str, str]]  # the fields of those that it asked about
    variant: TaskVariant
    backend: Backend
    concurrency: int


def measured_request(backend: ScoredBackend, condition: Condition) -> MeasuredRequest | None:
    """Return the example request of a condition, or None if the run did not record one."""
    setup, panel = backend.facts.setups[condition.variant], backend.run.panel
    variant = backend.run.variants[condition.variant].constrained(setup.form)
    if not panel or not setup.request or not isinstance(variant, TaskVariant):
        return None
    fields = {item.id: item.fields for item in panel.items}
    items = [fields[key] for key in variant.first_request.items]
    at_once = condition.concurrency
    if condition.load.rate:
        passes = backend.conditions[condition]
        at_once = max(sum(c.peak_in_flight for c in scored.facts.end.clients) for scored in passes)
    return MeasuredRequest(setup.request, items, variant, backend.config, at_once)
