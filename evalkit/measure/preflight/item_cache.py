"""Find out whether a server that cannot be controlled serves a repeated item from its cache."""

from itertools import cycle, islice

from evalkit.measure.wire.asker import Asker
from evalkit.record.facts import Response
from evalkit.task.request import Request, unique_mark
from evalkit.task.variant import TaskVariant

_PAIRS_A_ROUND, _MOST_ROUNDS = 4, 3
_NOTICEABLE = 0.05  # of a request's time


async def reuses_items(asker: Asker, variant: TaskVariant) -> bool | None:
    """Send a few marked items, and then the same again. Return None if none was answered twice.

    Others come between an item and its repeat, as in a pass, so that a server which keeps only its
    last prompt does not count. Noisy timings get further rounds.
    """
    by_length = sorted(variant.requests(variant.prompts), key=lambda request: request.size)
    longer = cycle(by_length[len(by_length) * 2 // 3 :])  # a cache saves more on these
    reused: list[bool] = []
    for _ in range(_MOST_ROUNDS):
        reused += await _one_round(asker, list(islice(longer, _PAIRS_A_ROUND)))
        if all(reused) or reused.count(True) <= len(reused) / 4:
            break
    return reused.count(True) >= len(reused) * 2 / 3 if reused else None


async def _one_round(asker: Asker, requests: list[Request]) -> list[bool]:
    marked = [(request, unique_mark()) for request in requests]
    firsts = [await asker.ask(request, mark=mark) for request, mark in marked]
    pairs = [
        (first, await asker.ask(request, mark=mark))
        for first, (request, mark) in zip(firsts, marked, strict=True)
        if not first.failure
    ]
    return [_came_from_cache(first, again) for first, again in pairs if not again.failure]


def _came_from_cache(first: Response, again: Response) -> bool:
    if again.read_less_than(first):
        return True
    # A gateway may fill in zeros, so only counts that show a working cache are taken on trust.
    if again.cached_tokens:
        return False
    before_s, after_s = (reply.first_token_s or reply.latency_s for reply in (first, again))
    return before_s - after_s > _NOTICEABLE * first.latency_s
