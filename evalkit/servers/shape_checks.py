"""Find by trial requests whether a server can take a shape, and in which form.

That is the output constraint that it enforces, how its answers open, how many tokens decide a
label, whether it honours stop sequences, and which decision route it has.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import get_args

import msgspec

from evalkit.execution.sender import Requester
from evalkit.servers.dialect import (
    CANARY_SCHEMA,
    CANARY_VALUE,
    ask_and_mask,
    is_rejected,
    with_min_cap,
)
from evalkit.servers.server import Server
from evalkit.store.facts import Response
from evalkit.task.confidence import ConfidenceReader, Confidences, Token
from evalkit.task.request import PROBE_MAX_TOKENS, DecisionRoute, Questions, Request, unique_mark
from evalkit.task.shapes.bare import opening_in
from evalkit.task.shapes.config import OutputConstraint, UnsupportedShape, as_json
from evalkit.task.variant import STOP_EARLY, TaskVariant
from evalkit.text import one_line

_MAX_OPENING_SAMPLES = 11
_DECISIVE_LEAD = 3  # samples by which the commonest opening leads the next
_OPENING_CAP_TOKENS = 32
_CAP_SAMPLES = 4
_MAX_LABEL_TOKENS = 8
_MAX_STOP_SAMPLES = 6
_MAX_DECISION_SAMPLES = 3
_NO_ROUTE_STATUSES = (404, 405)
_DECISIVE_STOP_SAMPLES = 2


async def _constraint_problem(requester: Requester, request: Request) -> str | None:
    """Describe how any replica failed to enforce a bare answer's constraint, or return None."""
    if request.choices:
        forcing = replace(with_min_cap(request), choices=(CANARY_VALUE,))
        expected = CANARY_VALUE
    else:
        forcing = replace(with_min_cap(request), schema=CANARY_SCHEMA)
        expected = as_json(CANARY_VALUE)
    for replica in requester.replicas:
        reply = await ask_and_mask(requester, forcing, replica)
        if reply.failure:
            return f"the server refused its constraint: {reply.error}"
        if reply.text.strip().removeprefix(request.prefill.strip()).strip() != expected:
            answer = one_line(reply.text, 80)
            return f"a constraint that allows one answer only was answered with “{answer}”"
    return None


async def constrain_variant(
    requester: Requester, variant: TaskVariant, server: Server, item: str, *, check: bool
) -> TaskVariant:
    """Return the variant with an output constraint that the backend enforces.

    `item` is one that it answers. Raises UnsupportedShape if it cannot take the variant's shape.
    """
    if variant.decides:
        return await with_decision_route(requester, variant, item)
    if check and variant.task.shape == STOP_EARLY:
        await _require_the_same_text_until_stop(requester, variant, item)
    if not variant.shape.needs_a_constraint:
        return variant
    constraint = requester.endpoint.engine.constraint
    if constraint == "value" and requester.endpoint.dialect.schema_fallback:
        constraint = "object"
    constrained = variant.constrained(OutputConstraint(constraint))
    if constrained.requests([item])[0].prefill:
        constrained = variant.constrained(
            OutputConstraint(constraint, await _usual_opening(requester, variant, item))
        )
    if not check or constraint == "object" or variant.thinks:
        return constrained
    (request,) = constrained.requests([item])
    if (
        request.prefill
        and constraint == "value"
        and await _prefill_changes_prompt(requester, request, server)
    ):
        raise UnsupportedShape(
            "the model's chat template changes the prompt when it is given a partial answer"
        )
    problem = await _constraint_problem(requester, request)
    if not problem and request.decoding.max_tokens == 1:
        # Some models, such as gpt-oss, write tokens of their own before any answer.
        outcome = constrained.read(await requester.ask(request))[0].outcome
        if outcome in ("truncated", "empty"):
            problem = "it returned only one token"
    if problem:
        try:
            return variant.constrained(OutputConstraint("object"))
        except UnsupportedShape:
            raise UnsupportedShape(problem) from None
    if request.prefill:
        return await _with_label_cap(requester, constrained, item)
    return constrained


class NoDecisionRoute(UnsupportedShape):
    """A server has neither decision route."""


async def with_decision_route(requester: Requester, variant: TaskVariant, item: str) -> TaskVariant:
    """Return the variant with the decision route that answers it, or raise UnsupportedShape."""
    errors = []
    for route in get_args(DecisionRoute):
        routed = variant.constrained(OutputConstraint(route=route))
        for request in routed.requests(_sample_items(variant, item, _MAX_DECISION_SAMPLES)):
            if not (reply := await requester.ask(request)).failure:
                return routed
            if reply.status in (*_NO_ROUTE_STATUSES, 501):
                break
        if _has_the_route(reply):
            errors.append(await _why_no_decision(requester, request, reply))
    if errors:
        raise UnsupportedShape(errors[0])
    raise NoDecisionRoute("the server has neither /v1/systemone nor /v1/decisions")


def _has_the_route(reply: Response) -> bool:
    """Return whether a failed request reached a decision route. A 404 may be about the model."""
    return reply.status not in (*_NO_ROUTE_STATUSES, 200) or "model" in reply.error_code


async def _why_no_decision(requester: Requester, request: Request, reply: Response) -> str:
    """Say whether a decision fails for its many options, or for its model."""
    assert request.questions
    if not is_rejected(reply):
        return f"its decision route could not be checked: {reply.error}"
    route, questions = request.questions
    most = max(len(question.options) for question in questions)
    fewer = tuple(question._replace(options=question.options[:2]) for question in questions)
    simpler = replace(request, questions=Questions(route, fewer))
    if most > 2 and not (await requester.ask(simpler)).failure:
        return f"{most} labels are too many options for its decision route: {reply.error}"
    return f"its model cannot decide: {reply.error}"


def _sample_items(variant: TaskVariant, item: str, count: int) -> list[str]:
    """Return so many different items, beginning with one that the server answers."""
    return list(dict.fromkeys([item, *islice(variant.prompts, count)]))[:count]


async def _with_label_cap(requester: Requester, variant: TaskVariant, item: str) -> TaskVariant:
    """Return a prefilled variant with the lowest cap that decides a few items' labels, if any."""
    assert variant.form
    waiting = _sample_items(variant, item, _CAP_SAMPLES)
    for tokens in range(1, min(_MAX_LABEL_TOKENS, variant.task.max_tokens)):
        capped = variant.constrained(msgspec.structs.replace(variant.form, label_tokens=tokens))
        while waiting and (request := capped.requests(waiting[-1:])[0]).early_end:
            reply = await requester.ask(request)
            if not is_rejected(reply) and not request.early_end.is_enough(reply):
                break
            waiting.pop()
        if not waiting:
            return capped
    return variant


async def _require_the_same_text_until_stop(
    requester: Requester, variant: TaskVariant, item: str
) -> None:
    """Raise UnsupportedShape unless stop sequences end an answer, and change nothing before that.

    A difference counts only where the server repeats its whole answer, since it may be noisy.
    """
    same = 0
    problems = []
    for request in variant.requests(_sample_items(variant, item, _MAX_STOP_SAMPLES)):
        assert request.early_end
        mark = unique_mark()
        stopped = await requester.ask(request, mark=mark)
        whole = await requester.ask(request.in_full(), mark=mark)
        if whole.failure not in (None, "size"):
            continue
        if stopped.failure:
            problems.append(f"the server refuses stop sequences: {stopped.error}")
        elif any(stop in stopped.text for stop in request.decoding.sampler["stop"]):
            problems.append("the server ignores stop sequences")
        elif not request.early_end.is_enough(stopped):
            problems.append("the model's answers do not open with their labels")
        elif whole.text.startswith(stopped.text.rstrip()):
            same += 1
        else:
            again = await requester.ask(request.in_full(), mark=mark)
            if again.text[: len(stopped.text)] == whole.text[: len(stopped.text)]:
                problems.append("the server writes another label when it is given stop sequences")
        if _DECISIVE_STOP_SAMPLES in (same, len(problems)):
            break
    if len(problems) >= _DECISIVE_STOP_SAMPLES or len(problems) > same:
        raise UnsupportedShape(problems[-1])


async def _prefill_changes_prompt(requester: Requester, request: Request, server: Server) -> bool:
    """Return whether a prefill changes the prompt, apart from being appended to it.

    Ollama has no switch for continuing a message. A template may close the turn, or leave out the
    empty thinking that it otherwise puts before an answer.
    """
    pair = [one.capped(PROBE_MAX_TOKENS) for one in (request, replace(request, prefill=""))]
    engine = requester.endpoint.engine
    probe = server.probes[requester.replicas[0]]
    if prefilled := await engine.rendered_prompt(probe, pair[0]):
        usual = await engine.rendered_prompt(probe, pair[1]) or ""
        return prefilled.split() != (usual + request.prefill).split()
    mark = unique_mark()
    with_it, without = [(await requester.ask(one, mark=mark)).prompt_tokens for one in pair]
    return bool(with_it and without and with_it < without)


async def _usual_opening(requester: Requester, variant: TaskVariant, item: str) -> str:
    """Return the text that most often precedes the label in the model's answers.

    If the label does not come first in its default answers, label-only answers are sampled.
    """
    for shape in ("default", "label-only"):
        openings: Counter[str | None] = Counter()
        items = [*list(variant.prompts)[:_MAX_OPENING_SAMPLES], item]
        for request in variant.shaped(shape).requests(items):
            if (text := await _written_text(requester, request)) is None:
                continue
            openings[opening_in(text, variant.task.label)] += 1
            # A small model opens in several ways, and each leads it to other labels.
            first, second, *_ = [*sorted(openings.values(), reverse=True), 0]
            if first - second >= _DECISIVE_LEAD:
                break
        if usual := max(openings, key=openings.__getitem__, default=None):
            return usual
    return ""


@dataclass(frozen=True)
class _TokenRecorder(ConfidenceReader):
    """Keeps the tokens of an answer, in place of computing a confidence from them."""

    tokens: list[Token] = field(default_factory=list)

    def read(self, text: str, tokens: Sequence[Token]) -> Confidences:
        self.tokens.extend(tokens)
        return Confidences(())


async def _written_text(requester: Requester, request: Request) -> str | None:
    """Return the start of an answer as the model wrote it, or None if the request is rejected.

    A code fence that the server removes still steers the label, and only the tokens show it.
    """
    request = request.capped(_OPENING_CAP_TOKENS)
    recorder = _TokenRecorder(())
    if requester.endpoint.engine.hides_fences:
        request = replace(request, confidence=recorder)
        # A stream leaves out the tokens that add no text.
        requester = replace(requester, endpoint=requester.endpoint.without_streams())
    if is_rejected(reply := await requester.ask(request)):
        return None
    written = b"".join(token.text for token in recorder.tokens).decode(errors="replace")
    return written if written.startswith("```") else reply.text
