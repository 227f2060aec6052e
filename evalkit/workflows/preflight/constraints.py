"""Check that a backend enforces a schema or a list of choices, and does not just accept it."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from evalkit.execution.sender import Requester
from evalkit.store.facts import Response
from evalkit.store.manifest import StoredFinding
from evalkit.task.request import Request
from evalkit.task.schema import parse_answer
from evalkit.task.shapes.config import as_json, closed_object
from evalkit.text import one_line

# No prompt mentions these, so only a server that enforces the constraint can answer with them.
_KEY = "zq"
_VALUE = "xyzzy"
_ONE_VALUE = {"type": "string", "enum": [_VALUE]}
_MIN_CAP = 64


def _with_min_cap(request: Request) -> Request:
    """Return a request with its output cap raised, if needed, to the least that a check needs."""
    return request.capped(max(request.decoding.max_tokens, _MIN_CAP))


async def schema_canaries(requester: Requester, request: Request) -> list[Response]:
    """Send each replica a request whose schema allows only one answer, which no prompt mentions."""
    forcing = replace(_with_min_cap(request), schema=closed_object({_KEY: _ONE_VALUE}))
    return [await _ask_and_mask(requester, forcing, replica) for replica in requester.replicas]


async def _ask_and_mask(requester: Requester, request: Request, replica: int) -> Response:
    """Ask, and mask the item in the answer, which a message will quote if it is the wrong one."""
    reply = await requester.ask(request, replica)
    return msgspec.structs.replace(reply, text=request.masked_in(reply.text))


def schema_enforcement_problems(canaries: list[Response]) -> Iterator[StoredFinding]:
    """Yield a finding if the server ignored a one-answer schema, or if that test failed."""
    if unforced := next((reply for reply in canaries if _ignored_schema(reply)), None):
        answer = one_line(unforced.text, 80)
        message = f"a schema that allows one answer only was answered with “{answer}”"
        yield StoredFinding(code="schema_not_enforced", message=message)
    yield from (unchecked("schema enforcement", reply) for reply in canaries if reply.failure)


def unchecked(subject: str, reply: Response) -> StoredFinding:
    """Return the finding that `subject` could not be checked because its request failed."""
    return StoredFinding(code="failures", message=f"{subject} could not be checked: {reply.error}")


def _ignored_schema(reply: Response) -> bool:
    """Return whether a reply shows that the server did not enforce the check's schema."""
    if reply.failure or not reply.text.strip():
        return False
    if reply.finish_reason == "length":
        return _KEY not in reply.text and not reply.thought and len(reply.text.strip()) > 4
    try:
        return bool(parse_answer(reply.text) != {_KEY: _VALUE})
    except ValueError:
        return True


async def unenforced(requester: Requester, request: Request) -> str | None:
    """Describe how any replica failed to enforce a bare answer's constraint, or return None."""
    if request.choices:
        forcing = replace(_with_min_cap(request), choices=(_VALUE,))
        expected = _VALUE
    else:
        forcing = replace(_with_min_cap(request), schema=_ONE_VALUE)
        expected = as_json(_VALUE)
    for replica in requester.replicas:
        reply = await _ask_and_mask(requester, forcing, replica)
        if reply.failure:
            return f"the server refused its constraint: {reply.error}"
        if reply.text.strip().removeprefix(request.prefill.strip()).strip() != expected:
            answer = one_line(reply.text, 80)
            return f"a constraint that allows one answer only was answered with “{answer}”"
    return None
