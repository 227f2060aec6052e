"""Compare the speed of backends, and find rankings that reverse or are too close to call."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.model import SpeedComparison
from evalkit.analysis.stats.intervals import MARGIN, Ratio, ratio_of
from evalkit.store.conditions import Condition
from evalkit.task.variant import DEFAULT_VARIANT

CLOSE = 0.10


class TooClose(Finding, frozen=True, kw_only=True):
    """A group of backends, each within 10% of another's rate and not shown to differ from it."""

    code: str = "too_close"
    backends: list[str]
    workload: str | None
    widest_gap: float


class Crossover(Finding, frozen=True, kw_only=True):
    """The finding's backend overtakes another as the load rises."""

    code: str = "crossover"
    led: str
    before: SpeedComparison
    after: SpeedComparison


def ratio_between(a: Figures, b: Figures) -> Ratio:
    """Return the ratio of two conditions' rates, paired by round if they are from one run."""
    if not a.pass_rates or not b.pass_rates:
        return Ratio(None)
    return ratio_of(a.pass_rates, b.pass_rates, interleaved=a.run == b.run)


def compare_speeds(conditions: Sequence[Figures]) -> list[SpeedComparison]:
    """Compare each backend with every earlier one, and each variant with its backend's default."""
    comparisons = []
    for b, a in combinations(conditions, 2):
        plain = Condition(a.backend, DEFAULT_VARIANT, a.condition.load)
        if b.condition in (a.condition.on(b.backend), plain):
            ratio = ratio_between(a, b)
            comparisons.append(
                SpeedComparison(
                    a=a.condition,
                    b=b.condition,
                    workload=a.workload,
                    ratio=ratio.value,
                    ratio_ci=ratio.interval,
                    verdict=ratio.verdict,
                    paired=ratio.paired,
                    repeats_needed=ratio.repeats_needed,
                )
            )
    return [comparison for levels in _group_by_setup_pair(comparisons) for comparison in levels]


def _group_by_setup_pair(comparisons: Sequence[SpeedComparison]) -> list[list[SpeedComparison]]:
    pairs = defaultdict(list)
    for comparison in comparisons:
        pairs[comparison.b.setup, comparison.a.setup].append(comparison)
    return list(pairs.values())


def ranking_findings(comparisons: Sequence[SpeedComparison]) -> Iterator[Finding]:
    """Yield the crossovers between backends, and the groups that are too close to rank."""
    close: list[TooClose] = []
    for levels in _group_by_setup_pair(comparisons):
        gaps = [
            max(comparison.ratio, 1 / comparison.ratio) - 1 if comparison.ratio else 1.0
            for comparison in levels
        ]
        if max(gaps) <= CLOSE and not any(
            comparison.verdict in ("faster", "slower") for comparison in levels
        ):
            close = _merge_close_pair(close, levels, max(gaps))
            continue
        leads = [(comparison, leader) for comparison in levels if (leader := _leader(comparison))]
        for (before, led), (after, leads_now) in pairwise(leads):
            if led != leads_now:
                yield Crossover(
                    backend=leads_now,
                    conditions=[before.a.on(led), after.a.on(leads_now)],
                    led=led,
                    before=before,
                    after=after,
                )
    yield from close


def _merge_close_pair(
    groups: list[TooClose], levels: list[SpeedComparison], gap: float
) -> list[TooClose]:
    """Add a close pair of backends to the groups, merging those that contain either backend."""
    first = levels[0]
    pair = [first.b.backend, first.a.backend]
    touched = [g for g in groups if g.workload == first.workload and set(pair) & set(g.backends)]
    conditions = [condition for group in touched for condition in group.conditions]
    conditions += [condition for comparison in levels for condition in (comparison.b, comparison.a)]
    backends = list(dict.fromkeys(condition.backend for condition in conditions))
    joined = TooClose(
        backend=backends[-1],
        backends=backends,
        conditions=list(dict.fromkeys(conditions)),
        workload=first.workload,
        widest_gap=max([gap, *(group.widest_gap for group in touched)]),
    )
    return [*(group for group in groups if group not in touched), joined]


def _leader(comparison: SpeedComparison) -> str | None:
    """Return the backend that leads by more than the margin, and beyond any known noise."""
    ratio, interval = comparison.ratio, comparison.ratio_ci
    if not ratio or (interval and interval[0] <= 1 <= interval[1]):
        return None
    if ratio > 1 + MARGIN:
        return comparison.a.backend
    return comparison.b.backend if ratio < 1 / (1 + MARGIN) else None
