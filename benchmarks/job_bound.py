"""The one bound of `label --tolerance`, and the time that its search adds, by simulation.

The search and the student's certification are the real ones. The server is arithmetic.
"""

import asyncio
import sys
from statistics import fmean
from typing import NamedTuple

import numpy as np

from evalkit.analysis.answers import AnswerTable
from evalkit.store.journal import SearchState, ShapeTrial
from evalkit.store.race import Condition, Load
from evalkit.task.answers import Field
from evalkit.verbs.label.cascade.certification import Certifier, SampledRow
from evalkit.verbs.label.search import ShapeSearch

ROWS, TOLERANCE = 5000, 0.05
SPEEDUPS = {"prefilled": 4, "label-only": 2, "letter": 3}
FIELDS = [Field("label", ("a", "b", "c"))]


class Answers:
    """A shape's answers and the baseline's. The rows are in a random order already."""

    def __init__(self, job: "Job", shape: str) -> None:
        self.job, self.shape, self.expected, self.given = job, shape, {}, {}

    def tables(self) -> tuple[AnswerTable, AnswerTable]:
        return (
            AnswerTable(
                Condition("a", "default", Load(8)), FIELDS, self.expected, planned_repeats=1
            ),
            AnswerTable(Condition("a", self.shape, Load(8)), FIELDS, self.given),
        )

    async def ask(self, block: range) -> None:
        job = self.job
        job.answered[block.start : block.stop] = True
        job.overhead_s += len(block) / job.rate(self.shape)
        for row in block:
            self.expected[str(row)] = [{"label": "abc"[row % 3]}]
            self.given[str(row)] = [{"label": "abc"[(row + int(job.changes[self.shape][row])) % 3]}]

    async def repeat(self, rows: list[str]) -> None:
        self.job.overhead_s += len(rows) / self.job.baseline_rate
        for row in rows:
            self.expected[row] = self.expected[row][:1] * 2


class Job:
    """A `JobTrials` whose shapes each change an exact share of the rows."""

    rows = distinct_rows = sample_size = ROWS
    baseline_rate, concurrency, latency_s = 10.0, 8, 0.2

    def __init__(self, shares: tuple[float, ...], random: np.random.Generator) -> None:
        self.state = SearchState(tolerance=TOLERANCE, scope=0)
        self.changes = {
            shape: random.permutation(ROWS) < round(share * ROWS)
            for shape, share in zip(SPEEDUPS, shares, strict=True)
        }
        self.answered, self.overhead_s = np.zeros(ROWS, bool), 0.0

    @property
    def rows_left(self) -> int:
        return int((~self.answered).sum())

    def checking_s(self, shape: str) -> float:
        return 6 * self.latency_s

    async def open(self, shape: str) -> Answers:
        if shape not in self.state.trials:
            self.state.trials[shape] = ShapeTrial(status="untried")
            self.overhead_s += self.checking_s(shape)
        return Answers(self, shape)

    def rate(self, shape: str) -> float:
        return self.baseline_rate * SPEEDUPS[shape]

    def pack_size(self, shape: str) -> int:
        return 1


class Outcome(NamedTuple):
    changed: float
    bound: float
    has_switched: bool
    time: float  # against that of the baseline alone


async def job(shares: tuple[float, ...], has_student: bool, seed: int) -> Outcome:
    random = np.random.default_rng(seed)
    trials = Job(shares, random)
    search = ShapeSearch(trials, trials.state, list(SPEEDUPS), has_student)
    shape, found = await search.run() or (None, None)
    bound = found.at_most if found else 0.0
    left = np.flatnonzero(~trials.answered)
    changed = trials.changes[shape][left] if shape else np.zeros(len(left), bool)
    to_the_model = len(left)
    if search.student_pays(shape, bound):
        # The student is wrong on up to 40% of its least sure rows, in the order of `left`.
        is_wrong = random.random(len(left)) < np.linspace(0, 0.4, len(left))
        certifier = Certifier(len(left), int((TOLERANCE - bound) * ROWS), search.risk_left)
        ranks = certifier.draw(random)
        cut, _ = certifier.certify([SampledRow(n, is_wrong[n]) for n in ranks], {})
        is_own = (np.arange(len(left)) < cut) & ~np.isin(np.arange(len(left)), ranks)
        changed = changed | (is_wrong & is_own)
        to_the_model -= int(is_own.sum())
        bound = TOLERANCE if is_own.any() else bound
    rows_s = (ROWS - len(left) + to_the_model / SPEEDUPS.get(shape, 1)) / trials.baseline_rate
    time = (rows_s + trials.overhead_s) / (ROWS / trials.baseline_rate)
    return Outcome(changed.sum() / ROWS, bound, bool(shape), time)


def simulate(shares: tuple[float, ...], has_student: bool, jobs: int) -> list[Outcome]:
    return [asyncio.run(job(shares, has_student, seed)) for seed in range(jobs)]


def main(jobs: int = 1000) -> None:
    print("| the shapes change | student | bound broken | switches | changed | time | longest |")
    for shares, has_student in (
        ((0.2, 0.2, 0.2), False),
        ((0.06, 0.06, 0.06), False),
        ((0.06, 0.06, 0.06), True),
        ((0.03, 0.03, 0.03), True),
        ((0.01, 0.06, 0.2), True),
    ):
        found = simulate(shares, has_student, jobs)
        cells = [
            ", ".join(f"{share:.0%}" for share in shares),
            "yes" if has_student else "no",
            f"{fmean(one.changed > one.bound + 1e-9 for one in found):.1%}",
            f"{fmean(one.has_switched for one in found):.1%}",
            f"{fmean(one.changed for one in found):.1%}",
            f"{fmean(one.time for one in found):.2f}",
            f"{max(one.time for one in found):.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
