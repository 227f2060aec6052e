"""Count the answers whose token counts show that the item's own text came from a cache."""

from collections.abc import Iterable, Sequence
from os.path import commonprefix

from evalkit.store.facts import Response
from evalkit.task.request import Request

_TOLERATED_SHARE = 0.05


def is_item_reuse(reused: int, answers: int) -> bool:
    """Return whether enough answers reused their item's text to affect the rate.

    One does not, as a slot may still hold the last prompt that it was sent.
    """
    return reused > max(_TOLERATED_SHARE * answers, 1)


def reused_answers(requests: Iterable[Request], answers: Sequence[Response]) -> int:
    """Count the answers for which over half of the item's own text was cached."""
    if not any(answer.cached_tokens for answer in answers):
        return 0
    shares = _unique_shares(requests)
    return sum(
        answer.prompt_tokens - answer.cached_tokens
        < shares.get(answer.items, 0) * answer.prompt_tokens / 2
        for answer in answers
        if answer.prompt_tokens and answer.cached_tokens
    )


def _unique_shares(requests: Iterable[Request]) -> dict[tuple[str, ...], float]:
    """Return, for each request, the share of its messages that no other request begins with."""
    ordered = sorted(requests, key=lambda request: request.prompt)
    shares = {}
    for index, request in enumerate(ordered):
        neighbours = ordered[max(index - 1, 0) : index] + ordered[index + 1 : index + 2]
        prefixes = (commonprefix([request.prompt, other.prompt]) for other in neighbours)  # noqa: RUF071
        unshared = request.prompt[max(map(len, prefixes), default=0) :]
        shares[request.items] = len(unshared.encode()) / max(request.size, 1)
    return shares
