"""Keep a first stage from taking half the rows of a label that has 1% of the file.

The cut bounds the changes in all, and a rare label can vanish within that bound. So the model
labels more of the first stage's rows at random, until each label's loss is shown to be small.
Where a label hides among the rows of one predicted class, that whole class goes to the model.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from evalkit.analysis.comparison.lost_labels import RARE_SHARE
from evalkit.analysis.stats.shares import clopper_pearson_lower, clopper_pearson_upper
from evalkit.store.cascades import Label, LabelRows, Numbers
from evalkit.workflows.cascade.stage import ModelStage

_GROWTH = 1.2  # of the sample in each round
_FEWEST_HIDDEN = 2  # sampled rows of a label in one class, for that class to go to the model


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
                if label in doubted and rows >= _FEWEST_HIDDEN
            }
            if new := classes - self._withdrawn:
                self._withdrawn |= new
                await self._ask(self.prompts[np.isin(self.guesses, list(new))])
            else:
                size = min(math.ceil(_GROWTH * self.sampled) + 1, len(self.prompts))
                await self._ask(self.prompts[self.sampled : size])
                self.count(size)

    def label_rows(self) -> dict[Label, LabelRows]:
        """Estimate how many rows each label keeps and loses among those that this call labels."""
        model = self.model
        kept = self.model.rows_by_label(self.own)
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
        _, first = np.unique(prompts, return_index=True)
        self.own[prompts] = -1
        await self.model.ask(prompts[np.sort(first)], "Rows in which a rare label may hide")
