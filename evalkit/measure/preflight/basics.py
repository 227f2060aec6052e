"""What every race needs to know of a backend: the name of its output cap, and whether it thinks."""

from collections.abc import Iterator

from evalkit.measure.wire.asker import Asker
from evalkit.record.facts import Response
from evalkit.record.manifest import Problem
from evalkit.task.request import Request

_TINY_CAP = 4


async def find_cap_field(asker: Asker, request: Request) -> str | None:
    """Some servers reject one name for the output cap, and others silently ignore the other."""
    names = asker.endpoint.engine.cap_fields
    if len(names) == 1:
        return None
    accepted = []
    for name in names:
        reply = await asker.with_cap_field(name).ask(request.capped(_TINY_CAP))
        if reply.failure in ("timeout", "connection"):
            break
        if not reply.failure:
            if (reply.output_tokens or reply.chunks) <= _TINY_CAP + 1:
                return name
            accepted.append(name)
    return (accepted or names)[0]


def thinking_problems(request: Request, replies: list[Response]) -> Iterator[Problem]:
    if not request.decoding.thinking and any(reply.thought for reply in replies):
        message = "the model thought before answering, although thinking is meant to be off"
        yield Problem(code="thinking_on", message=message)
