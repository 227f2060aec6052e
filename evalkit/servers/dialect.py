"""Find by trial requests what a server accepts and enforces.

That is its dialect (the name of its output cap, the fields that it rejects, the strongest form
of the schema that it takes, and whether it streams), and whether it thinks as asked.
A canary is a request whose constraint allows only one answer. `preflight.py` runs these checks in
order, and then those of `shape_checks.py`.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import msgspec

from evalkit.analysis.scoring import is_other_model
from evalkit.client.probe import Unusable
from evalkit.execution.sender import Requester
from evalkit.servers.server import Server
from evalkit.store.facts import Response
from evalkit.store.manifest import Dialect, SchemaFallback, SetupFacts, StoredFinding
from evalkit.task.answers import failure_or_refusal
from evalkit.task.request import PROBE_MAX_TOKENS, Request
from evalkit.task.schema import after_thinking, parse_answer, unfenced
from evalkit.task.shapes.config import closed_object
from evalkit.task.written import written_body
from evalkit.text import one_line

_LONG_ANSWER_SCHEMA = closed_object({"zq": {"type": "string", "enum": [" ".join(["xyzzy"] * 24)]}})
_NEUTRAL_SAMPLER_FIELDS = ("top_p", "min_p", "top_k", "frequency_penalty", "presence_penalty")
_BOOKKEEPING_FIELDS = ("stream_options", "cache_salt", "cache_prompt", "return_spec_tokens_details")

# No prompt mentions these, so only a server that enforces the constraint can answer with them.
_CANARY_KEY = "zq"
CANARY_VALUE = "xyzzy"
CANARY_SCHEMA = {"type": "string", "enum": [CANARY_VALUE]}
_MIN_CAP_TOKENS = 64

_MAX_TRIED_ROWS = 16
_DECISIVE_ROWS = 3  # that are answered only with parts left out, before the request is blamed
_SAME_ERROR_CHARS = 60  # the rest of a message may be a request's id


@dataclass(frozen=True)
class PreflightResult:
    """A backend's usable setups, its dialect, and the problems that were found."""

    setups: dict[str, SetupFacts]  # by variant; one that the backend cannot take is left out
    dialect: Dialect
    problems: list[StoredFinding] = field(default_factory=list)


class Accepted(NamedTuple):
    """A dialect, and a request that the server does not reject in it."""

    dialect: Dialect
    request: Request
    schema_error: str = ""  # with which it refused the schema, if the dialect falls back
    stream_fault: str = ""  # why the dialect avoids streams, if it does
    system_error: str = ""  # with which it refused the system role, if the dialect moves the rubric


class RefusesChat(Unusable):
    """A server rejects even the barest chat request."""


def advice_on(reply: Response, requester: Requester, unlisted: str | None) -> str:
    """Return the advice to append to the error of a refused request, if there is any."""
    has_key = "authorization" in map(str.lower, requester.endpoint.headers)
    if reply.status == 401 or (reply.status == 403 and not has_key):
        return "; name the variable that holds its key with --api-key-env"
    if unlisted and reply.status not in (402, 403):
        return f"; it does not list that model: {unlisted}"
    if reply.status == 404:
        return "; check the model, or give the whole URL of its chat route"
    return ""


async def listing_problems(server: Server, reply: Response) -> list[StoredFinding]:
    """Report a model that answers although the server does not list it.

    Raises Unusable if the server's only model is another one.
    """
    if not server.unlisted or reply.failure:
        return []
    model = server.identity.model
    probe = server.probes[0]
    if is_other_model(reply, model) and await server.endpoint.engine.models(probe) == [reply.model]:
        # It has one model, and answers to any name.
        raise Unusable(f"{probe.address} has no model {model!r}; {server.unlisted}")
    message = f"it does not list {model!r}, but answers"
    if is_other_model(reply, model):
        message += f" as {reply.model}"
    return [StoredFinding(code="unlisted_model", message=f"{message}; {server.unlisted}")]


async def find_cap_field(requester: Requester, request: Request) -> Dialect:
    """Find the name of the output cap that works, where the engine has several."""
    if len(requester.endpoint.engine.cap_fields) == 1:
        return Dialect()
    return (await _try_cap_fields(requester, request, Dialect()))[0]


def is_rejected(reply: Response) -> bool:
    """Return whether the server rejected a request or its row, as some do with HTTP 200 or 500."""
    status = reply.status or 0
    is_about_the_request = 200 <= status <= 501 and status not in (401, 402, 408, 429)
    return reply.failure == "server" and not reply.chunks and is_about_the_request


def spread(requests: Sequence[Request]) -> list[Request]:
    """Return a few requests from the first to the last, in an order that soon covers them all."""
    count = min(len(requests), _MAX_TRIED_ROWS)
    order = sorted(range(count), key=lambda number: f"{number:08b}"[::-1])
    return [requests[number * (len(requests) - 1) // max(count - 1, 1)] for number in order]


async def find_accepted_dialect(
    requester: Requester, requests: Sequence[Request], usual: Dialect, server: Server
) -> Accepted:
    """Find the dialect with the fewest parts left out, on a row that the server does not refuse.

    Falls back to `usual` if the trial fails for another reason. Raises Unusable if the server needs
    a change that could alter answers, or refuses every request.
    """
    answered = await _answered_request(requester, requests)
    request = answered or requests[0]
    harmless = _harmless_fields(requester, request)
    # OpenAI's reasoning models take a temperature only with reasoning off.
    switches = dict.fromkeys([False, can_disable_reasoning(requester, request)])
    forms = dict.fromkeys([None, _weakest_form(requester, request)])
    deliveries = [False]
    moves = [False]
    if answered:  # or else both have failed already, as parts of the barest form
        if _can_avoid_streams(requester, request):
            deliveries.append(True)
        if request.has_movable_rubric:
            moves.append(True)
    for fallback, is_moved, is_whole, switch in product(forms, moves, deliveries, switches):
        base = Dialect(
            dropped=harmless,
            asks_for_no_reasoning=switch,
            schema_fallback=fallback,
            avoids_streams=is_whole,
            moves_rubric=is_moved,
        )
        dialect, replies = await _send_until_accepted(requester, request, base)
        if not is_rejected(replies[-1]):
            break
    else:
        raise await _rejection_error(requester, request, server)
    if _failed_apart_from_cap(replies[-1]):
        return Accepted(usual, request)
    dialect, schema_error = await _strongest_form(requester, request, dialect)
    stream_fault = ""
    if dialect.avoids_streams:
        streaming = dialect._replace(avoids_streams=False)
        if error := await _error_in(streaming, requester, request):
            stream_fault = f"it refuses to stream this request ({error})"
        else:
            dialect = streaming
    system_error = ""
    if dialect.moves_rubric:
        system_error = await _error_in(dialect._replace(moves_rubric=False), requester, request)
        dialect = dialect._replace(moves_rubric=bool(system_error))
    probe = request
    capped, reply = await _try_cap_fields(requester, request, dialect)
    if not _failed_apart_from_cap(reply):  # some servers refuse JSON that the cap has cut
        dialect = capped
        probe = request.capped(PROBE_MAX_TOKENS)
    for name in harmless:
        fewer = dialect._replace(dropped=tuple(field for field in dialect.dropped if field != name))
        if not is_rejected(await requester.with_dialect(fewer).ask(probe)):
            dialect = fewer
    return Accepted(dialect, request, schema_error, stream_fault, system_error)


async def _error_in(dialect: Dialect, requester: Requester, request: Request) -> str:
    """Return any error that a request gets in a dialect. One that failed in an outage gets none."""
    reply = await requester.with_dialect(dialect).ask(request)
    return reply.error if _failed_apart_from_cap(reply) else ""


async def _answered_request(requester: Requester, requests: Sequence[Request]) -> Request | None:
    """Return the first request that is accepted, or else any whose row is, in the barest form."""
    answered = []
    for request in requests:
        base = Dialect(dropped=_harmless_fields(requester, request))
        _, replies = await _send_until_accepted(requester, request, base)
        if not is_rejected(replies[-1]):
            return request
        replies = await _send_with_changes(requester, request, _remedies(requester, request))
        if not is_rejected(replies[-1]):
            answered.append(request)
        if len(answered) == _DECISIVE_ROWS:
            break
    return next(iter(answered), None)


def _weakest_form(requester: Requester, request: Request) -> SchemaFallback | None:
    """Return "prompt" if evalkit is free to send a request's schema in another form."""
    endpoint = requester.endpoint
    (key,) = endpoint.engine.json_mode
    if request.is_as_written or key in endpoint.extra_body or key not in endpoint.body(request):
        return None
    return "prompt"


async def _strongest_form(
    requester: Requester, request: Request, accepted: Dialect
) -> tuple[Dialect, str]:
    """Return the dialect with the strongest form of the schema, and any error for the schema.

    The schema is tried again after the prompt alone has worked, so that an outage costs nothing.
    """
    if not accepted.schema_fallback:
        return accepted, ""
    enforced = accepted._replace(schema_fallback=None)
    refusal = await requester.with_dialect(enforced).ask(request)
    if not is_rejected(refusal):
        return enforced, ""
    json_mode = accepted._replace(schema_fallback="json_object")
    if not is_rejected(await requester.with_dialect(json_mode).ask(request)):
        return json_mode, refusal.error
    whole = json_mode._replace(avoids_streams=True)
    if _can_avoid_streams(requester, request) and not await _error_in(whole, requester, request):
        return whole, refusal.error
    return accepted, refusal.error


def _can_avoid_streams(requester: Requester, request: Request) -> bool:
    """Return whether evalkit is free to stop streaming. A race of token speed needs streams."""
    endpoint = requester.endpoint
    is_for_labels = request.schema is not None or request.is_as_written
    return is_for_labels and endpoint.engine.streams and "stream" not in endpoint.extra_body


def can_disable_reasoning(requester: Requester, request: Request) -> bool:
    """Return whether evalkit may send `reasoning_effort = "none"`: no other switch is set."""
    endpoint = requester.endpoint
    is_set_by_user = request.is_as_written or re.search(
        "reason|think", f"{endpoint.extra_body} {endpoint.omit}"
    )
    return endpoint.engine.is_generic and not (is_set_by_user or request.decoding.thinking)


def _failed_apart_from_cap(reply: Response) -> bool:
    """Return whether a request failed for a reason other than its output cap."""
    return reply.failure not in (None, "size")


def _is_within_cap(reply: Response) -> bool:
    return (reply.output_tokens or reply.chunks) <= PROBE_MAX_TOKENS + 1


def dropped_fields(dialect: Dialect) -> Iterator[StoredFinding]:
    """Yield a finding if the dialect leaves any fields out."""
    if dialect.dropped:
        message = f"it rejects {', '.join(dialect.dropped)}, so requests go without"
        if "stream_options" in dialect.dropped:
            message += "; with stream = false it may still count tokens"
        yield StoredFinding(code="field_dropped", message=message)


def _harmless_fields(requester: Requester, request: Request) -> tuple[str, ...]:
    """Return the fields that can be dropped without changing answers.

    Whether the model then thinks after all is checked separately.
    """
    endpoint = requester.endpoint
    decoding = request.decoding
    fields = [
        *_BOOKKEEPING_FIELDS,
        *_NEUTRAL_SAMPLER_FIELDS,
        "repeat_penalty",
        "repetition_penalty",
    ]
    if not decoding.temperature:
        fields.append("seed")
    if not decoding.thinking:
        fields += ["chat_template_kwargs", "think"]
    sent = set(endpoint.body(request))
    if endpoint.cache_control == "salt":
        sent.add("cache_salt")
    chosen = {*endpoint.extra_body, *decoding.sampler, *written_body(decoding)}
    if "repetition_penalty" in chosen:
        chosen.add("repeat_penalty")
    return tuple(field for field in fields if field in sent and field not in chosen)


def _with_each_cap_field(requester: Requester, base: Dialect) -> list[Dialect]:
    """Return a dialect with each name for the output cap, or as it is if there is only one."""
    names = requester.endpoint.engine.cap_fields
    if len(names) == 1:
        return [base]
    return [base._replace(cap_field=name) for name in names]


async def _send_until_accepted(
    requester: Requester, request: Request, base: Dialect
) -> tuple[Dialect, list[Response]]:
    """Send a request with each name for the output cap. Return the last dialect and all replies."""
    replies = []
    for dialect in _with_each_cap_field(requester, base):
        replies.append(await requester.with_dialect(dialect).ask(request))
        if not is_rejected(replies[-1]):
            break
    return dialect, replies


async def _try_cap_fields(
    requester: Requester, request: Request, base: Dialect
) -> tuple[Dialect, Response]:
    """Try each name for the output cap, and return the best dialect with its reply.

    Some servers reject one name for the output cap, and others silently ignore the other.
    """
    dialects = _with_each_cap_field(requester, base)
    tried = []
    for dialect in dialects:
        ask = requester.with_dialect(dialect).ask
        capped = request.capped(PROBE_MAX_TOKENS)
        reply = await ask(capped)
        tried.append((dialect, reply))
        obeys_cap = not _failed_apart_from_cap(reply) and _is_within_cap(reply)
        if obeys_cap and len(dialects) > 1 and request.schema and reply.finish_reason == "stop":
            # The answer was too short to tell.
            obeys_cap = _is_within_cap(await ask(replace(capped, schema=_LONG_ANSWER_SCHEMA)))
        if obeys_cap:
            return dialect, reply
        if reply.failure in ("timeout", "connection"):
            break
    return next((attempt for attempt in tried if not _failed_apart_from_cap(attempt[1])), tried[0])


async def _send_with_changes(
    requester: Requester, request: Request, changes: Collection[str]
) -> list[Response]:
    """Send a request as it would be after these remedies, and in the weakest dialect."""
    left_out = (*_harmless_fields(requester, request), *(set(changes) - {"stream", "max_tokens"}))
    base = Dialect(
        dropped=left_out,
        schema_fallback=_weakest_form(requester, request),
        avoids_streams="stream" in changes,
        moves_rubric=request.has_movable_rubric,
    )
    if "the system role" in changes:
        request = request.with_rubric_in_prompt()
    if "max_tokens" in changes:
        request = request.capped(_MIN_CAP_TOKENS)
    return (await _send_until_accepted(requester, request, base))[1]


async def _rejection_error(requester: Requester, request: Request, server: Server) -> Unusable:
    """Return the error that names the fewest changes that get a request accepted, if any do.

    It tries all changes together and then removes them one by one, since several may be needed.
    """
    remedies = _remedies(requester, request)
    needed = list(remedies)
    replies = await _send_with_changes(requester, request, needed)
    if not _failed_apart_from_cap(replies[-1]):
        rejections = []
        for name in remedies:
            fewer = [change for change in needed if change != name]
            replies = await _send_with_changes(requester, request, fewer)
            if _failed_apart_from_cap(replies[-1]):
                rejections += replies
            else:
                needed = fewer
        # The account may have run out meanwhile.
        replies = await _send_with_changes(requester, request, needed)
        if not _failed_apart_from_cap(replies[-1]):
            if not needed:
                return Unusable("it rejected the same request that it now answers: try again")
            advice = "; and ".join(remedies[change] for change in needed)
            return Unusable(f"it rejects {' and '.join(needed)} ({_errors(rejections)}): {advice}")
    return RefusesChat(
        f"it refuses every request, even the barest: {_errors(replies)}"
        f"{advice_on(replies[-1], requester, server.unlisted)}"
    )


def _errors(replies: list[Response]) -> str:
    """Return the different errors of some replies, each in full."""
    return "; ".join({reply.error[:_SAME_ERROR_CHARS]: reply.error for reply in replies}.values())


def _remedies(requester: Requester, request: Request) -> dict[str, str]:
    """Return advice for each part of the request whose removal would change answers or timings."""
    body = requester.endpoint.body(request)
    harmless = _harmless_fields(requester, request)
    remedies: dict[str, str] = {
        name: f'add "{name}" to the backend\'s omit list, which leaves that choice to the server'
        for name in ("temperature", "seed", "reasoning_effort", "chat_template_kwargs")
        if name in body and name not in harmless
    }
    if request.rubric and request.is_as_written:
        remedies["the system role"] = "move your requests' system message into the user's"
    if body.get("stream"):
        remedies["stream"] = "set stream = false for the backend"
    if request.decoding.max_tokens > _MIN_CAP_TOKENS:
        remedies["max_tokens"] = f"lower --max-tokens; it takes {_MIN_CAP_TOKENS}"
    if request.is_as_written and "response_format" in body:
        remedies["response_format"] = (
            "your requests are sent as written, so take it out of them, have their messages ask "
            'for JSON like {"label": "spam"}, and give --labels'
        )
    return remedies


def thinking_problems(request: Request, replies: list[Response]) -> Iterator[StoredFinding]:
    """Yield a finding if thinking is not as requested, or the answer is in the reasoning field."""
    answers = [reply for reply in replies if not reply.failure]
    if any(reply.answered_in_reasoning for reply in answers):
        message = "the server put the answer in its reasoning field, and left the content empty"
        yield StoredFinding(code="answer_in_reasoning", message=message)
    elif not request.decoding.thinking and any(reply.thought for reply in answers):
        message = "the model thought before answering, although the task does not ask for that"
        if all(_has_only_empty_thinking(reply) for reply in answers if reply.thought):
            message = "its answers open with an empty <think> block"
        yield StoredFinding(code="thinking_on", message=message)
    elif request.decoding.thinking and answers and not any(reply.thought for reply in answers):
        message = "the model answered at once, although thinking is meant to be on"
        yield StoredFinding(code="thinking_off", message=message)


def _has_only_empty_thinking(reply: Response) -> bool:
    return not reply.reasoning.strip() and bool(re.match(r"\s*<think>\s*</think>", reply.text))


def empty_answer_problems(replies: list[Response]) -> Iterator[StoredFinding]:
    """Yield a finding if every answer was empty."""
    answers = [reply for reply in replies if not failure_or_refusal(reply)]
    if answers and not any(reply.text.strip() for reply in answers):
        yield StoredFinding(code="empty_answers", message="when checked, every answer was empty")


def with_min_cap(request: Request) -> Request:
    """Return a request with its output cap raised, if needed, to the least that a check needs."""
    return request.capped(max(request.decoding.max_tokens, _MIN_CAP_TOKENS))


async def send_schema_canaries(requester: Requester, accepted: Accepted) -> list[Response]:
    """Send each replica a request whose schema allows only one answer, which no prompt mentions.

    A server that takes no schema gets the request as it is.
    """
    requester = requester.with_dialect(accepted.dialect)
    forcing = _schema_canary(requester, accepted.request)
    return [await ask_and_mask(requester, forcing, replica) for replica in requester.replicas]


def _schema_canary(requester: Requester, request: Request) -> Request:
    forcing = with_min_cap(request)
    if requester.endpoint.dialect.schema_fallback:
        return forcing
    return replace(forcing, schema=closed_object({_CANARY_KEY: CANARY_SCHEMA}))


async def avoid_garbled_streams(
    requester: Requester, accepted: Accepted, canaries: list[Response]
) -> Accepted:
    """Stop streaming if only whole replies can be read, as when each delta repeats the last.

    Both ways are tried again, since a model that nothing constrains may break its JSON by chance.
    """
    streaming = requester.with_dialect(accepted.dialect)
    if not (streaming.endpoint.streams and _can_avoid_streams(requester, accepted.request)):
        return accepted
    dialect = accepted.dialect._replace(avoids_streams=True)
    whole = requester.with_dialect(dialect)
    for canary in canaries:
        request = _schema_canary(streaming, accepted.request)
        sample = canary
        if canary.chunks == 1 and _is_json(canary):  # too short to show how deltas join
            request = accepted.request
            sample = await streaming.ask(request, canary.replica)
        if (
            _is_garbled(sample)
            and _is_json(await whole.ask(request, canary.replica))
            and _is_garbled(await streaming.ask(request, canary.replica))
            and _is_json(await whole.ask(request, canary.replica))
        ):
            fault = sample.error or "its streamed text is not JSON, although its whole replies are"
            return accepted._replace(dialect=dialect, stream_fault=fault)
    return accepted


def _is_garbled(reply: Response) -> bool:
    """Return whether a stream was cut, or ended normally with text that is not JSON."""
    if failure_or_refusal(reply):
        return reply.failure == "cut"
    return reply.finish_reason != "length" and not _is_json(reply)


def _is_json(reply: Response) -> bool:
    try:
        parse_answer(unfenced(reply.text))
    except ValueError:
        return False
    return not reply.failure


async def ask_and_mask(requester: Requester, request: Request, replica: int) -> Response:
    """Send a request, and mask the item's text in the answer, which a finding may quote."""
    reply = await requester.ask(request, replica)
    return msgspec.structs.replace(reply, text=request.masked_in(reply.text))


def adaptation_findings(accepted: Accepted) -> Iterator[StoredFinding]:
    """Yield a finding for each change that lets a server take the task, apart from the schema."""
    if accepted.stream_fault:
        message = (
            "requests go without streaming, so there is no time to a first token: "
            f"{accepted.stream_fault}"
        )
        yield StoredFinding(code="field_dropped", message=message)
    if accepted.system_error:
        message = (
            "the rubric goes at the top of the user's message, since the server refuses the "
            f"system role: {accepted.system_error}"
        )
        yield StoredFinding(code="field_dropped", message=message)


def fallback_finding(accepted: Accepted) -> StoredFinding:
    """Return the finding that says what a server which refuses the schema is sent."""
    form = "by the prompt alone"
    if accepted.dialect.schema_fallback == "json_object":
        form = "in JSON mode, with the schema in the prompt"
    message = (
        f"the schema is not enforced, and the model is asked {form}. The server refuses the "
        f"schema: {accepted.schema_error}"
    )
    return StoredFinding(code="schema_not_enforced", message=message)


def schema_enforcement_problems(canaries: list[Response]) -> Iterator[StoredFinding]:
    """Yield a finding if the server ignored a one-answer schema, or if that test failed."""
    if unforced := next((reply for reply in canaries if _ignored_schema(reply)), None):
        answer = one_line(unforced.text, 80)
        message = f"a schema that allows one answer only was answered with “{answer}”"
        yield StoredFinding(code="schema_not_enforced", message=message)
    yield from (
        unchecked_finding("schema enforcement", reply) for reply in canaries if reply.failure
    )


def unchecked_finding(subject: str, reply: Response) -> StoredFinding:
    """Return the finding that `subject` could not be checked because its request failed."""
    return StoredFinding(code="failures", message=f"{subject} could not be checked: {reply.error}")


def _ignored_schema(reply: Response) -> bool:
    """Return whether a reply shows that the server did not enforce the check's schema."""
    if failure_or_refusal(reply) or not reply.text.strip():
        return False
    if reply.finish_reason == "length":
        return _CANARY_KEY not in reply.text and not reply.thought and len(reply.text.strip()) > 4
    try:
        return bool(parse_answer(after_thinking(reply.text)) != {_CANARY_KEY: CANARY_VALUE})
    except ValueError:
        return True
