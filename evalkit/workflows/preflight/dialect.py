"""Find which request fields a server accepts, by trial, since error messages vary."""

import re
from collections.abc import Iterator
from dataclasses import replace

from evalkit.client.engines.generic import Engine
from evalkit.client.engines.probe import Unusable
from evalkit.execution.sender import Requester
from evalkit.store.facts import Response
from evalkit.store.manifest import Dialect, StoredFinding
from evalkit.task.request import SMALL_CAP, Request
from evalkit.task.shapes.config import closed_object
from evalkit.task.written import written_body

_LONG_ANSWER = closed_object({"zq": {"type": "string", "enum": [" ".join(["xyzzy"] * 24)]}})
_NEUTRAL = ("top_p", "min_p", "top_k", "frequency_penalty", "presence_penalty")
_BOOKKEEPING = ("stream_options", "cache_salt", "cache_prompt", "return_spec_tokens_details")


async def cap_dialect(requester: Requester, request: Request) -> Dialect:
    """Find the name of the output cap that works, where the engine has several."""
    if len(requester.endpoint.engine.cap_fields) == 1:
        return Dialect()
    return (await _with_a_working_cap(requester, request, Dialect()))[0]


def is_rejected(reply: Response) -> bool:
    """Return whether the server rejected the request, which some do with HTTP 200 or 500."""
    return reply.failure == "server" and not reply.chunks and reply.status in (200, 400, 422, 500)


async def adapted(requester: Requester, request: Request, usual: Dialect) -> Dialect:
    """Return the dialect that the server accepts with the fewest fields dropped.

    Raises Unusable if it needs a change that could alter answers.
    """
    harmless = _harmless_fields(requester, request)
    dialect, reply = await _with_a_working_cap(requester, request, Dialect(dropped=harmless))
    if is_rejected(reply) and can_switch_reasoning_off(requester, request):
        # OpenAI's reasoning models take a temperature only with reasoning off.
        switched = Dialect(dropped=harmless, asks_for_no_reasoning=True)
        if not is_rejected((tried := await _with_a_working_cap(requester, request, switched))[1]):
            dialect, reply = tried
    if is_rejected(reply):
        await _raise_with_remedy(requester, request, harmless, reply)
    if _failed(reply):
        return usual
    for name in harmless:
        fewer = dialect._replace(dropped=tuple(field for field in dialect.dropped if field != name))
        if not is_rejected(await requester.with_dialect(fewer).ask(request.capped(SMALL_CAP))):
            dialect = fewer
    return dialect


def can_switch_reasoning_off(requester: Requester, request: Request) -> bool:
    """Return whether `reasoning_effort = "none"` is evalkit's to send: no other switch is known."""
    endpoint = requester.endpoint
    is_users = request.is_as_written or re.search(
        "reason|think", f"{endpoint.extra_body} {endpoint.omit}"
    )
    return endpoint.engine.name == Engine.name and not (is_users or request.decoding.thinking)


def _failed(reply: Response) -> bool:
    """Return whether a request failed for another cause than its cap."""
    return reply.failure not in (None, "size")


def _is_within_the_cap(reply: Response) -> bool:
    return (reply.output_tokens or reply.chunks) <= SMALL_CAP + 1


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
    fields = [*_BOOKKEEPING, *_NEUTRAL, "repeat_penalty", "repetition_penalty"]
    fields += [] if decoding.temperature else ["seed"]
    fields += [] if decoding.thinking else ["chat_template_kwargs", "think"]
    sent = set(endpoint.body(request))
    if endpoint.cache_control == "salt":
        sent.add("cache_salt")
    chosen = {*endpoint.extra_body, *decoding.sampler, *written_body(decoding)}
    chosen |= {"repeat_penalty"} if "repetition_penalty" in chosen else set()
    return tuple(field for field in fields if field in sent and field not in chosen)


async def _with_a_working_cap(
    requester: Requester, request: Request, base: Dialect
) -> tuple[Dialect, Response]:
    """Try each name for the output cap, and return the best dialect with its reply.

    Some servers reject one name for the output cap, and others silently ignore the other.
    """
    names = requester.endpoint.engine.cap_fields
    tried = []
    for name in names:
        dialect = base._replace(cap_field=name if len(names) > 1 else None)
        ask = requester.with_dialect(dialect).ask
        capped = request.capped(SMALL_CAP)
        tried.append((dialect, reply := await ask(capped)))
        is_kept = not _failed(reply) and _is_within_the_cap(reply)
        if is_kept and len(names) > 1 and request.schema and reply.finish_reason == "stop":
            # The answer was too short to tell.
            is_kept = _is_within_the_cap(await ask(replace(capped, schema=_LONG_ANSWER)))
        if is_kept:
            return dialect, reply
        if reply.failure in ("timeout", "connection"):
            break
    return next((attempt for attempt in tried if not _failed(attempt[1])), tried[0])


async def _raise_with_remedy(
    requester: Requester, request: Request, harmless: tuple[str, ...], rejection: Response
) -> None:
    """Raise Unusable with the fewest changes that get the request accepted, if any do.

    It starts from all of them together, since a server may need several.
    """
    remedies = _remedies(requester, request)

    async def is_taken(changes: list[str]) -> bool:
        endpoint = requester.endpoint
        asked = request
        if "stream" in changes:
            endpoint = replace(endpoint, engine=replace(endpoint.engine, streams=False))
        if "the system role" in changes:
            asked = replace(asked, rubric="")
        if "response_format" in changes:
            asked = replace(asked, schema=None)
        left_out = (*harmless, *(change for change in changes if change != "stream"))
        _, reply = await _with_a_working_cap(
            replace(requester, endpoint=endpoint), asked, Dialect(dropped=left_out)
        )
        return not _failed(reply)

    needed = list(remedies)
    if not await is_taken(needed):
        return
    for name in remedies:
        if await is_taken(fewer := [change for change in needed if change != name]):
            needed = fewer
    if needed:
        advice = "; and ".join(remedies[change] for change in needed)
        raise Unusable(f"it rejects {' and '.join(needed)} ({rejection.error}): {advice}")


def _remedies(requester: Requester, request: Request) -> dict[str, str]:
    """Return advice for each part of the request whose removal would change answers or timings."""
    body = requester.endpoint.body(request)
    remedies: dict[str, str] = {
        name: f'add "{name}" to the backend\'s omit list, which leaves that choice to the server'
        for name in ("temperature", "seed", "reasoning_effort", "chat_template_kwargs")
        if name in body and name not in _harmless_fields(requester, request)
    }
    if request.rubric:
        remedies["the system role"] = 'move the rubric to the top of the template, with rubric = ""'
    if body.get("stream"):
        remedies["stream"] = "set stream = false for the backend"
    if "response_format" in body:
        remedies["response_format"] = (
            'simplify the schema, or set omit = ["response_format"] to ask by the prompt alone'
        )
    return remedies
