"""The request of one condition, with all that it takes to send it again."""

from typing import NamedTuple

from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.conditions import Condition
from evalkit.store.manifest import ExampleRequest
from evalkit.store.race import Backend
from evalkit.task.variant import TaskVariant


class MeasuredRequest(NamedTuple):
    sent: ExampleRequest
    items: list[dict[str, str]]  # the fields of those that it asked about
    variant: TaskVariant
    backend: Backend
    concurrency: int


def measured_request(backend: ScoredBackend, condition: Condition) -> MeasuredRequest | None:
    setup, panel = backend.facts.setups[condition.variant], backend.run.panel
    variant = backend.run.variants[condition.variant].constrained(setup.form)
    if not panel or not setup.request or not isinstance(variant, TaskVariant):
        return None
    fields = {item.id: item.fields for item in panel.items}
    items = [fields[key] for key in variant.first_request.items]
    at_once = condition.concurrency
    if condition.load.rate:
        passes = backend.conditions[condition]
        at_once = max(sum(c.peak_in_flight for c in one.facts.end.clients) for one in passes)
    return MeasuredRequest(setup.request, items, variant, backend.config, at_once)
