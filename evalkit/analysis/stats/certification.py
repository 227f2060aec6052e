"""How far down its ranking a cheap first stage may label, so that few labels differ from a model's.

The model labels a random sample of the ranked rows, and the ranking is cut at the sample's
(c + 1)th disagreement. More than B changes above that cut need at most c of the first B + 1 + c
disagreements to have been sampled, which has a hypergeometric probability for any ranking.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FEWEST_LOST = 3  # sampled rows of a label
_MOST_LOST = 0.2  # the estimated share of all of a label's rows


class SampledRow(NamedTuple):
    """A ranked row that the model has labelled too."""

    rank: int
    differs: bool  # also where the model gave no valid answer
    labels: Sequence[Hashable] = ()  # the model's, one for each field
    lost: Sequence[Hashable] = ()  # those of them that the first stage does not give
    copies: int = 1  # the rows that have its prompt, and so its answer


class Certificate(NamedTuple):
    """The ranks that a first stage may label, and what the sample shows of them."""

    cut: int  # the first rank that goes to the model
    differs: float | None  # the estimated share of the rows that the first stage keeps


@dataclass(frozen=True)
class Certifier:
    """The sample and the cut for `rows` ranked rows, of which `budget` may change."""

    rows: int
    budget: int
    risk: float

    @property
    def sample_size(self) -> int:
        """The size that balances the sample's cost against the part of the budget left unused."""
        expected = max(-math.log(self.risk), (self.budget / 3) ** (2 / 3))
        return min(math.ceil(expected * self.rows / max(self.budget, 1)), self.rows)

    @property
    def allowed(self) -> int:
        """The number of sampled disagreements that may lie above the cut, or -1 for no cut."""
        from scipy.stats import hypergeom

        rows = self.rows
        budget = self.budget
        size = self.sample_size
        if rows - size <= budget:
            return size
        counts = np.arange(min(size, size * (budget + 1) // (rows - size)) + 1)
        is_safe = hypergeom.cdf(counts, rows, budget + 1 + counts, size) <= self.risk
        return int(counts[is_safe].max(initial=-1))

    def draw(self, random: np.random.Generator) -> NDArray[np.int64]:
        """Return the ranks of a random sample, in order."""
        return np.sort(random.choice(self.rows, self.sample_size, replace=False))

    def certify(self, sample: Sequence[SampledRow], unranked: Mapping[Any, int]) -> Certificate:
        """Cut the ranking by a sample in order of rank. `unranked` counts the other rows' labels.

        The cut also moves up to spare a label that would lose a fifth of its rows.
        """
        allowed = self.allowed
        scale = self.rows / max(len(sample), 1)
        seen = Counter(label for row in sample for label in row.labels)
        totals = {label: unranked.get(label, 0) + count * scale for label, count in seen.items()}
        cut = self.rows
        above = list[SampledRow]()
        differing = 0
        lost = Counter[Hashable]()
        for row in sample if allowed >= 0 else ():
            loses_a_label = any(
                lost[label] + 1 >= max(_FEWEST_LOST, _MOST_LOST * totals[label] / scale)
                for label in row.lost
            )
            if row.differs and (differing == allowed or loses_a_label):
                cut = row.rank
                break
            above.append(row)
            differing += 1 if row.differs else 0
            lost.update(row.lost)
        if 2 * differing >= len(above):  # nothing shows that it is right more often than not
            cut = 0
            above = []
        return Certificate(cut, _differing_share(above, scale))


def _differing_share(above: Sequence[SampledRow], scale: float) -> float | None:
    """Estimate the share of a first stage's own rows that differ.

    It keeps a row only if no copy was sampled, so a row with many copies stands for few of its own.
    """
    stands_for = [scale * (1 - 1 / scale) ** row.copies for row in above]
    return fmean([row.differs for row in above], stands_for) if sum(stands_for) >= 1 else None
