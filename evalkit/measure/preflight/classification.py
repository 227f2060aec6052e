"""Does a backend enforce a schema, keep from thinking, and fit the longest item?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice

from evalkit.engines.probe import Unusable
from evalkit.measure.preflight.basics import find_cap_field, thinking_problems
from evalkit.measure.preflight.learned import Learned
from evalkit.measure.wire.asker import Asker
from evalkit.record.facts import Response
from evalkit.record.manifest import Identity, Problem, SetupFacts
from evalkit.task.prompts import count_words, looks_cut
from evalkit.task.request import Request
from evalkit.task.schema import parse_answer
from evalkit.task.variant import TaskVariant
from evalkit.text import one_line

# No prompt mentions these, so only a server that enforces the schema can answer with them.
_CANARY_KEY, _CANARY_VALUE = "zq", "xyzzy"
_CANARY_SCHEMA = {
    "type": "object",
    "properties": {_CANARY_KEY: {"type": "string", "enum": [_CANARY_VALUE]}},
    "required": [_CANARY_KEY],
    "additionalProperties": False,
}
_TYPICAL_TRIES = 3


async def learn_task(
    asker: Asker, variant: TaskVariant, identity: Identity, *, check: bool
) -> Learned:
    """Raises Unusable if the backend cannot answer the task at all."""
    requests = variant.requests(variant.prompts)
    if not check:
        return Learned({variant.name: SetupFacts(request=asker.endpoint.example(requests[0]))})
    by_length = sorted(requests, key=lambda one: len(one.prompt.encode()))
    shortest, longest = by_length[0], by_length[-1]
    cap_field = await find_cap_field(asker, shortest)
    asker = asker.with_cap_field(cap_field)
    forcing = replace(shortest.capped(max(variant.task.max_tokens, 64)), schema=_CANARY_SCHEMA)
    canaries = [await asker.ask(forcing, replica) for replica in asker.replicas]
    long_reply = await asker.ask(longest)
    typical = await _typical_reply(asker, by_length)
    if _refused(typical) and _refused(long_reply) and _always_fails(typical, canaries[0]):
        raise Unusable(f"it cannot answer the task: {typical.error}")
    context = variant.context if asker.endpoint.engine.api == "ollama" else identity.context
    problems = [
        *thinking_problems(shortest, [*canaries, long_reply, typical]),
        *_schema_problems(canaries),
        *_length_problems(longest, long_reply, context),
    ]
    if typical.failure:
        problems.append(_unchecked("an item of middling length", typical))
    setup = SetupFacts(
        request=asker.endpoint.example(requests[0]),
        latency_s=next((one.latency_s for one in (typical, long_reply) if not _refused(one)), None),
    )
    return Learned({variant.name: setup}, cap_field, problems)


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


def _unchecked(subject: str, reply: Response) -> Problem:
    return Problem(code="failures", message=f"{subject} could not be checked: {reply.error}")


def _schema_problems(canaries: list[Response]) -> Iterator[Problem]:
    if unforced := next((reply for reply in canaries if _ignored_schema(reply)), None):
        answer = one_line(unforced.text, 80)
        message = f"a schema that allows one answer only was answered with “{answer}”"
        yield Problem(code="schema_not_enforced", message=message)
    yield from (_unchecked("schema enforcement", reply) for reply in canaries if reply.failure)


def _length_problems(longest: Request, reply: Response, context: int | None) -> Iterator[Problem]:
    if trouble := _length_trouble(longest, reply, context):
        message = f"the longest item ({', '.join(longest.items)}) does not fit: {trouble}"
        yield Problem(code="prompt_truncated", message=message)
    elif reply.failure:
        yield _unchecked("the longest item", reply)


def _always_fails(typical: Response, canary: Response) -> bool:
    """A busy server's failures are results. One that rejects the task itself has none to give."""
    return bool(canary.failure) or typical.status not in (429, 503)


def _ignored_schema(reply: Response) -> bool:
    if reply.failure or not reply.text.strip():
        return False
    if reply.finish_reason == "length":
        return _CANARY_KEY not in reply.text and not reply.thought and len(reply.text.strip()) > 4
    try:
        return bool(parse_answer(reply.text) != {_CANARY_KEY: _CANARY_VALUE})
    except ValueError:
        return True


def _length_trouble(request: Request, reply: Response, context: int | None) -> str | None:
    if reply.status in (400, 413, 422):
        return reply.error
    if reply.failure or not reply.prompt_tokens:
        return None
    cap = request.decoding.max_tokens
    if context and reply.prompt_tokens + cap > context:
        return f"{reply.prompt_tokens} tokens and a cap of {cap} pass the context of {context}"
    if looks_cut(reply.prompt_tokens, words := count_words(request.rubric, request.prompt)):
        return f"the server counted {reply.prompt_tokens} tokens for {words} words, so it was cut"
    return None
