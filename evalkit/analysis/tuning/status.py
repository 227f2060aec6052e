"""Where a finalist stands, on the rows that the search never saw."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from evalkit.analysis.comparison.rule import ALPHA
from evalkit.analysis.stats.intervals import mean_rate
from evalkit.analysis.tuning.evidence import Evidence, Trial, ViolationKind
from evalkit.store.conditions import Condition

_SMALLEST_BLOCK = 32


class Pace(NamedTuple):
    rate: float  # of rows
    at_once: int  # rows in flight: the concurrency times the items of a request
    sends_per_item: int = 1  # of each row

    def pass_s(self, rows: int) -> float:
        """With a lead-in and a filler for each slot, which can outweigh the rows themselves."""
        return (rows * self.sends_per_item + 2 * self.at_once) / self.rate


def block_size(at_once: int, fresh_rows: int) -> int:
    """Enough to keep a finalist's slots busy, and few enough for several timings."""
    busy = min(2 * at_once, 8 * _SMALLEST_BLOCK)
    return max(min(max(_SMALLEST_BLOCK, busy), fresh_rows // TIMINGS), 1)


def confirming_s(rows: float, size: int, finalist: Pace, baseline: Pace, *, twice: bool) -> float:
    """Only whole blocks count. A baseline that disagrees with itself answers each `twice`."""
    return math.ceil(rows / size) * (finalist.pass_s(size) + (1 + twice) * baseline.pass_s(size))


Status = ViolationKind | Literal["confirmed", "slower", "undecided"]

WORTH_IT = 1.05
TIMINGS = 3


def alpha_of(position: int, finalists: int) -> float:
    """Shares that sum to ALPHA. The faster a finalist seemed, the larger its share."""
    return ALPHA / ((position + 1) * (position + 2)) * (finalists + 1) / finalists


def rate_of(trials: Sequence[Trial]) -> float:
    return mean_rate([one.rate for one in trials])


def status_of(evidence: Evidence, baseline: Condition, finalist: Condition, alpha: float) -> Status:
    own, theirs = evidence.of(finalist, "confirm"), evidence.of(baseline, "confirm")
    if not own or not theirs:
        return "undecided"
    if fault := evidence.fault(own, alpha):
        return fault
    if rate_of(own) < WORTH_IT * rate_of(theirs):
        return "slower" if len(own) >= TIMINGS else "undecided"
    is_kept = evidence.compare(own, alpha).verdict == "kept"
    return "confirmed" if is_kept and evidence.is_valid_enough(own) else "undecided"
