"""Findings about the delivery of answers: buffering, reloads, rate limits and stalls."""

from collections.abc import Iterator

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.text import counted, duration, figure

# Ollama counts a little loading for every request.
_SURELY_A_LOAD_S = 1.0
_MAYBE_A_LOAD_S = 0.25
_TIMES_THE_LEAST = 5


def stalls(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if any of a backend's timed requests stalled."""
    stalled = [
        (scored.condition, response.latency_s)
        for scored in backend.passes
        for response in scored.responses
        if response.stalled or (scored.steady_rate and response in scored.steady_rate.stragglers)
    ]
    if stalled:
        conditions, seconds = zip(*stalled, strict=True)
        clause = f"{counted(len(stalled), 'request')} stalled, for up to {duration(max(seconds))}"
        yield Finding.at(conditions, "stalled_request", clause)


def never_accepted(backend: ScoredBackend) -> int:
    """Count the timed or scored requests that a backend's rate limit never let in."""
    sent = (r for scored in backend.passes for r in (*scored.facts.scored, *scored.facts.copies))
    return sum(response.is_rate_limited for response in sent)


def throttling(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if a backend refused any request because of its rate limit."""
    refused = [
        scored.condition
        for scored in backend.passes
        for response in (*scored.facts.scored, *scored.facts.unscored)
        if response.is_rate_limited
    ]
    clause = f"it refused {counted(len(refused), 'request')} for its rate limit"
    if lost := never_accepted(backend):
        clause += f". Labels leave out {counted(lost, 'request')} that it never accepted"
    if refused:
        yield Finding.at(refused, "rate_limited", clause)


def delivery_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a backend's findings about rate limits, stalls, buffering and model reloads."""
    yield from throttling(backend)
    yield from stalls(backend)
    if held := [scored.condition for scored in backend.passes if scored.buffered]:
        in_order = (condition for condition in backend.conditions if condition in held)
        yield Finding.at(
            in_order, "buffered_stream", "something held each stream back until its end"
        )
    loadings = [
        (scored.condition, response.server_load_s)
        for scored in backend.passes
        for response in scored.responses
        if response.server_load_s
    ]
    least_s = min((seconds for _, seconds in loadings), default=0)
    bar_s = min(_SURELY_A_LOAD_S, max(_MAYBE_A_LOAD_S, _TIMES_THE_LEAST * least_s))
    if slow := [(condition, seconds) for condition, seconds in loadings if seconds > bar_s]:
        conditions, waits_s = zip(*slow, strict=True)
        waited = f"{counted(len(slow), 'request')} waited up to {figure(max(waits_s))} s"
        yield Finding.at(conditions, "model_reloaded", f"{waited} for the model to load")
