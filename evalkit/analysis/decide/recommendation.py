"""The decision: the fastest condition that meets the user's limits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

from evalkit.analysis.decide.ranking import ratio_between
from evalkit.analysis.decide.scaling import sheds_load
from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures
from evalkit.analysis.findings.finding import finding
from evalkit.analysis.model import Choice, Finding, Recommendation, RunnerUp
from evalkit.record.conditions import Load
from evalkit.text import counted, figure, percent

Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
# Findings that make a backend's speed less than it seems.
_DOUBTS = ("client_bound", "cache_reuse", "prompt_truncated", "shorter_answers", "incomplete_run")
_NAMED_IN_A_MESSAGE = 4


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    queue: Annotated[int, Meta(ge=1)] | None = None
    max_p95: Positive | None = None
    min_valid: Share = 0.99
    min_agreement: Share | None = None
    max_gpu_gib: Positive | None = None


def _objections(condition: ClassificationFigures, limits: Limits) -> Iterator[str]:
    """What was not measured cannot be shown to meet a limit."""
    valid = condition.valid_share
    if valid is not None and (valid < limits.min_valid or not valid):
        yield f"{percent(valid)} valid, under {percent(limits.min_valid)}"
    elif sheds_load(condition):
        yield f"{counted(condition.unanswered or 0, 'request')} got no answer"
    if limits.min_agreement is not None:
        if condition.agreement is None:
            yield "its agreement was not measured"
        elif (share := condition.agreement.share) < limits.min_agreement:
            yield f"{percent(share)} agreement, under {percent(limits.min_agreement)}"
    for name, value, limit, unit in (
        ("p95 latency", condition.latency_p95_s, limits.max_p95, "s"),
        ("GPU memory", condition.gpu_gib, limits.max_gpu_gib, "GiB"),
    ):
        if limit is not None and value is None:
            yield f"its {name} was not measured"
        elif limit is not None and value is not None and value > limit:
            yield f"{name} {figure(value)} {unit}, over {limit:g}"


def recommend(
    conditions: Sequence[ClassificationFigures], limits: Limits, findings: list[Finding]
) -> Recommendation | None:
    """Where nothing qualifies, adds a finding that says why."""
    eligible: list[ClassificationFigures] = []
    ruled_out, rejected = [], []
    for one in sorted(conditions, key=lambda one: -one.rate):
        if why := "; ".join(_objections(one, limits)):
            rejected.append(f"{one.condition}: {why}")
            if not eligible:
                ruled_out.append(Choice(condition=one.condition, reason=why))
        else:
            eligible.append(one)
    if not eligible:
        message = "No condition meets the limits. " if rejected else "Nothing was measured. "
        message += "".join(f"{one}. " for one in rejected[:_NAMED_IN_A_MESSAGE])
        if len(rejected) > _NAMED_IN_A_MESSAGE:
            message += f"{len(rejected) - _NAMED_IN_A_MESSAGE} slower ones miss them too."
        findings.append(finding("no_recommendation", None, message.strip()))
        return None
    best = eligible[0]
    choice = Recommendation(
        condition=best.condition,
        reason=_reason(best, conditions[0]),
        ruled_out=ruled_out,
    )
    if len(eligible) > 1:
        second, ratio = eligible[1], ratio_between(best, eligible[1])
        choice.runner_up = RunnerUp(
            condition=second.condition,
            ratio=ratio.value,
            ratio_ci=ratio.interval,
            verdict=ratio.verdict,
        )
    if alone := next((one for one in eligible if one.condition.load == Load(1)), None):
        reason = f"{figure(alone.rate)} valid classifications/s"
        choice.single_user = Choice(condition=alone.condition, reason=reason)
    if doubts := [f.code for f in findings if f.backend == best.backend and f.code in _DOUBTS]:
        choice.caveats.append(f"Its rate is in doubt: see {', '.join(doubts)}.")
    return choice


def _reason(best: ClassificationFigures, baseline: ClassificationFigures) -> str:
    interval = best.valid_per_s_ci
    reason = f"{figure(best.rate)} valid classifications/s"
    if interval:
        reason += f" (95% interval {figure(interval[0])} to {figure(interval[1])})"
    if best is not baseline and best.speedup:
        reason += f", {figure(best.speedup)} times {baseline.condition}"
    if best.valid_share is not None:
        reason += f", with {percent(best.valid_share)} of answers valid"
    origin = "simulated " if best.simulated else "published " if best.published else ""
    return f"The fastest {origin}condition within the limits: {reason}."


def recommend_decode(conditions: Sequence[DecodeFigures]) -> Recommendation | None:
    """The choice is for the first workload with a contest; the reason covers them all."""
    workloads = defaultdict(list)
    for one in sorted(conditions, key=lambda one: -(one.rate or 0)):
        if one.rate and not sheds_load(one):
            workloads[one.condition.variant].append(one)
    in_order = [
        workloads[w]
        for w in dict.fromkeys(c.condition.variant for c in conditions)
        if w in workloads
    ]
    if not in_order:
        return None
    sentences, singles = [], []
    for ranked in in_order:
        best, alone = (
            ranked[0],
            next((one for one in ranked if one.condition.load == Load(1)), None),
        )
        text = f"{best.backend} has the highest decode total, {figure(best.rate or 0)} tokens/s "
        text += f"at {counted(best.concurrency, 'user')}"
        if alone and alone is not best:
            text += f"; for one user {alone.backend} is fastest, at {figure(alone.rate or 0)}"
        sentences.append(f"With {best.workload}, {text}." if best.workload else f"{text}.")
        singles.append(alone)
    contests = (n for n, ranked in enumerate(in_order) if len({c.backend for c in ranked}) > 1)
    index = next(contests, 0)
    best, alone = in_order[index][0], singles[index]
    choice = Recommendation(condition=best.condition, reason=" ".join(sentences))
    if alone:
        reason = f"{figure(alone.rate or 0)} tokens/s with {alone.workload}"
        choice.single_user = Choice(condition=alone.condition, reason=reason)
    return choice
