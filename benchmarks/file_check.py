"""The check that `label --use` makes on a file: its verdicts and its cost, by simulation."""

import asyncio
import random
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from evalkit.analysis.compare import Comparison
from evalkit.task.answers import Field
from evalkit.verbs.label.file_check import check_in_blocks, most_rows
from tests.support.tables import table

TOLERANCE = 0.05
Labeller = Callable[[float, random.Random], str]  # takes a row's place in the file, from 0 to 1


@dataclass(frozen=True)
class File:
    """A queue, and the labels that each side gives its rows."""

    rows: int
    reference: Labeller
    candidate: Labeller
    labels: tuple[str, ...] = ("a", "b", "c")


def usual(place: float, draw: random.Random) -> str:
    """Give three labels in turn."""
    return "abc"[int(place * 1e9) % 3]


def changing(share: float, rows: int = 100_000) -> File:
    """A file in which exactly that share of the rows change."""
    return File(
        rows, usual, lambda at, draw: "bca"[int(at * 1e9) % 3] if at < share else usual(at, draw)
    )


def noisy(noise: float, labels: tuple[str, ...] = ("a", "b", "c")) -> File:
    """A file whose every answer, on both sides, is another label with that chance."""

    def label(at: float, draw: random.Random) -> str:
        others = [other for other in labels if other != usual(at, draw)]
        return draw.choice(others) if draw.random() < noise else usual(at, draw)

    return File(100_000, label, label, labels)


def with_a_rare_label(rows: int, lost: float, share: float = 0.01) -> File:
    """A file with a fourth label, of which the candidate loses a part."""
    return File(
        rows,
        lambda at, draw: "rare" if at < share else usual(at, draw),
        lambda at, draw: "rare" if lost * share <= at < share else usual(at, draw),
        ("a", "b", "c", "rare"),
    )


def with_a_wavering_label(rows: int) -> File:
    """A file in which both sides give 4% of the rows a fourth label, half of the time."""

    def label(at: float, draw: random.Random) -> str:
        return "d" if at < 0.04 and draw.random() < 0.5 else usual(at, draw)

    return File(rows, label, label, ("a", "b", "c", "d"))


class _Answers:
    def __init__(self, file: File, seed: int) -> None:
        self._file, self._draw = file, random.Random(seed)
        order = self._draw.sample(range(file.rows), min(file.rows, most_rows(TOLERANCE)))
        self._places = [(row + 0.37) / file.rows * (1 - 1e-7) for row in order]
        self._reference, self._candidate = [], []
        self.requests = 0  # to the reference

    def tables(self):
        fields = [Field("label", self._file.labels)]
        reference = table(self._reference, fields=fields, planned_repeats=1)
        return reference, table(self._candidate, fields=fields)

    async def ask(self, block: range) -> None:
        self.requests += len(block)
        for place in self._places[block.start : block.stop]:
            self._reference.append((self._file.reference(place, self._draw),))
            self._candidate.append(self._file.candidate(place, self._draw))

    async def repeat(self, rows: list[str]) -> None:
        self.requests += len(rows)
        for row in map(int, rows):
            self._reference[row] += (self._file.reference(self._places[row], self._draw),)


def simulated_check(file: File, seed: int) -> tuple[Comparison, int]:
    """Check a file. Return the comparison, and the number of requests to the reference."""
    answers = _Answers(file, seed)
    return asyncio.run(check_in_blocks(answers, file.rows, TOLERANCE)), answers.requests


def _of_77(at: float, draw: random.Random) -> str:
    return str(int(at * 1e9) % 77)


CASES = {
    "nothing changes": changing(0),
    "1% change": changing(0.01),
    "3% change": changing(0.03),
    "6% change": changing(0.06),
    "6% change, in 2,000 rows": changing(0.06, 2000),
    "30% change": changing(0.3),
    "5% noise": noisy(0.05),
    "5% noise, and a label that only noise gives": noisy(0.05, ("a", "b", "c", "d")),
    "a label of 2% that is given by chance": with_a_wavering_label(8000),
    "a label that never appears": with_a_rare_label(100_000, 0, share=0),
    "a label of 1% that is kept": with_a_rare_label(8000, 0),
    "77 labels, and 2% change": File(
        100_000,
        _of_77,
        lambda at, draw: str(draw.randrange(77)) if at < 0.02 else _of_77(at, draw),
        tuple(map(str, range(77))),
    ),
    **{
        f"a label of 1% loses {lost:.0%}, in {rows:,} rows": with_a_rare_label(rows, lost)
        for lost in (0.55, 0.75, 1)
        for rows in (4000, 8000)
    },
}


def main(draws: int = 1000) -> None:
    print("| the file | passes | stops | undecided | requests to the reference |")
    for name, file in CASES.items():
        checks = [simulated_check(file, seed) for seed in range(draws)]
        verdicts = Counter(found.verdict for found, _ in checks)
        shares = (f"{verdicts[v] / draws:.1%}" for v in ("pass", "fail", "inconclusive"))
        requests = fmean(requests for _, requests in checks)
        print(f"| {name} | {' | '.join(shares)} | {requests:.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
