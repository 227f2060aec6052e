"""Time a pass with an arrival rate, and decide whether the server kept up."""

from collections.abc import Sequence
from statistics import linear_regression, pvariance

from msgspec.structs import replace

from evalkit.analysis.scoring.steady import INSTANT_S
from evalkit.store.facts import Response

_BEYOND_NOISE = 3  # standard errors
_GROWING = 0.1  # seconds of latency for each second
_TIMES_THE_QUICKEST = 4


def from_due(response: Response) -> Response:
    """Return the response with its times counted from when the request was due, not sent."""
    if not (wait_s := response.late_s + response.held_s):
        return response
    times = ("latency_s", "first_token_s", "first_answer_s", "last_token_s")
    known = {name: value + wait_s for name in times if (value := getattr(response, name))}
    return replace(response, sent_s=response.sent_s - wait_s, **known)


def was_cut(responses: Sequence[Response]) -> bool:
    """Return whether the pass was stopped before all of its requests were sent."""
    return any(response.failure == "unsent" for response in responses)


def backlog_grew(responses: Sequence[Response], padding: Sequence[Response]) -> bool:
    """Return whether the server fell behind: the pass was stopped, or latency kept rising."""
    if was_cut(responses):
        return True
    latencies = [response.latency_s for response in (*responses, *padding) if not response.failure]
    return _growth(responses) > _GROWING and max(latencies) > _TIMES_THE_QUICKEST * min(latencies)


def arrival_seconds(
    responses: Sequence[Response], padding: Sequence[Response], rate: float
) -> float:
    """Return the time the requests took to arrive or, if the server fell behind, to be answered."""
    sent = [response for response in responses if response.failure != "unsent"]
    if len(sent) == len(responses):
        return len(responses) / rate * (1 + _growth(responses))
    ended = [response for response in (*sent, *padding) if response.failure != "abandoned"]
    span_s = max(response.sent_s + response.latency_s for response in ended) - min(
        response.sent_s for response in ended
    )
    return len(sent) * max(span_s / len(ended), 1 / rate, INSTANT_S)


def _growth(responses: Sequence[Response]) -> float:
    """Return the slope of latency over time if it is clearly positive, and otherwise 0."""
    answered = [
        (response.sent_s, response.latency_s) for response in responses if not response.failure
    ]
    if len(answered) < 5 or len({due for due, _ in answered}) < 2:
        return 0.0
    due, latency = zip(*answered, strict=True)
    slope = linear_regression(due, latency).slope
    variance = max(pvariance(latency) / pvariance(due) - slope**2, 0) / (len(due) - 2)
    return slope if slope > max(_BEYOND_NOISE * variance**0.5, 1e-6) else 0.0
