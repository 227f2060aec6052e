"""How often a row is asked again, and how soon."""

import random
import re

from evalkit.store.facts import Response
from evalkit.task.prompts import count_words, looks_cut, tokens_needed
from evalkit.task.request import Request

# Those that are slow to fail, and likely to fail alike, get fewer.
_TRIES = {"timeout": 2, "truncated": 2, "refused": 2, "too_long": 1}
_USUAL_TRIES, _THROTTLED_TRIES = 6, 12
SPARE_TRIES = 3  # for a row that failed while its server was away, which it may have caused
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.25, 30
_ABOUT_LENGTH = re.compile(r"context|too (long|large)|maximum.{0,30}(length|tokens)", re.IGNORECASE)


def tries_for(outcome: str, response: Response) -> int:
    if response.status == 429:
        return _THROTTLED_TRIES
    if response.status in (400, 413, 422):
        return 1
    return _TRIES.get(outcome, _USUAL_TRIES)


def wait_s(tries: int) -> float:
    """After so many failures. Jitter keeps those that failed together from returning together."""
    return min(_FIRST_WAIT_S * 2.0 ** (tries - 1), _LONGEST_WAIT_S) * random.uniform(1, 1.5)


def too_long(request: Request, response: Response, context: int) -> str | None:
    """Why the prompt did not fit. The answer to one that was cut in silence is no answer."""
    if response.failure:
        is_refused = response.status in (200, 400, 422) and _ABOUT_LENGTH.search(response.error)
        return response.error if is_refused or response.status == 413 else None
    tokens = response.prompt_tokens
    if not tokens or len(request.prompt) + len(request.rubric) < context / 4:
        return None
    words = count_words(request.rubric, request.prompt)
    if looks_cut(tokens, words) and tokens_needed(request.rubric, [request.prompt], 0) > context:
        return f"the server counted {tokens:,} tokens for {words:,} words, so it was cut"
    return None
