"""Choose how a backend is asked for a bare answer: the constraint, and the answer's opening."""

from collections import Counter
from dataclasses import replace

from evalkit.execution.sender import Requester
from evalkit.servers.server import Server
from evalkit.task.request import SMALL_CAP, Request, unique_mark
from evalkit.task.shapes.config import OutputConstraint, UnsupportedShape
from evalkit.task.shapes.prefilled import opening_in
from evalkit.task.variant import TaskVariant
from evalkit.workflows.preflight.constraints import unenforced

_MOST_SAMPLES = 11
_CLEAR_LEAD = 3
_OPENING_TOKENS = 32


async def constrained_for(
    requester: Requester, variant: TaskVariant, server: Server, *, check: bool
) -> TaskVariant:
    """Return the variant with an output constraint that the backend enforces.

    Raises UnsupportedShape if the backend cannot take the variant's shape.
    """
    if not variant.shape.needs_a_constraint:
        return variant
    constraint = requester.endpoint.engine.constraint
    one_item = list(variant.prompts)[:1]
    constrained = variant.constrained(OutputConstraint(constraint))
    if constrained.requests(one_item)[0].prefill:
        constrained = variant.constrained(
            OutputConstraint(constraint, await _usual_opening(requester, variant))
        )
    if not check or constraint == "object" or variant.thinks:
        return constrained
    (request,) = constrained.requests(one_item)
    if (
        request.prefill
        and constraint == "value"
        and await _changes_the_prompt(requester, request, server)
    ):
        raise UnsupportedShape(
            "the model's chat template changes the prompt when it is given a partial answer"
        )
    escape = await unenforced(requester, request)
    if not escape and request.decoding.max_tokens == 1:
        # Some models, such as gpt-oss, write tokens of their own before any answer.
        outcome = constrained.read(await requester.ask(request))[0].outcome
        escape = "it returned only one token" if outcome in ("truncated", "empty") else None
    if escape:
        try:
            return variant.constrained(OutputConstraint("object"))
        except UnsupportedShape:
            raise UnsupportedShape(escape) from None
    return constrained


async def _changes_the_prompt(requester: Requester, request: Request, server: Server) -> bool:
    """Return whether a prefill does more than add itself to the prompt.

    Ollama has no switch for continuing a message. A template may close the turn, or leave out the
    empty thinking that it otherwise puts before an answer.
    """
    pair = [one.capped(SMALL_CAP) for one in (request, replace(request, prefill=""))]
    engine = requester.endpoint.engine
    probe = server.probes[requester.replicas[0]]
    if prefilled := await engine.rendered_prompt(probe, pair[0]):
        usual = await engine.rendered_prompt(probe, pair[1]) or ""
        return prefilled.split() != (usual + request.prefill).split()
    mark = unique_mark()
    with_it, without = [(await requester.ask(one, mark=mark)).prompt_tokens for one in pair]
    return bool(with_it and without and with_it < without)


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
