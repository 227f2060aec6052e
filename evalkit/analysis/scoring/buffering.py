"""A stream that was held back and delivered at once times the proxy, and not the first token."""

from collections.abc import Sequence

from msgspec.structs import replace

from evalkit.record.facts import Response

_NO_MODEL_IS_FASTER_S = 0.00025  # for a token
_OF_THE_LATENCY = 0.05
_FEWEST_CHUNKS, _FEWEST_TOKENS = 4, 8
_MOST_TOKENS_A_CHUNK = 32  # even under speculation


def _came_at_once(response: Response) -> bool | None:
    """None where it is too short to tell."""
    if response.first_token_s is None or response.last_token_s is None:
        return None
    tokens = response.output_tokens or max(response.chunks, len(response.text) // 4)
    tokens -= response.reasoning_tokens or 0  # which may be hidden
    in_pieces = response.chunks >= _FEWEST_CHUNKS and tokens >= _FEWEST_TOKENS
    if not in_pieces and tokens < _MOST_TOKENS_A_CHUNK:
        return None
    span_s = response.last_token_s - response.first_token_s
    return span_s < min(_NO_MODEL_IS_FASTER_S * tokens, _OF_THE_LATENCY * response.latency_s)


def is_buffered(responses: Sequence[Response]) -> bool:
    verdicts = [_came_at_once(one) for one in responses if not one.failure]
    return verdicts.count(True) > verdicts.count(False)


def without_token_times(response: Response) -> Response:
    return replace(
        response, first_token_s=None, first_answer_s=None, last_token_s=None, median_gap_s=None
    )
