"""Compare the speed of backends, and find rankings that reverse or are too close to call."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, pairwise

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.model import SpeedComparison
from evalkit.analysis.stats.intervals import MARGIN, Ratio, ratio_of
from evalkit.store.conditions import Condition
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import listed, percent

CLOSE = 0.10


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
    groups: list[list[SpeedComparison]] = []
    for levels in _group_by_setup_pair(comparisons):
        if any(_gap(one) > CLOSE or one.verdict in ("faster", "slower") for one in levels):
            yield from _crossovers(levels)
            continue
        pair = {levels[0].a.setup, levels[0].b.setup}
        touched = [group for group in groups if any({c.a.setup, c.b.setup} & pair for c in group)]
        groups = [group for group in groups if group not in touched]
        groups.append(list(chain(*touched, levels)))
    yield from map(_too_close, groups)


def _gap(comparison: SpeedComparison) -> float:
    """Return by what share the faster side leads."""
    ratio = comparison.ratio or 2
    return max(ratio, 1 / ratio) - 1


def _scope(comparison: SpeedComparison) -> str:
    """Return the opening of a sentence that names the workload, if there is one."""
    return f"With {comparison.workload}, " if comparison.workload else ""


def _crossovers(levels: Sequence[SpeedComparison]) -> Iterator[Finding]:
    """Yield a finding wherever the other of two backends takes the lead as the load rises."""
    leads = [(comparison, leader) for comparison in levels if (leader := _leader(comparison))]
    for (before, led), (after, leader) in pairwise(leads):
        if led != leader:
            untested = "" if after.ratio_ci else " (single figures, so not tested)"
            message = (
                f"{_scope(before)}{led} leads at {before.a.load}, and {leader} overtakes it at "
                f"{after.a.concurrency}{untested}."
            )
            yield Finding("crossover", message, leader, [before.a.on(led), after.a.on(leader)])


def _too_close(group: Sequence[SpeedComparison]) -> Finding:
    """Return the finding on backends that are each within 10% of another, at every load."""
    conditions = list(dict.fromkeys(side for one in group for side in (one.b, one.a)))
    names = list(dict.fromkeys(condition.backend for condition in conditions))
    gap = f"within {percent(max(map(_gap, group)))}"
    if len(names) > 2:
        gap = f"each is {gap} of another"
    message = f"{listed(names, 20)} are too close to rank: {gap} at every concurrency."
    return Finding("too_close", _scope(group[0]) + message, names[-1], conditions)


def _leader(comparison: SpeedComparison) -> str | None:
    """Return the backend that leads by more than the margin, and beyond any known noise."""
    ratio = comparison.ratio
    interval = comparison.ratio_ci
    if not ratio or (interval and interval[0] <= 1 <= interval[1]):
        return None
    if ratio > 1 + MARGIN:
        return comparison.a.backend
    return comparison.b.backend if ratio < 1 / (1 + MARGIN) else None
