"""How one backend is asked for a bare answer: what it can enforce, and how its answers open."""

from collections import Counter

from evalkit.measure.preflight.constraints import unenforced
from evalkit.measure.wire.asker import Asker
from evalkit.task.shapes.brief import Form, Unfit
from evalkit.task.shapes.prefilled import opening_in
from evalkit.task.variant import TaskVariant

_MOST_SAMPLES, _CLEAR_LEAD = 11, 3
_OPENING_TOKENS = 32


async def formed_for(asker: Asker, variant: TaskVariant, *, check: bool) -> TaskVariant:
    """Raises Unfit if the backend cannot take the variant's shape."""
    if not variant.shape.needs_a_form:
        return variant
    constraint, one_item = asker.endpoint.engine.constraint, list(variant.prompts)[:1]
    formed = variant.formed(Form(constraint))
    if formed.requests(one_item)[0].prefill:
        formed = variant.formed(Form(constraint, await _usual_opening(asker, variant)))
    if not check or constraint == "object" or variant.thinks:
        return formed
    if escape := await unenforced(asker, formed.requests(one_item)[0]):
        try:
            return variant.formed(Form("object"))
        except Unfit:
            raise Unfit(escape) from None
    return formed


async def _usual_opening(asker: Asker, variant: TaskVariant) -> str:
    """Where the label is not first in its own answers, as it opens those that have nothing else."""
    for shape in ("default", "label-only"):
        openings: Counter[str | None] = Counter()
        for request in variant.shaped(shape).requests(list(variant.prompts)[:_MOST_SAMPLES]):
            reply = await asker.ask(request.capped(_OPENING_TOKENS))
            openings[opening_in(reply.text, variant.task.label)] += 1
            # A small model opens in several ways, and each leads it to other labels.
            first, second, *_ = [*sorted(openings.values(), reverse=True), 0]
            if first - second >= _CLEAR_LEAD:
                break
        if usual := openings.most_common(1)[0][0]:
            return usual
    return ""
