"""Findings about the delivery of answers: buffering, reloads, rate limits and stalls."""

from collections.abc import Iterator

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend

# Ollama counts a little loading for every request.
_SURELY_A_LOAD_S, _MAYBE_A_LOAD_S, _TIMES_THE_LEAST = 1.0, 0.25, 5


class Buffered(Finding, frozen=True, kw_only=True):
    """Streamed answers arrived all at once."""

    code: str = "buffered_stream"


class Reloaded(Finding, frozen=True, kw_only=True):
    """The server loaded its model during a pass."""

    code: str = "model_reloaded"
    requests: int
    longest_s: float


class RateLimited(Finding, frozen=True, kw_only=True):
    """The server refused requests because of its rate limit."""

    code: str = "rate_limited"
    refusals: int
    given_up: int  # scored requests that never got in


class Stalled(Finding, frozen=True, kw_only=True):
    """Requests were out for far longer than any other."""

    code: str = "stalled_request"
    requests: int
    longest_s: float


def stalls(backend: ScoredBackend) -> Iterator[Stalled]:
    """Yield a finding if any of a backend's timed requests stalled."""
    stalled = [
        (scored.condition, response.latency_s)
        for scored in backend.passes
        for response in scored.responses
        if response.stalled or (scored.steady_rate and response in scored.steady_rate.stragglers)
    ]
    if stalled:
        yield Stalled(
            backend=backend.name,
            conditions=list(dict.fromkeys(condition for condition, _ in stalled)),
            requests=len(stalled),
            longest_s=max(seconds for _, seconds in stalled),
        )


def throttling(backend: ScoredBackend) -> Iterator[RateLimited]:
    """Yield a finding if a backend refused any request because of its rate limit."""
    refused = [
        (scored.condition, response)
        for scored in backend.passes
        for response in (*scored.facts.scored, *scored.facts.unscored)
        if response.is_rate_limited
    ]
    if refused:
        yield RateLimited(
            backend=backend.name,
            conditions=list(dict.fromkeys(condition for condition, _ in refused)),
            refusals=len(refused),
            given_up=sum(response.role in ("scored", "copy") for _, response in refused),
        )


def delivery_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a backend's findings about rate limits, stalls, buffering and model reloads."""
    yield from throttling(backend)
    yield from stalls(backend)
    if held := [
        key for key, passes in backend.conditions.items() if any(p.buffered for p in passes)
    ]:
        yield Buffered(backend=backend.name, conditions=held)
    loads = [
        (scored.condition, response.server_load_s)
        for scored in backend.passes
        for response in scored.responses
        if response.server_load_s
    ]
    least_s = min((seconds for _, seconds in loads), default=0)
    bar_s = min(_SURELY_A_LOAD_S, max(_MAYBE_A_LOAD_S, _TIMES_THE_LEAST * least_s))
    if slow := [(condition, seconds) for condition, seconds in loads if seconds > bar_s]:
        yield Reloaded(
            backend=backend.name,
            conditions=list(dict.fromkeys(condition for condition, _ in slow)),
            requests=len(slow),
            longest_s=max(seconds for _, seconds in slow),
        )
