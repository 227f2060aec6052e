"""A model as one stage of a cascade: it is asked for prompts by number, and gives class numbers."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalkit.store.cascades import Label, Numbers
from evalkit.task.variant import TaskVariant
from evalkit.workflows.cascade.prompts import Prompts
from evalkit.workflows.label.labeller import ModelLabeller

# In place of a class. A written prompt has a first stage's label from an earlier call.
WRITTEN = -3
UNASKED = -2
FAILED = -1
# Shows the progress of a labeller through so many rows, under a title.
Showing = Callable[[ModelLabeller, str, int], AbstractContextManager[object]]

_KEYS_AT_A_TIME = 2000


def in_batches(numbers: Numbers) -> Iterator[Numbers]:
    """Yield as many prompts at a time as one query of the journal can take."""
    for start in range(0, len(numbers), _KEYS_AT_A_TIME):
        yield numbers[start : start + _KEYS_AT_A_TIME]


class Classes:
    """Numbers the combinations of labels that answers have. Other values are left out."""

    def __init__(self, variant: TaskVariant) -> None:
        fields = {field.path: field for field in variant.fields}
        self._fields = [fields.get(path) for path in variant.answer_paths]
        self._numbers: dict[tuple[Label, ...], int] = {}
        self.labels: list[tuple[Label, ...]] = []
        self.values: list[list[Any]] = []  # for each answer path; None where it is no label

    def number_of(self, values: Iterable[Any]) -> int:
        """Return the class of an answer, given its value for each answer path."""
        pairs = list(zip(self._fields, values, strict=False))
        labels = tuple((field.path, field.label_of(value)) for field, value in pairs if field)
        if labels not in self._numbers:
            self._numbers[labels] = len(self.labels)
            self.labels.append(labels)
            self.values.append([value if field else None for field, value in pairs])
        return self._numbers[labels]

    def every_label(self) -> list[Label]:
        """Return the labels that were given or are allowed. An empty one stands for any other."""
        allowed = ((f.path, label) for f in self._fields if f for label in f.choices or [""])
        return list(
            dict.fromkeys([*allowed, *(label for labels in self.labels for label in labels)])
        )


class ModelStage:
    """A model, and the class that it has given each prompt so far."""

    def __init__(
        self, labeller: ModelLabeller, prompts: Prompts, classes: Classes, showing: Showing
    ) -> None:
        self.labeller = labeller
        self.prompts = prompts
        self.classes = classes
        self.given = np.full(len(prompts), UNASKED)
        self.confidences: NDArray[np.float64] | None = None  # -1 where there is none
        if labeller.variant.gives_confidence:
            self.confidences = np.full(len(prompts), -1.0)
        self._showing = showing
        self._read = lru_cache(maxsize=10_000)(self._class_and_last_value)
        self._look_up(np.arange(len(prompts) if labeller.answers.valid else 0))

    def unasked(self, numbers: Numbers) -> Numbers:
        """Return those of the prompts that have no outcome yet."""
        return np.extract(self.given[numbers] == UNASKED, numbers)

    def rows_by_label(self, classes: Numbers) -> Counter[Label]:
        """Count each label's rows, given each prompt's class or a negative number."""
        counts = np.bincount(classes[classes >= 0], self.prompts.weights[classes >= 0])
        rows = Counter[Label]()
        for labels, count in zip(self.classes.labels, counts.tolist(), strict=False):
            rows.update(dict.fromkeys(labels, int(count)))
        return rows

    async def ask(
        self, numbers: Numbers, title: str, until: Callable[[], bool] = lambda: False
    ) -> Numbers:
        """Get an outcome for each prompt in turn, or stop early. Return those that were asked."""
        wanted = self.unasked(numbers)
        count = 0

        def chosen() -> Iterator[int]:
            nonlocal count
            while count < len(wanted) and not until():
                count += 1
                yield wanted[count - 1]

        if len(wanted) and not until():
            with self._showing(self.labeller, title, len(wanted)):
                await self.labeller.label([map(self.prompts.row, chosen())])
            self._look_up(wanted[:count])
        return wanted[:count]

    def _look_up(self, numbers: Numbers) -> None:
        """Read the prompts' outcomes from the journal."""
        for some in in_batches(numbers):
            keys = self.prompts.keys(some)
            found = self.labeller.answers.get(keys)
            for number, key in zip(some.tolist(), keys, strict=True):
                outcome, content = found.get(key, (None, ""))
                if outcome == "valid":
                    self.given[number], last = self._read(content)
                    if self.confidences is not None and last is not None:
                        self.confidences[number] = last
                elif outcome:
                    self.given[number] = FAILED

    def _class_and_last_value(self, content: str) -> tuple[int, Any]:
        values = json.loads(content)
        return self.classes.number_of(values), values[-1]
