"""Where a finalist stands, on the rows that the search never saw."""

from collections.abc import Sequence
from typing import Literal

from evalkit.analysis.comparison.rule import ALPHA
from evalkit.analysis.stats.intervals import typical
from evalkit.analysis.tuning.evidence import Evidence, Fault, Trial
from evalkit.record.conditions import Condition

Standing = Fault | Literal["confirmed", "slower", "undecided"]

WORTH_IT = 1.05
TIMINGS = 3


def alpha_of(position: int, finalists: int) -> float:
    """Shares that sum to ALPHA. The faster a finalist seemed, the larger its share."""
    return ALPHA / ((position + 1) * (position + 2)) * (finalists + 1) / finalists


def rate_of(trials: Sequence[Trial]) -> float:
    return typical([one.rate for one in trials])


def standing(
    evidence: Evidence, baseline: Condition, finalist: Condition, alpha: float
) -> Standing:
    own, theirs = evidence.of(finalist, "confirm"), evidence.of(baseline, "confirm")
    if not own or not theirs:
        return "undecided"
    if fault := evidence.fault(own, alpha):
        return fault
    if rate_of(own) < WORTH_IT * rate_of(theirs):
        return "slower" if len(own) >= TIMINGS else "undecided"
    is_kept = evidence.compare(own, alpha).verdict == "kept"
    return "confirmed" if is_kept and evidence.is_valid_enough(own) else "undecided"
