"""Choose how a backend is asked for a bare answer: the constraint, and the answer's opening."""

from collections import Counter

from evalkit.execution.sender import Requester
from evalkit.task.shapes.config import OutputConstraint, UnsupportedShape
from evalkit.task.shapes.prefilled import opening_in
from evalkit.task.variant import TaskVariant
from evalkit.workflows.preflight.constraints import unenforced

_MOST_SAMPLES, _CLEAR_LEAD = 11, 3
_OPENING_TOKENS = 32


async def constrained_for(
    requester: Requester, variant: TaskVariant, *, check: bool
) -> TaskVariant:
    """Return the variant with an output constraint that the backend enforces.

    Raises UnsupportedShape if the backend cannot take the variant's shape.
    """
    if not variant.shape.needs_a_constraint:
        return variant
    constraint, one_item = requester.endpoint.engine.constraint, list(variant.prompts)[:1]
    constrained = variant.constrained(OutputConstraint(constraint))
    if constrained.requests(one_item)[0].prefill:
        constrained = variant.constrained(
            OutputConstraint(constraint, await _usual_opening(requester, variant))
        )
    if not check or constraint == "object" or variant.thinks:
        return constrained
    if escape := await unenforced(requester, constrained.requests(one_item)[0]):
        try:
            return variant.constrained(OutputConstraint("object"))
        except UnsupportedShape:
            raise UnsupportedShape(escape) from None
    return constrained


async def _usual_opening(requester: Requester, variant: TaskVariant) -> str:
    """Return the text that most often precedes the label in the model's answers.

    If the label does not come first in its default answers, label-only answers are sampled.
    """
    for shape in ("default", "label-only"):
        openings: Counter[str | None] = Counter()
        for request in variant.shaped(shape).requests(list(variant.prompts)[:_MOST_SAMPLES]):
            reply = await requester.ask(request.capped(_OPENING_TOKENS))
            openings[opening_in(reply.text, variant.task.label)] += 1
            # A small model opens in several ways, and each leads it to other labels.
            first, second, *_ = [*sorted(openings.values(), reverse=True), 0]
            if first - second >= _CLEAR_LEAD:
                break
        if usual := openings.most_common(1)[0][0]:
            return usual
    return ""
