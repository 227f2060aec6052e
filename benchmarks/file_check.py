"""The check that `label --use` makes on a file: its verdicts and its cost, by simulation."""

import asyncio
import random
import sys
from collections import Counter
from statistics import fmean

from evalkit.analysis.comparison.compare import Comparison
from evalkit.workflows.label.verification import check_in_blocks, most_rows
from tests.support.tables import table

TOLERANCE = 0.05
CASES = [
    (0, 100_000),
    (0.01, 100_000),
    (0.03, 100_000),
    (0.06, 100_000),
    (0.06, 2000),
    (0.3, 100_000),
]


class _Answers:
    def __init__(self, order: list[int], changed_rows: float) -> None:
        self._order, self._changed_rows = order, changed_rows
        self._reference, self._candidate = [], []

    def tables(self):
        return table(self._reference, planned_repeats=1), table(self._candidate)

    async def ask(self, block: range) -> None:
        for row in self._order[block.start : block.stop]:
            self._reference.append((str(row % 3),))
            self._candidate.append(str((row + (row < self._changed_rows)) % 3))

    async def repeat(self, rows: list[str]) -> None:
        for row in map(int, rows):
            self._reference[row] *= 2


def simulated_check(seed: int, changed_share: float, queue_rows: int) -> Comparison:
    """Check a queue of three labels in which exactly that share of the rows change."""
    order = random.Random(seed).sample(range(queue_rows), min(queue_rows, most_rows(TOLERANCE)))
    answers = _Answers(order, changed_share * queue_rows)
    return asyncio.run(check_in_blocks(answers, queue_rows, TOLERANCE))


def main(draws: int = 1000) -> None:
    print("| labels changed | rows | passes | stops | undecided | requests to the reference |")
    for share, rows in CASES:
        checks = [simulated_check(seed, share, rows) for seed in range(draws)]
        verdicts = Counter(check.verdict for check in checks)
        shares = " | ".join(f"{verdicts[v] / draws:.1%}" for v in ("pass", "fail", "inconclusive"))
        # The reference answers a row again where the two differ.
        requests = fmean(check.rows * (1 + check.share) for check in checks)
        print(f"| {share:.0%} | {rows:,} | {shares} | {requests:.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
