"""Collect a decision's caveats, which are reasons to check it, and word them for reports."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from evalkit.analysis.decision import Recommendation
from evalkit.analysis.figures import ClassificationFigures, DecodeFigures
from evalkit.analysis.finding import Finding
from evalkit.analysis.statistics import Interval
from evalkit.store.race import Condition
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import listed, percent, sentence

_MAX_INTERVAL_RATIO = 2.0  # an interval's upper end over its lower end
_LOW_ACCURACY = 0.7

_BACKEND_RATE_CODES = (
    "client_bound",
    "cache_reuse",
    "rubric_dropped",
    "prompt_truncated",
    "incomplete_run",
)
_CONDITION_RATE_CODES = ("unsteady_rate", "drift", "machine_busy", "model_reloaded", "rate_limited")
_UNMEASURED_CODES = ("unusable", "start_failed", "incomplete_run")


# Why a rate may not hold, by the caveat's code.
SPEED_DOUBTS = {
    "no_interval": "the rate was measured only once",
    "long_rows": "too few of your longest rows were timed",
    "wide_interval": "the rate varied widely between measurements",
    "client_bound": "evalkit's own process may have been the limit",
    "cache_reuse": "the server's cache may have inflated the rate",
    "rubric_dropped": "the server drops the rubric",
    "prompt_truncated": "the server cut some prompts short",
    "shorter_answers": "this backend writes shorter answers than another",
    "incomplete_run": "some measurements are missing",
    "unsteady_rate": "the server had not settled to a steady rate",
    "drift": "the rate drifted during the run",
    "machine_busy": "other programs were using this machine",
    "model_reloaded": "the server reloaded its model during the measurement",
    "rate_limited": "a rate limit applied",
}
_LABEL_WARNINGS = {
    "one_label": "Nearly every item gets the same label.",
    "rubric_dropped": "The server drops the rubric, so the model never sees it.",
    "prompt_truncated": "The server cut some prompts short.",
}


def caveat(code: str) -> Finding:
    """Return the caveat for a code. Only a doubt about speed has a message."""
    if code in SPEED_DOUBTS:
        return Finding(code, sentence(SPEED_DOUBTS[code]))
    return Finding(code, "")


def makes_rate_unreliable(finding: Finding, condition: Condition) -> bool:
    """Return whether a finding makes the condition's measured rate unreliable."""
    if finding.code in _CONDITION_RATE_CODES:
        return condition in finding.conditions
    of_its_task = finding.code == "shorter_answers" and condition.variant == DEFAULT_VARIANT
    return (
        of_its_task or finding.code in _BACKEND_RATE_CODES
    ) and finding.backend == condition.backend


def interval_caveats(interval: Interval | None) -> Iterator[Finding]:
    """Yield a caveat if a rate's interval is missing or too wide."""
    if interval is None:
        yield caveat("no_interval")
    elif interval[1] > _MAX_INTERVAL_RATIO * interval[0]:
        yield caveat("wide_interval")


def finding_caveats(
    findings: Sequence[Finding], chosen: Collection[Condition]
) -> Iterator[Finding]:
    """Yield caveats for findings on the chosen conditions' rates, and for unmeasured backends."""
    codes = (
        finding.code
        for finding in findings
        if any(makes_rate_unreliable(finding, condition) for condition in chosen)
    )
    yield from map(caveat, dict.fromkeys(codes))
    named = {None, *(condition.backend for condition in chosen)}
    missing = (
        f.backend for f in findings if f.code in _UNMEASURED_CODES and f.backend not in named
    )
    if backends := tuple(dict.fromkeys(filter(None, missing))):
        yield Finding(
            "unmeasured", f"{listed(backends)} could not be measured in full, and may be faster."
        )


def caveats_about(choice: Recommendation, findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yield every caveat on a recommendation: its labels, its interval and its findings."""
    best = choice.best
    if isinstance(best, ClassificationFigures):
        yield from _label_caveats(choice, best, findings)
        if best.on_time_share_ci and not best.holds:
            least = percent(best.on_time_share_ci[0])
            yield Finding("undecided", f"As few as {least} of requests may be on time.")
        if not best.condition.load.rate and not best.published:
            yield from interval_caveats(best.valid_per_s_ci)
    elif isinstance(best, DecodeFigures) and not best.published:
        yield from interval_caveats(best.decode_tokens_per_s_total_ci)
    yield from finding_caveats(findings, [best.condition])


def _label_caveats(
    choice: Recommendation, best: ClassificationFigures, findings: Sequence[Finding]
) -> Iterator[Finding]:
    """Yield caveats for labels that changed, are unconfirmed, inaccurate or nearly all alike."""
    limits = choice.decision.limits
    changed = max(
        (
            agreement.different / (agreement.same + agreement.different)
            for agreement in best.agreements
        ),
        default=0,
    )
    if changed > limits.tolerance:
        yield caveat("changed")
    if choice.decision.is_provisional:
        yield caveat("provisional")
    lowest = min(
        (field.accuracy for field in best.fields.values() if field.accuracy is not None), default=1
    )
    if limits.min_accuracy is None:
        yield from accuracy_caveats(lowest)
    setup = best.condition.setup
    if any(
        finding.code == "one_label" and finding.conditions[0].setup == setup for finding in findings
    ):
        yield caveat("one_label")


def accuracy_caveats(accuracy: float | None) -> Iterator[Finding]:
    """Yield a caveat if few labels are right."""
    if accuracy is not None and accuracy < _LOW_ACCURACY:
        message = f"But only {percent(accuracy)} are right, by the panel's reference labels."
        yield Finding("inaccurate", message)


def label_warnings(caveats: Sequence[Finding]) -> Iterator[str]:
    """Yield a sentence for each caveat on the labels that a comparison does not already state."""
    for found in caveats:
        if found.code in ("inaccurate", *_LABEL_WARNINGS):
            yield _LABEL_WARNINGS.get(found.code, found.message)


def speed_doubts(caveats: Iterable[Finding]) -> list[str]:
    """Return a sentence for each caveat that makes a speed uncertain."""
    return [found.message for found in caveats if found.code in ("undecided", *SPEED_DOUBTS)]


def speed_verdict(speed: str, caveats: Sequence[Finding]) -> Iterator[str]:
    """Yield a speed, headed by whether it can be relied on, and the reasons if it cannot."""
    doubts = speed_doubts(caveats)
    if doubts:
        yield f"Uncertain: {speed}."
        yield from doubts
    else:
        yield f"Reliable: {speed}."
    yield from (found.message for found in caveats if found.code == "unmeasured")
