"""Compare speeds: rank backends, and find what each gains from concurrency."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, pairwise
from typing import Literal

from evalkit.analysis.decision import Scaling, ScalingStep, SpeedComparison
from evalkit.analysis.figures import ClassificationFigures, Figures
from evalkit.analysis.finding import Finding
from evalkit.analysis.statistics import MARGIN, Ratio, group_by_key, ratio_of
from evalkit.store.race import HELD_SHARE, KNEE_SHARE, MAX_FLAT_SLOPE, Condition, is_failing
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import counted, figure, listed, percent

TOO_CLOSE_SHARE = 0.10  # the largest lead at which backends are too close to rank

_MIN_SCALING_EFFICIENCY = 0.5
_MIN_WAITING_SHARE = 0.7  # of the added latency
_MIN_QUEUED_SHARE = 0.15  # of the requests in flight
_FULL_CACHE_SHARE = 0.9


def ratio_between(a: Figures, b: Figures) -> Ratio:
    """Return the ratio of two conditions' rates, with a paired t interval if from one run.

    Across runs, the interval is Welch's.
    """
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
    """Group comparisons by their two setups, so that each group has one for each load."""
    return list(group_by_key(((one.b.setup, one.a.setup), one) for one in comparisons).values())


def ranking_findings(comparisons: Sequence[SpeedComparison]) -> Iterator[Finding]:
    """Yield the crossovers between backends, and the groups that are too close to rank."""
    groups: list[list[SpeedComparison]] = []
    for levels in _group_by_setup_pair(comparisons):
        if any(
            _lead_share(one) > TOO_CLOSE_SHARE or one.verdict in ("faster", "slower")
            for one in levels
        ):
            yield from _crossovers(levels)
            continue
        pair = {levels[0].a.setup, levels[0].b.setup}
        touched = [group for group in groups if any({c.a.setup, c.b.setup} & pair for c in group)]
        groups = [group for group in groups if group not in touched]
        groups.append(list(chain(*touched, levels)))
    yield from map(_too_close_finding, groups)


def _lead_share(comparison: SpeedComparison) -> float:
    """Return by what share the faster side leads."""
    ratio = comparison.ratio or 2
    return max(ratio, 1 / ratio) - 1


def _workload_prefix(comparison: SpeedComparison) -> str:
    """Return the opening of a sentence that names the workload, if there is one."""
    return f"With {comparison.workload}, " if comparison.workload else ""


def _crossovers(levels: Sequence[SpeedComparison]) -> Iterator[Finding]:
    """Yield a finding wherever the other of two backends takes the lead as the load rises."""
    leads = [(comparison, leader) for comparison in levels if (leader := _leader(comparison))]
    for (before, led), (after, leader) in pairwise(leads):
        if led != leader:
            untested = "" if after.ratio_ci else " (single figures, so not tested)"
            message = (
                f"{_workload_prefix(before)}{led} leads at {before.a.load}, and {leader} "
                f"overtakes it at {after.a.concurrency}{untested}."
            )
            yield Finding("crossover", message, leader, [before.a.on(led), after.a.on(leader)])


def _too_close_finding(group: Sequence[SpeedComparison]) -> Finding:
    """Return the finding on backends that are each within 10% of another, at every load."""
    conditions = list(dict.fromkeys(side for one in group for side in (one.b, one.a)))
    names = list(dict.fromkeys(condition.backend for condition in conditions))
    gap = f"within {percent(max(map(_lead_share, group)))}"
    if len(names) > 2:
        gap = f"each is {gap} of another"
    message = f"{listed(names, 20)} are too close to rank: {gap} at every concurrency."
    return Finding("too_close", _workload_prefix(group[0]) + message, names[-1], conditions)


def _leader(comparison: SpeedComparison) -> str | None:
    """Return the backend that leads by more than the margin, and beyond any known noise."""
    ratio = comparison.ratio
    interval = comparison.ratio_ci
    if not ratio or (interval and interval[0] <= 1 <= interval[1]):
        return None
    if ratio > 1 + MARGIN:
        return comparison.a.backend
    if ratio < 1 / (1 + MARGIN):
        return comparison.b.backend
    return None


def sheds_load(condition: Figures) -> bool:
    """Return whether too many of a condition's requests got no answer."""
    return is_failing(condition.unanswered or 0, condition.attempted or 0)


def scaling_of(conditions: Sequence[Figures]) -> list[Scaling]:
    """Describe how each setup's rate changes with concurrency."""
    by_setup = group_by_key((figures.condition.setup, figures) for figures in conditions)
    scalings = []
    for setup, levels in by_setup.items():
        steps = [scaling_step(low, high) for low, high in pairwise(levels)]
        scaling = Scaling(setup=setup, workload=levels[0].workload, knee=_knee(levels), steps=steps)
        if steps:
            scaling.limited_by = _limiting_resource(steps[-1], levels[-1])
        scalings.append(scaling)
    return scalings


def _limiting_resource(
    last: ScalingStep, top: Figures
) -> Literal["kv_cache", "slots", "compute"] | None:
    """Name the resource that stopped the rate growing, from the server's own metrics."""
    if last.kind not in ("slows", "queueing", "saturation", "flat"):
        return None
    has_a_queue = (top.server_waiting or 0) >= _MIN_QUEUED_SHARE * top.concurrency
    if top.preemptions or (has_a_queue and (top.kv_cache_peak or 0) >= _FULL_CACHE_SHARE):
        return "kv_cache"
    if has_a_queue:
        return "slots"
    # Requests may also wait in front of the server, where it does not see them.
    if top.server_waiting is None or last.kind == "queueing":
        return None
    return "compute"


def _knee(levels: list[Figures]) -> int | None:
    """Return the lowest concurrency that comes near the best rate, unless it is the highest."""
    best = max(figures.rate or 0 for figures in levels)
    knee = next(figures for figures in levels if (figures.rate or 0) >= KNEE_SHARE * best)
    if knee is levels[-1] or not best:
        return None
    return knee.concurrency


def scaling_step(low: Figures, high: Figures) -> ScalingStep:
    """Classify the step between two concurrency levels by its gain, and by what limited that."""
    step = ScalingStep(low=low.concurrency, high=high.concurrency, efficiency=None, kind="failing")
    if not low.rate or not high.rate:
        return step
    step.efficiency = math.log(high.rate / low.rate) / math.log(step.high / step.low)
    if sheds_load(low) or sheds_load(high):
        return step
    waiting = _share_spent_waiting(low, high)
    if step.efficiency >= _MIN_SCALING_EFFICIENCY:
        step.kind = "scales"
    elif (high.held_share or 0) > HELD_SHARE:
        step.kind = "rate_limited"
    elif high.client and high.client.bound:
        step.kind = "client_bound"
    elif step.efficiency >= MAX_FLAT_SLOPE:
        step.kind = "slows"
    elif waiting is None:
        step.kind = "flat"
    elif waiting >= _MIN_WAITING_SHARE:
        step.kind = "queueing"
    else:
        step.kind = "saturation"
    return step


def _share_spent_waiting(low: Figures, high: Figures) -> float | None:
    """Return the share of the added latency that comes before the first token."""
    if not isinstance(low, ClassificationFigures) or not isinstance(high, ClassificationFigures):
        return None
    if not (low.ttft_p50_s and high.ttft_p50_s and low.latency_p50_s and high.latency_p50_s):
        return None
    added_s = high.latency_p50_s - low.latency_p50_s
    if added_s <= 0:
        return None
    return (high.ttft_p50_s - low.ttft_p50_s) / added_s


def queueing_findings(
    scaling: Sequence[Scaling], conditions: Sequence[ClassificationFigures]
) -> Iterator[Finding]:
    """Yield a finding for each setup that queues requests or fills its KV cache."""
    for series in scaling:
        levels = {
            figures.concurrency: figures
            for figures in conditions
            if figures.condition.setup == series.setup
        }
        if series.limited_by == "kv_cache" and levels:  # more slots would not help
            yield _full_cache_finding(levels[series.steps[-1].high])
        elif steps := [step for step in series.steps if step.kind == "queueing"]:
            yield _queueing_finding(levels[steps[0].low], levels[steps[-1].high])


def _full_cache_finding(top: ClassificationFigures) -> Finding:
    """Return the finding on a full KV cache at the highest concurrency."""
    signs = []
    if top.kv_cache_peak:
        signs.append(f"was up to {percent(top.kv_cache_peak)} full")
    if top.preemptions:
        signs.append(f"preempted {counted(top.preemptions, 'request')}")
    message = f"At {top.condition.load}, its KV cache {' and '.join(signs)}."
    return Finding.on([top.condition], "kv_cache_full", message)


def _queueing_finding(low: ClassificationFigures, high: ClassificationFigures) -> Finding:
    """Return the finding that requests only wait longer between two concurrency levels."""
    message = (
        f"Requests queue from concurrency {low.concurrency} to {high.concurrency}: the rate goes "
        f"from {figure(low.rate)} to {figure(high.rate)} items a second, while time to first token "
        f"grows from {figure(low.ttft_p50_s or 0)} to {figure(high.ttft_p50_s or 0)} s."
    )
    if high.answers_overlap is False:
        message += " Its answers never overlap: it writes one at a time."
    if high.server_waiting:
        message += f" The server itself counts {figure(high.server_waiting)} waiting."
    return Finding.on([low.condition, high.condition], "queueing", message)
