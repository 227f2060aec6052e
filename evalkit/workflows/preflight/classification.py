"""Check that a backend enforces a schema, thinks only when asked, and fits the longest item."""

import dataclasses
from collections.abc import Iterator
from itertools import chain, cycle, islice

from msgspec.structs import replace

from evalkit.client.engines.probe import Unusable
from evalkit.execution.sender import Requester
from evalkit.servers.server import Server
from evalkit.store.facts import Response
from evalkit.store.manifest import Counted, Dialect, Identity, SetupFacts, StoredFinding
from evalkit.task.prompts import count_words
from evalkit.task.request import Request
from evalkit.task.shapes.config import UnsupportedShape
from evalkit.task.variant import TaskVariant
from evalkit.text import one_line
from evalkit.workflows.preflight.access import advice_on, listing_problems
from evalkit.workflows.preflight.confidence import confidence_problem
from evalkit.workflows.preflight.constraints import (
    schema_canaries,
    schema_enforcement_problems,
    unchecked,
)
from evalkit.workflows.preflight.dialect import (
    adapted,
    can_switch_reasoning_off,
    cap_dialect,
    dropped_fields,
    is_rejected,
)
from evalkit.workflows.preflight.output_constraint import constrained_for
from evalkit.workflows.preflight.result import PreflightResult
from evalkit.workflows.preflight.rubric import lost_rubric, with_a_cached_rubric
from evalkit.workflows.preflight.thinking import empty_answers, thinking_problems

_TYPICAL_TRIES = 3


async def learn_tasks(
    requester: Requester, variants: list[TaskVariant], server: Server, *, check: bool
) -> PreflightResult:
    """Find a backend's dialect and each variant's constraint, and check them if `check` is set.

    Raises Unusable if the backend cannot answer the first variant. Any other is skipped.
    """
    dialect = Dialect()
    canaries = list[Response]()
    problems = list[StoredFinding]()
    setups = {}
    if check:
        plain = variants[0].for_probes()
        shortest = _requests_shortest_first(plain)[0]
        dialect, canaries = await _find_dialect(requester, shortest)
        dialect = await with_a_cached_rubric(requester, shortest, dialect, canaries[0])
        requester = requester.with_dialect(dialect)
        problems += await lost_rubric(requester, shortest, canaries[0])
        problems += [*dropped_fields(dialect), *thinking_problems(shortest, canaries)]
        problems += schema_enforcement_problems(canaries)
        problems += await listing_problems(server, canaries[0])
    drops_rubric = any(problem.code == "rubric_dropped" for problem in problems)
    for variant in variants:
        try:
            _require_a_body(requester, variant)
            plain = await constrained_for(
                requester, variant.with_confidence(False), server, check=check
            )
            constrained = variant.constrained(plain.form)
            needs_proof = check and variant.gives_confidence
            if needs_proof and (reason := await confidence_problem(requester, constrained)):
                raise UnsupportedShape(reason)
            seen, found = (
                await _check_variant(requester, constrained, server, canaries[0], drops_rubric)
                if check
                else (SetupFacts(), [])
            )
        except UnsupportedShape as error:
            if variant is variants[0]:
                raise Unusable(str(error)) from None
            problems.append(
                StoredFinding(code="variant_skipped", message=str(error), variant=variant.name)
            )
            continue
        named = None if variant is variants[0] else variant.name
        problems += [
            replace(problem, variant=named) for problem in found if problem not in problems
        ]
        example = requester.endpoint.example(constrained.first_request)
        setups[variant.name] = replace(seen, request=example, form=constrained.form)
    return PreflightResult(setups, dialect, problems)


def _require_a_body(requester: Requester, variant: TaskVariant) -> None:
    """Raise UnsupportedShape if the engine has no way to send a variant's settings."""
    try:
        requester.endpoint.body(variant.first_request)
    except Unusable as error:
        raise UnsupportedShape(str(error)) from None


async def _find_dialect(requester: Requester, request: Request) -> tuple[Dialect, list[Response]]:
    """Find a dialect that the server accepts, and return it with the schema checks' replies."""
    dialect = await cap_dialect(requester, request)
    canaries = await schema_canaries(requester.with_dialect(dialect), request)
    if (
        any(map(is_rejected, canaries))
        and (other := await adapted(requester, request, dialect)) != dialect
    ):
        dialect = other
        canaries = await schema_canaries(requester.with_dialect(other), request)
    thinks = any(reply.thought or reply.failure == "size" for reply in canaries)
    if (
        thinks
        and not dialect.asks_for_no_reasoning
        and can_switch_reasoning_off(requester, request)
    ):
        switched = dialect._replace(asks_for_no_reasoning=True)
        quiet = await schema_canaries(requester.with_dialect(switched), request)
        if not any(reply.failure or reply.thought for reply in quiet):
            return switched, quiet
    return dialect, canaries


def _requests_shortest_first(variant: TaskVariant) -> list[Request]:
    return sorted(
        variant.requests(variant.prompts), key=lambda request: len(request.prompt.encode())
    )


async def _check_variant(
    requester: Requester, variant: TaskVariant, server: Server, canary: Response, drops_rubric: bool
) -> tuple[SetupFacts, list[StoredFinding]]:
    """Send a typical request and the longest. Return their latency and tokens, and any problems."""
    by_length = _requests_shortest_first(variant)
    long_reply = await requester.ask(longest := by_length[-1])
    typical = await _typical_reply(requester, by_length)
    if _refused(typical) and _refused(long_reply) and _always_fails(typical, canary):
        raise UnsupportedShape(
            f"it cannot answer the task: {typical.error}{advice_on(typical, server.unlisted)}"
        )
    replies = [typical, long_reply]
    # A rubric that never reaches the model is not counted, which is no sign of a cut prompt.
    counted_request = dataclasses.replace(longest, rubric="") if drops_rubric else longest
    problems = [
        *thinking_problems(longest, replies),
        *_length_problems(counted_request, long_reply, server.identity),
    ]
    if typical.failure:
        problems.append(unchecked("an item of median length", typical))
    problems += islice(chain(empty_answers(replies), _invalid_answers(variant, replies)), 1)
    sizes = {request.items: request.size for request in by_length[len(by_length) // 2 :]}
    counted = [
        Counted(
            sizes[reply.items], reply.prompt_tokens, reply.output_tokens, reply.cached_tokens or 0
        )
        for reply in replies
        if reply.prompt_tokens and reply.output_tokens
    ]
    latency_s = next((reply.latency_s for reply in replies if not _refused(reply)), None)
    return SetupFacts(latency_s=latency_s, counted=counted), problems


def _invalid_answers(variant: TaskVariant, replies: list[Response]) -> Iterator[StoredFinding]:
    """Yield a finding for each invalid answer, unless another check reports its cause."""
    for reply in replies:
        if reply.failure or (reply.thought and not variant.thinks):
            continue  # each has a problem of its own
        for item, parsed in zip(reply.items, variant.read(reply), strict=True):
            if parsed.outcome != "valid":
                cause = one_line(variant.cause(reply, parsed.outcome), 200)
                message = f"when checked, its answer to item {item} was {parsed.outcome}: {cause}"
                yield StoredFinding(code="failures", message=message)


async def _typical_reply(requester: Requester, by_length: list[Request]) -> Response:
    """Send a request of median length, and try its neighbours if it fails."""
    for request in islice(cycle(by_length[len(by_length) // 2 :]), _TYPICAL_TRIES):
        reply = await requester.ask(request)
        if reply.failure not in ("cut", "server"):
            break
    return reply


def _refused(reply: Response) -> bool:
    """Return whether a request failed before any output, and so was never accepted."""
    return bool(reply.failure) and not reply.chunks


def _length_problems(
    longest: Request, reply: Response, identity: Identity
) -> Iterator[StoredFinding]:
    """Yield a finding if the longest item does not fit the context, or could not be checked."""
    if trouble := _length_trouble(longest, reply, identity):
        message = f"the longest item ({', '.join(longest.items)}) does not fit: {trouble}"
        yield StoredFinding(code="prompt_truncated", message=message)
    elif reply.failure:
        yield unchecked("the longest item", reply)


def _always_fails(typical: Response, canary: Response) -> bool:
    """Return whether the server rejects the task itself, rather than being busy."""
    return bool(canary.failure) or typical.status not in (429, 503)


def _length_trouble(request: Request, reply: Response, identity: Identity) -> str | None:
    """Return the reason why a request did not fit the context, or None if there is none."""
    if reply.is_refused and reply.failure != "size":
        return reply.error
    if reply.failure or not reply.prompt_tokens:
        return None
    cap = request.decoding.max_tokens
    is_ollama = identity.engine == "ollama"
    context = request.decoding.context if is_ollama else identity.context
    if context and reply.prompt_tokens + cap > context:
        return f"{reply.prompt_tokens} tokens and a cap of {cap} exceed the context of {context}"
    if request.was_cut(reply.prompt_tokens, cached_left_out=is_ollama):
        words = count_words(request.rubric, request.prompt)
        return f"the server counted {reply.prompt_tokens} tokens for {words} words, so it was cut"
    return None
