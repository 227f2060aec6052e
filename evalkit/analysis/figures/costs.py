"""The cost of valid classifications, and of the race itself."""

from collections.abc import Iterator, Sequence

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.store.costs import Usage
from evalkit.store.race import Backend
from evalkit.store.reader import StoredRun
from evalkit.store.spending import Accounts, read_accounts


def cost_per_1000(
    backend: Backend,
    passes: Sequence[ScoredPass],
    valid_per_s: float,
    weights: Sequence[float] | None = None,
) -> float | None:
    """Return the cost of 1,000 valid answers, including the invalid ones paid for on the way.

    `weights` are the items', in order of id.
    """
    if not backend.priced or not valid_per_s:
        return None
    usage = Usage()
    valid = 0.0
    for scored in passes:
        for result, weight in zip(
            scored.results, weights or [1] * len(scored.results), strict=True
        ):
            usage.add(result.timed, weight / len(result.timed.items))
            if result.parsed.outcome == "valid":
                valid += weight
    cost = usage.cost(backend, valid / valid_per_s)
    return None if cost is None else 1000 * cost / valid


def accounts_of(run: StoredRun) -> Accounts:
    """Return the accounts of a run's priced backends.

    A run of version 1 that sent padding has none, since it recorded only the scored requests.
    """
    is_whole = not any(stored.unrecorded[0] for stored in run.passes)
    return read_accounts(run.folder, run.manifest.race.backends) if is_whole else {}


def cost_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if missing token counts leave a priced backend's cost unknown."""
    if backend.config.price_per_million and backend.run.panel:
        uncounted = [
            condition
            for condition, passes in backend.conditions.items()
            if any(
                not response.prompt_tokens or response.output_tokens is None
                for scored in passes
                for response in scored.answered
            )
        ]
        if uncounted:
            clause = "answers came without token counts, so their cost is unknown"
            yield Finding.at(uncounted, "cost_unknown", clause)
