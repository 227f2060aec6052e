"""How one backend is asked for a bare answer: what it can enforce, and how its answers open."""

from collections import Counter

from evalkit.measure.preflight.constraints import unenforced
from evalkit.measure.wire.asker import Asker
from evalkit.task.shapes.brief import Form, Unfit
from evalkit.task.shapes.prefilled import opening_in
from evalkit.task.variant import TaskVariant

_SAMPLES = 3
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
        requests = variant.shaped(shape).requests(list(variant.prompts)[:_SAMPLES])
        replies = [await asker.ask(one.capped(_OPENING_TOKENS)) for one in requests]
        openings = Counter(
            filter(None, (opening_in(one.text, variant.task.label) for one in replies))
        )
        if openings:
            return openings.most_common(1)[0][0]
    return ""
