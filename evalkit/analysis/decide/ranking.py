"""Backends against each other: verdicts, rankings that flip, and rankings too close to call."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.model import Comparison
from evalkit.analysis.stats.intervals import MARGIN, Ratio, ratio_of
from evalkit.store.conditions import Condition
from evalkit.task.variant import DEFAULT_VARIANT

CLOSE = 0.10


class TooClose(Finding, frozen=True, kw_only=True):
    """Backends of which each is close to another."""

    code: str = "too_close"
    backends: list[str]
    workload: str | None
    widest_gap: float


class Crossover(Finding, frozen=True, kw_only=True):
    """Its backend overtakes the other."""

    code: str = "crossover"
    led: str
    before: Comparison
    after: Comparison


def ratio_between(a: Figures, b: Figures) -> Ratio:
    if not a.pass_rates or not b.pass_rates:
        return Ratio(None)
    return ratio_of(a.pass_rates, b.pass_rates, interleaved=a.run == b.run)


def compare(conditions: Sequence[Figures]) -> list[Comparison]:
    """Each backend against every earlier one, and each variant against its backend's own task."""
    comparisons = []
    for b, a in combinations(conditions, 2):
        plain = Condition(a.backend, DEFAULT_VARIANT, a.condition.load)
        if b.condition in (a.condition.on(b.backend), plain):
            ratio = ratio_between(a, b)
            comparisons.append(
                Comparison(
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
    return [one for levels in _by_pair(comparisons) for one in levels]


def _by_pair(comparisons: Sequence[Comparison]) -> list[list[Comparison]]:
    pairs = defaultdict(list)
    for one in comparisons:
        pairs[one.b.setup, one.a.setup].append(one)
    return list(pairs.values())


def ranking_findings(comparisons: Sequence[Comparison]) -> Iterator[Finding]:
    close: list[TooClose] = []
    for levels in _by_pair(comparisons):
        gaps = [max(one.ratio, 1 / one.ratio) - 1 if one.ratio else 1.0 for one in levels]
        if max(gaps) <= CLOSE and not any(one.verdict in ("faster", "slower") for one in levels):
            close = _joined(close, levels, max(gaps))
            continue
        leads = [(one, leader) for one in levels if (leader := _leader(one))]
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


def _joined(groups: list[TooClose], levels: list[Comparison], gap: float) -> list[TooClose]:
    """With one more close pair. Each group that it touches becomes one."""
    first = levels[0]
    pair = [first.b.backend, first.a.backend]
    touched = [g for g in groups if g.workload == first.workload and set(pair) & set(g.backends)]
    conditions = [one for group in touched for one in group.conditions]
    conditions += [condition for one in levels for condition in (one.b, one.a)]
    backends = list(dict.fromkeys(one.backend for one in conditions))
    joined = TooClose(
        backend=backends[-1],
        backends=backends,
        conditions=list(dict.fromkeys(conditions)),
        workload=first.workload,
        widest_gap=max([gap, *(one.widest_gap for one in touched)]),
    )
    return [*(one for one in groups if one not in touched), joined]


def _leader(one: Comparison) -> str | None:
    """Ahead by more than the margin, and by more than the noise where that is known."""
    if not one.ratio or (one.ratio_ci and one.ratio_ci[0] <= 1 <= one.ratio_ci[1]):
        return None
    if one.ratio > 1 + MARGIN:
        return one.a.backend
    return one.b.backend if one.ratio < 1 / (1 + MARGIN) else None
