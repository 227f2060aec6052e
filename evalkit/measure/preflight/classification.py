"""Does a backend enforce a schema, keep from thinking, and fit the longest item?"""

from collections.abc import Iterator
from itertools import chain, cycle, islice

from msgspec.structs import replace

from evalkit.engines.probe import Unusable
from evalkit.measure.preflight.access import advice_on, listing_problems
from evalkit.measure.preflight.constraints import schema_canaries, schema_problems, unchecked
from evalkit.measure.preflight.dialect import adapted, cap_dialect, dropped_fields, is_rejected
from evalkit.measure.preflight.forms import formed_for
from evalkit.measure.preflight.learned import Learned
from evalkit.measure.preflight.thinking import empty_answers, thinking_problems
from evalkit.measure.servers.server import Server
from evalkit.measure.wire.asker import Asker
from evalkit.record.facts import Response
from evalkit.record.manifest import Counted, Dialect, Identity, Problem, SetupFacts
from evalkit.task.prompts import count_words
from evalkit.task.request import Request
from evalkit.task.shapes.brief import Unfit
from evalkit.task.variant import TaskVariant
from evalkit.text import one_line

_TYPICAL_TRIES = 3


async def learn_tasks(
    asker: Asker, variants: list[TaskVariant], server: Server, *, check: bool
) -> Learned:
    """The first is the panel's own. Raises Unusable if the backend cannot answer that one."""
    dialect, canaries, problems, setups = Dialect(), list[Response](), list[Problem](), {}
    if check:
        plain = variants[0].shaped("default")
        shortest = _by_length(plain)[0]
        dialect, canaries = await _first_contact(asker, shortest)
        asker = asker.speaking(dialect)
        problems += [*dropped_fields(dialect), *thinking_problems(shortest, canaries)]
        problems += schema_problems(canaries)
        problems += await listing_problems(server, canaries[0])
    for variant in variants:
        try:
            formed = await formed_for(asker, variant, check=check)
            seen, own = (
                await _try(asker, formed, server, canaries[0]) if check else (SetupFacts(), [])
            )
        except Unfit as error:
            if variant is variants[0]:
                raise Unusable(str(error)) from None
            problems.append(
                Problem(code="variant_skipped", message=str(error), variant=variant.name)
            )
            continue
        named = None if variant is variants[0] else variant.name
        problems += [replace(one, variant=named) for one in own if one not in problems]
        example = asker.endpoint.example(formed.first_request)
        setups[variant.name] = replace(seen, request=example, form=formed.form)
    return Learned(setups, dialect, problems)


async def _first_contact(asker: Asker, request: Request) -> tuple[Dialect, list[Response]]:
    dialect = await cap_dialect(asker, request)
    canaries = await schema_canaries(asker.speaking(dialect), request)
    if (
        any(map(is_rejected, canaries))
        and (other := await adapted(asker, request, dialect)) != dialect
    ):
        return other, await schema_canaries(asker.speaking(other), request)
    return dialect, canaries


def _by_length(variant: TaskVariant) -> list[Request]:
    return sorted(variant.requests(variant.prompts), key=lambda one: len(one.prompt.encode()))


async def _try(
    asker: Asker, variant: TaskVariant, server: Server, canary: Response
) -> tuple[SetupFacts, list[Problem]]:
    """What one request takes, and what is wrong."""
    by_length = _by_length(variant)
    long_reply = await asker.ask(longest := by_length[-1])
    typical = await _typical_reply(asker, by_length)
    if _refused(typical) and _refused(long_reply) and _always_fails(typical, canary):
        raise Unfit(
            f"it cannot answer the task: {typical.error}{advice_on(typical, server.unlisted)}"
        )
    replies = [typical, long_reply]
    problems = [
        *thinking_problems(longest, replies),
        *_length_problems(longest, long_reply, server.identity),
    ]
    if typical.failure:
        problems.append(unchecked("an item of middling length", typical))
    problems += islice(chain(empty_answers(replies), _invalid_answers(variant, replies)), 1)
    sizes = {one.items: one.size for one in by_length[len(by_length) // 2 :]}
    counted = [
        Counted(sizes[one.items], one.prompt_tokens, one.output_tokens, one.cached_tokens or 0)
        for one in replies
        if one.prompt_tokens and one.output_tokens
    ]
    latency_s = next((one.latency_s for one in replies if not _refused(one)), None)
    return SetupFacts(latency_s=latency_s, counted=counted), problems


def _invalid_answers(variant: TaskVariant, replies: list[Response]) -> Iterator[Problem]:
    for reply in replies:
        if reply.failure or (reply.thought and not variant.thinks):
            continue  # each has a problem of its own
        for item, reading in zip(reply.items, variant.read(reply), strict=True):
            if reading.outcome != "valid":
                cause = one_line(variant.cause(reply, reading.outcome), 200)
                message = f"when checked, its answer to item {item} was {reading.outcome}: {cause}"
                yield Problem(code="failures", message=message)


async def _typical_reply(asker: Asker, by_length: list[Request]) -> Response:
    """One item may fail by luck, or for reasons of its own, so its neighbours are tried too."""
    for request in islice(cycle(by_length[len(by_length) // 2 :]), _TYPICAL_TRIES):
        reply = await asker.ask(request)
        if reply.failure not in ("cut", "server"):
            break
    return reply


def _refused(reply: Response) -> bool:
    """A server that gives up on a looping answer has still taken the task, and timed it."""
    return bool(reply.failure) and not reply.chunks


def _length_problems(longest: Request, reply: Response, identity: Identity) -> Iterator[Problem]:
    if trouble := _length_trouble(longest, reply, identity):
        message = f"the longest item ({', '.join(longest.items)}) does not fit: {trouble}"
        yield Problem(code="prompt_truncated", message=message)
    elif reply.failure:
        yield unchecked("the longest item", reply)


def _always_fails(typical: Response, canary: Response) -> bool:
    """A busy server's failures are results. One that rejects the task itself has none to give."""
    return bool(canary.failure) or typical.status not in (429, 503)


def _length_trouble(request: Request, reply: Response, identity: Identity) -> str | None:
    if reply.status in (400, 413, 422):
        return reply.error
    if reply.failure or not reply.prompt_tokens:
        return None
    cap, is_ollama = request.decoding.max_tokens, identity.engine == "ollama"
    context = request.decoding.context if is_ollama else identity.context
    if context and reply.prompt_tokens + cap > context:
        return f"{reply.prompt_tokens} tokens and a cap of {cap} pass the context of {context}"
    if request.was_cut(reply.prompt_tokens, cached_left_out=is_ollama):
        words = count_words(request.rubric, request.prompt)
        return f"the server counted {reply.prompt_tokens} tokens for {words} words, so it was cut"
    return None
