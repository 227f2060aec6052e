"""A few unscored requests that show whether a backend does what it is asked. 200 proves nothing."""

from dataclasses import replace

import msgspec

from evalkit.engines.generic import Question
from evalkit.engines.probe import Unusable
from evalkit.measure.servers.link import Link
from evalkit.measure.wire.transport import marked
from evalkit.record.facts import Response
from evalkit.record.manifest import ExampleRequest, Problem
from evalkit.task.prompts import count_words, looks_cut
from evalkit.task.schema import parse_answer
from evalkit.text import one_line

# No prompt mentions these, so only a server that enforces the schema can answer with them.
_CANARY_KEY, _CANARY_VALUE = "zq", "xyzzy"
_CANARY_SCHEMA = {
    "type": "object",
    "properties": {_CANARY_KEY: {"type": "string", "enum": [_CANARY_VALUE]}},
    "required": [_CANARY_KEY],
    "additionalProperties": False,
}
_TINY_CAP = 4


def with_cap(question: Question, max_tokens: int) -> Question:
    decoding = msgspec.structs.replace(question.decoding, max_tokens=max_tokens)
    return replace(question, decoding=decoding)


def example_request(link: Link, question: Question, prompt: str) -> ExampleRequest:
    endpoint = link.endpoint
    body = endpoint.body(question, prompt)
    scrub = endpoint.secrets.scrub_settings
    body |= scrub({key: body[key] for key in endpoint.extra_body})
    return ExampleRequest(api=endpoint.engine.api, url=scrub(str(endpoint.urls[0])), body=body)


async def find_cap_field(link: Link, question: Question, prompt: str) -> None:
    """Some servers reject one name for the output cap, and others silently ignore the other."""
    engine = link.endpoint.engine
    if len(engine.cap_fields) == 1:
        return
    accepted = []
    for field in engine.cap_fields:
        engine.cap_field = field
        reply = await link.ask(with_cap(question, _TINY_CAP), marked(prompt))
        if reply.failure in ("timeout", "connection"):
            break
        if not reply.failure:
            accepted.append(field)
            if (reply.output_tokens or reply.chunks) <= _TINY_CAP + 1:
                accepted = [field]
                break
    engine.cap_field = link.record.cap_field = (accepted or engine.cap_fields)[0]


def check_thinking(link: Link, question: Question, replies: list[Response]) -> None:
    if not question.decoding.thinking and any(reply.thought for reply in replies):
        message = "the model thought before answering, although thinking is meant to be off"
        link.record.problems.append(Problem(code="thinking_on", message=message))


async def check_classification(
    link: Link, question: Question, prompts: list[tuple[str, str]]
) -> None:
    by_length = sorted(prompts, key=lambda one: len(one[1].encode()))
    (_, shortest), (longest_id, longest) = by_length[0], by_length[-1]
    await find_cap_field(link, question, shortest)
    forcing = replace(
        with_cap(question, max(question.decoding.max_tokens, 64)), schema=_CANARY_SCHEMA
    )
    replicas = range(len(link.endpoint.urls))
    canaries = [await link.ask(forcing, marked(shortest), replica) for replica in replicas]
    long_reply = await link.ask(question, marked(longest))
    typical = await link.ask(question, marked(by_length[len(by_length) // 2][1]))
    if typical.failure and long_reply.failure and _always_fails(typical, canaries[0]):
        raise Unusable(f"it cannot answer the task: {typical.error}")
    if not typical.failure:
        link.record.latency_s = typical.latency_s
    check_thinking(link, question, [*canaries, long_reply, typical])
    if unforced := next((reply for reply in canaries if _ignored_schema(reply)), None):
        answer = one_line(unforced.text, 80)
        message = f"a schema that allows one answer only was answered with “{answer}”"
        link.record.problems.append(Problem(code="schema_not_enforced", message=message))
    if trouble := _length_trouble(link, question, longest, long_reply):
        message = f"the longest item ({longest_id}) does not fit: {trouble}"
        link.record.problems.append(Problem(code="prompt_truncated", message=message))
    probes = [("schema enforcement", reply) for reply in canaries]
    for subject, reply in probes + ([] if trouble else [("the longest item", long_reply)]):
        if reply.failure:
            message = f"{subject} could not be checked: {reply.error}"
            link.record.problems.append(Problem(code="failures", message=message))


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


def _length_trouble(link: Link, question: Question, prompt: str, reply: Response) -> str | None:
    if reply.status in (400, 413, 422):
        return reply.error
    if reply.failure or not reply.prompt_tokens:
        return None
    context = link.record.identity and link.record.identity.context
    if link.endpoint.engine.api == "ollama":
        context = question.decoding.context
    cap = question.decoding.max_tokens
    if context and reply.prompt_tokens + cap > context:
        return f"{reply.prompt_tokens} tokens and a cap of {cap} pass the context of {context}"
    if looks_cut(reply.prompt_tokens, words := count_words(question.rubric, prompt)):
        return f"the server counted {reply.prompt_tokens} tokens for {words} words, so it was cut"
    return None
