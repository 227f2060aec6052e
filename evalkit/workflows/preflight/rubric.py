"""Check that the rubric reaches the model, and find how a hosted API is made to cache it."""

from dataclasses import replace
from typing import get_args

from evalkit.client.engines.generic import Engine
from evalkit.execution.sender import Requester
from evalkit.store.facts import Response
from evalkit.store.manifest import CacheMarker, Dialect, StoredFinding
from evalkit.task.prompts import count_words
from evalkit.task.request import SMALL_CAP, Request, unique_mark

_FEWEST_CACHED = 512  # tokens: no hosted API caches less
_MOST_BYTES_A_TOKEN = 6


def _fewest_tokens(text: str) -> float:
    return max(count_words(text), len(text.encode()) / _MOST_BYTES_A_TOKEN)


async def lost_rubric(
    requester: Requester, request: Request, reply: Response
) -> list[StoredFinding]:
    """Report a chat template that drops the system message, if `reply` counted few tokens.

    The rubric then adds its tokens to a prompt only when it is moved into the user's message.
    """
    expected = _fewest_tokens(f"{request.rubric} {request.prompt}")
    if not request.rubric or not 0 < (reply.prompt_tokens or 0) < 1.1 * expected:
        return []
    mark = unique_mark()
    rubric = f"{unique_mark()} {request.rubric}"  # which no cache has seen
    as_usual = replace(request.capped(SMALL_CAP), rubric=rubric)
    moved = replace(as_usual, rubric="", prompt=f"{rubric} {request.prompt}", opening=0)
    few, many = [(await requester.ask(one, mark=mark)).prompt_tokens for one in (as_usual, moved)]
    if not few or not many or many - few < 0.8 * _fewest_tokens(rubric):
        return []
    message = (
        f"its chat template drops the system message, so the model never sees the rubric: a prompt "
        f"has {few:,} tokens with the rubric there, and {many:,} with it in the user's message"
    )
    return [StoredFinding(code="rubric_dropped", message=message)]


async def with_a_cached_rubric(
    requester: Requester, request: Request, dialect: Dialect, reply: Response
) -> Dialect:
    """Return the dialect with a marker after the rubric, if that is seen to get it cached."""
    endpoint = requester.endpoint
    is_long = (reply.prompt_tokens or 0) >= _FEWEST_CACHED or reply.cache_write_tokens
    is_ours = not request.is_as_written and "prompt_cache_options" not in endpoint.extra_body
    is_hosted = endpoint.engine.name == Engine.name and endpoint.engine.shared_cache
    if not (is_long and is_ours and is_hosted and (request.rubric or request.earlier)):
        return dialect

    async def is_cached(tried: Dialect) -> bool:
        """Send two items. The second must read the rubric, and pay for no write of its own text."""
        for _ in range(2):
            if (last := await requester.with_dialect(tried).ask(request)).failure:
                return False
        return bool(last.cached_tokens) and not last.cache_write_tokens

    for marker in (None, *get_args(CacheMarker)):
        if await is_cached(marked := dialect._replace(cache_marker=marker)):
            return marked
    return dialect
