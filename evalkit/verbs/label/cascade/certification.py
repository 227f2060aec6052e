"""Decide which rows a first stage may label, within the tolerance and keeping rare labels.

The model labels a random sample of the ranked rows, and the ranking is cut at the sample's
(c + 1)th disagreement. More than B changes above that cut need at most c of the first B + 1 + c
disagreements to have been sampled, which has a hypergeometric probability for any ranking.

The cut bounds the changes in all, and a rare label can vanish within that bound. So the model
labels more of the first stage's rows at random, until each label's loss is shown to be small.
Where a label hides among the rows of one predicted class, that whole class goes to the model.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.analysis.lost_labels import RARE_SHARE
from evalkit.analysis.statistics import clopper_pearson_lower, clopper_pearson_upper
from evalkit.verbs.label.cascade.stage import Label, LabelRows, ModelStage, Numbers

_MIN_LOST_ROWS = 3  # sampled rows of a label
_MAX_LOST_SHARE = 0.2  # the estimated share of all of a label's rows
_SAMPLE_GROWTH = 1.2  # of the sample in each round
_MIN_HIDDEN_ROWS = 2  # sampled rows of a label in one class, for that class to go to the model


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
        if allowed < 0:
            return Certificate(0, None)
        scale = self.rows / max(len(sample), 1)
        seen = Counter(label for row in sample for label in row.labels)
        totals = {label: unranked.get(label, 0) + count * scale for label, count in seen.items()}
        cut = self.rows
        above = list[SampledRow]()
        differing = 0
        lost = Counter[Hashable]()
        for row in sample:
            loses_a_label = any(
                lost[label] + 1 >= max(_MIN_LOST_ROWS, _MAX_LOST_SHARE * totals[label] / scale)
                for label in row.lost
            )
            if row.differs and (differing == allowed or loses_a_label):
                cut = row.rank
                break
            above.append(row)
            differing += int(row.differs)
            lost.update(row.lost)
        if 2 * differing >= len(above):  # nothing shows that it is right more often than not
            return Certificate(0, None)
        return Certificate(cut, _differing_share(above, scale))


def _differing_share(above: Sequence[SampledRow], scale: float) -> float | None:
    """Estimate the share of a first stage's own rows that differ.

    It keeps a row only if no copy was sampled, so a row with many copies stands for few of its own.
    """
    stands_for = [scale * (1 - 1 / scale) ** row.copies for row in above]
    if sum(stands_for) < 1:
        return None
    return fmean([row.differs for row in above], stands_for)


@dataclass
class RareLabelGuard:
    """A growing random sample of the rows above a cut, and what it shows of each label."""

    model: ModelStage
    own: Numbers  # the first stage's class for each prompt that it keeps, and otherwise negative
    prompts: Numbers  # the prompt of each row above the cut, in a random order
    guesses: Numbers  # the first stage's class for each of those rows
    earlier: Mapping[Label, LabelRows]  # among rows that an earlier call wrote
    sampled: int = 0  # the first of `prompts`
    _hidden: Counter[tuple[Label, int]] = field(default_factory=Counter)  # by label and class
    _withdrawn: set[int] = field(default_factory=set)  # classes that went to the model

    async def run(self) -> None:
        """Take rows away from the first stage until no label is in doubt."""
        while self.sampled < len(self.prompts) and (doubted := self._labels_in_doubt()):
            classes = {
                guess
                for (label, guess), rows in self._hidden.items()
                if label in doubted and rows >= _MIN_HIDDEN_ROWS
            }
            if new := classes - self._withdrawn:
                self._withdrawn |= new
                await self._ask(self.prompts[np.isin(self.guesses, list(new))])
            else:
                size = min(math.ceil(_SAMPLE_GROWTH * self.sampled) + 1, len(self.prompts))
                await self._ask(self.prompts[self.sampled : size])
                self.count(size)

    def label_rows(self) -> dict[Label, LabelRows]:
        """Estimate how many rows each label keeps and loses among those that this call labels."""
        model = self.model
        kept = model.rows_by_label(self.own)
        hidden = Counter[Label]()
        still_hidden = Counter[Label]()
        wrongly_given = Counter[Label]()
        for (label, guess), rows in self._hidden.items():
            hidden[label] += rows
            if guess not in self._withdrawn:
                still_hidden[label] += rows
                path, _ = label
                wrongly_given[path, dict(model.classes.labels[guess])[path]] += rows
        unsampled = len(self.prompts) - self.sampled
        size = max(self.sampled, 1)
        return {
            label: LabelRows(
                kept=max(kept[label] - unsampled * wrongly_given[label] / size, 0),
                lost=unsampled * still_hidden[label] / size,
                at_least=unsampled * clopper_pearson_lower(still_hidden[label], size, 0.025),
                at_most=unsampled * clopper_pearson_upper(hidden[label], size, 0.025),
            )
            for label in model.classes.every_label()
        }

    def _labels_in_doubt(self) -> set[Label]:
        """Return the labels that may have 1% of the file and lose over half of their rows."""
        by_the_model = self.model.rows_by_label(self.model.given)
        fewest = RARE_SHARE * self.model.prompts.rows
        doubted = set()
        for label, rows in self.label_rows().items():
            rows = rows.plus(self.earlier.get(label, LabelRows()))
            kept = rows.kept + by_the_model[label]
            if rows.at_most > max(kept, fewest - kept):
                doubted.add(label)
        return doubted

    def count(self, size: int) -> None:
        """Add the next rows to the sample, and note each label that the first stage took away."""
        labels = self.model.classes.labels
        given = self.model.given[self.prompts[self.sampled : size]]
        for right, guess in zip(
            given.tolist(), self.guesses[self.sampled : size].tolist(), strict=True
        ):
            if right >= 0 and guess not in self._withdrawn:
                self._hidden.update(
                    (label, guess) for label in labels[right] if label not in labels[guess]
                )
        self.sampled = size

    async def _ask(self, prompts: Numbers) -> None:
        """Take these prompts from the first stage, and have the model label them."""
        _, first = np.unique(prompts, return_index=True)
        self.own[prompts] = -1
        await self.model.ask(prompts[np.sort(first)], "Rows in which a rare label may hide")
