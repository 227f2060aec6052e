"""The blocks of fresh rows in which a finalist is confirmed: their size, and the time they take."""

import math
from typing import NamedTuple

from evalkit.analysis.tuning.standing import TIMINGS

_SMALLEST_BLOCK = 32


class Pace(NamedTuple):
    rate: float  # of rows
    at_once: int  # rows in flight: the concurrency times the items of a request
    sendings: int = 1  # of each row

    def pass_s(self, rows: int) -> float:
        """With a lead-in and a filler for each slot, which can outweigh the rows themselves."""
        return (rows * self.sendings + 2 * self.at_once) / self.rate


def block_size(at_once: int, fresh_rows: int) -> int:
    """Enough to keep a finalist's slots busy, and few enough for several timings."""
    busy = min(2 * at_once, 8 * _SMALLEST_BLOCK)
    return max(min(max(_SMALLEST_BLOCK, busy), fresh_rows // TIMINGS), 1)


def confirming_s(rows: float, size: int, finalist: Pace, baseline: Pace, *, twice: bool) -> float:
    """Only whole blocks count. A baseline that disagrees with itself answers each `twice`."""
    return math.ceil(rows / size) * (finalist.pass_s(size) + (1 + twice) * baseline.pass_s(size))
