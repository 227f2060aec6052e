"""Find out whether a server that cannot be controlled serves a repeated item from its cache."""

from collections.abc import Iterable
from itertools import cycle, islice, starmap
from statistics import fmean
from typing import NamedTuple

from evalkit.client.engines.generic import Engine
from evalkit.execution.sender import Requester
from evalkit.store.facts import Response
from evalkit.task.request import Request, unique_mark
from evalkit.task.variant import TaskVariant

_PAIRS_A_ROUND = 4
_MOST_ROUNDS = 3
_NOTICEABLE = 0.05  # of a request's time
_STRIKING = 0.25  # of a request's time
_HIDDEN_REPLICAS = 4


async def reuses_items(requester: Requester, variant: TaskVariant) -> bool | None:
    """Send a few marked items, and then the same again. Return None if none was answered twice.

    Others come between an item and its repeat, as in a pass, so that a server which keeps only its
    last prompt does not count. Noisy timings get further rounds.
    """
    by_length = sorted(variant.requests(variant.prompts), key=lambda request: request.size)
    longer = cycle(by_length[len(by_length) * 2 // 3 :])  # a cache saves more on these
    pairs: list[_Pair] = []
    for _ in range(_MOST_ROUNDS):
        pairs += await _send_twice(requester, islice(longer, _PAIRS_A_ROUND))
        if not 1 / 4 < _share_reused(pairs, _NOTICEABLE) < 1:
            break
    if not pairs or _share_reused(pairs, _NOTICEABLE) >= 2 / 3:
        return True if pairs else None
    if requester.endpoint.engine.name != Engine.name or any(
        pair.again.cached_tokens for pair in pairs
    ):
        return False
    # One address may be a load balancer, whose replicas each have a cache that nothing counts.
    for _ in range(2):
        pairs = await _send_twice(requester, islice(longer, 2), _HIDDEN_REPLICAS)
        if _share_reused(pairs, _STRIKING) < 1:
            return False
    return True


class _Pair(NamedTuple):
    """The responses to a marked request and to its repeat."""

    first: Response
    again: Response


async def _send_twice(
    requester: Requester, requests: Iterable[Request], copies: int = 1
) -> list[_Pair]:
    """Send each request `copies` times in a row, and then each once more."""
    firsts = []
    for request in requests:
        mark = unique_mark()
        first, *_ = [await requester.ask(request, mark=mark) for _ in range(copies)]
        if not first.failure:
            firsts.append((first, request, mark))
    pairs = [
        _Pair(first, await requester.ask(request, mark=mark)) for first, request, mark in firsts
    ]
    return [pair for pair in pairs if not pair.again.failure]


def _share_reused(pairs: list[_Pair], gain: float) -> float:
    """Return the share of repeats that were cached, or sooner by `gain` of a request's time."""

    def came_from_cache(first: Response, again: Response) -> bool:
        if again.read_less_than(first):
            return True
        # A gateway may fill in zeros, so only counts that show a working cache are taken on trust.
        before_s, after_s = (reply.first_token_s or reply.latency_s for reply in (first, again))
        return not again.cached_tokens and before_s - after_s > gain * first.latency_s

    return fmean(starmap(came_from_cache, pairs)) if pairs else 0.0
