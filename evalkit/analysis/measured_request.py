"""The request that a condition was measured with, and what is needed to send it again."""

from typing import NamedTuple

import msgspec

from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.conditions import Condition
from evalkit.store.manifest import ExampleRequest
from evalkit.store.race import Backend
from evalkit.task.prompts import renderer
from evalkit.task.variant import TaskVariant


class MeasuredRequest(NamedTuple):
    """An example request, with the variant, backend and concurrency that it was sent with."""

    sent: ExampleRequest
    items: list[dict[str, str]]  # the fields of those that it asked about
    variant: TaskVariant
    backend: Backend
    concurrency: int

    def without_the_rows(self) -> "MeasuredRequest":
        """Return it with a placeholder for each item, which may be a private row."""
        items = [{field: f"Your {field} goes here" for field in item} for item in self.items]
        render = renderer(self.variant.task.template)
        prompts = {str(number): render(str(number), item) for number, item in enumerate(items)}
        messages = self.variant.shape.requests(prompts, 0)[0].messages()
        sent = msgspec.structs.replace(self.sent, body=self.sent.body | {"messages": messages})
        return self._replace(sent=sent, items=items)


def measured_request(backend: ScoredBackend, condition: Condition) -> MeasuredRequest | None:
    """Return the example request of a condition, or None if the run did not record one."""
    setup = backend.facts.setups[condition.variant]
    panel = backend.run.panel
    variant = backend.run.variants[condition.variant].constrained(setup.form)
    if not panel or not setup.request or not isinstance(variant, TaskVariant):
        return None
    fields = {item.id: item.fields for item in panel.items}
    items = [fields[key] for key in variant.first_request.items]
    at_once = condition.concurrency
    if condition.load.rate:
        passes = backend.conditions[condition]
        at_once = max(sum(c.peak_in_flight for c in scored.facts.end.clients) for scored in passes)
    request = MeasuredRequest(setup.request, items, variant, backend.config, at_once)
    return request.without_the_rows() if backend.run.has_private_rows else request
