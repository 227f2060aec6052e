"""What valid classifications cost, and what a race itself did."""

from collections.abc import Iterator, Sequence

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.record.costs import Usage
from evalkit.record.ledger import requests_to
from evalkit.record.race import Backend


class NoTokenCounts(Finding, frozen=True, kw_only=True):
    code: str = "cost_unknown"


def cost_per_1000(
    backend: Backend,
    passes: Sequence[ScoredPass],
    valid_per_s: float,
    weights: Sequence[float] | None = None,
) -> float | None:
    """Invalid answers are paid for too. `weights` are the items', in order of id."""
    if not backend.priced or not valid_per_s:
        return None
    usage, valid = Usage(), 0.0
    for one in passes:
        for result, weight in zip(one.results, weights or [1] * len(one.results), strict=True):
            usage.add(result.timed, weight / len(result.timed.items))
            valid += weight * (result.reading.outcome == "valid")
    cost = usage.cost(backend, valid / valid_per_s)
    return None if cost is None else 1000 * cost / valid


def race_usage(backend: ScoredBackend) -> Usage | None:
    """Of every request, where tokens are priced. Version 1 recorded only the scored ones."""
    if not backend.config.price_per_million or any(p.facts.unrecorded[0] for p in backend.passes):
        return None
    usage = Usage()
    for response in requests_to(backend.run, backend.stored_name):
        usage.add(response)
    return usage


def cost_findings(backend: ScoredBackend) -> Iterator[Finding]:
    if backend.config.price_per_million and backend.run.panel:
        uncounted = [
            condition
            for condition, passes in backend.conditions.items()
            if any(
                not response.prompt_tokens or response.output_tokens is None
                for one in passes
                for response in one.answered
            )
        ]
        if uncounted:
            yield NoTokenCounts(backend=backend.name, conditions=uncounted)
