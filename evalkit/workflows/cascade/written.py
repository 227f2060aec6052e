"""The first stage's labels in a job's output. A row that has been written keeps its label."""

from collections.abc import Iterable

import numpy as np

from evalkit.store.cascades import (
    FirstStageRows,
    Label,
    LabelRows,
    Numbers,
    load_cascade,
    save_cascade,
)
from evalkit.store.journal import Answers, Entry
from evalkit.workflows.cascade.prompts import Prompts
from evalkit.workflows.cascade.stage import in_batches


class WrittenRows:
    """The answers of a first stage that a job has written, in this call or an earlier one."""

    def __init__(self, answers: Answers, identity: str, prompts: Prompts, tolerance: float) -> None:
        """Earlier labels are dropped for another request or first stage, or a lower `tolerance`."""
        self.answers = answers
        self._identity = identity
        self._prompts = prompts
        stored = load_cascade(answers.journal, identity, FirstStageRows)
        self.is_recorded = stored is not None
        if not stored or stored.scope != answers.scope or stored.tolerance > tolerance:
            stored = FirstStageRows(scope=answers.scope, tolerance=tolerance)
        self.facts = stored
        stored.tolerance = tolerance
        numbers, is_here = prompts.find(stored.keys)
        # Each further copy of a written prompt may be one more changed row, but no changed
        # prompt has grown by more than the one that has grown most.
        weights = stored.weights.copy()
        weights[is_here] = np.maximum(weights[is_here], prompts.weights[numbers])
        growth = (weights / stored.weights).max(initial=1)
        added = int((weights - stored.weights).sum())
        stored.changed_at_most += min(added, int((growth - 1) * stored.changed_at_most))
        stored.weights = weights
        self.has = np.zeros(len(prompts), bool)  # by the prompt's number
        for some in in_batches(numbers):  # but for any entry that was damaged
            keys = prompts.keys(some)
            found = answers.get(keys)
            self.has[some] = [key in found for key in keys]

    @property
    def rows(self) -> int:
        """How many of the queue's rows have one of these answers."""
        return int(self._prompts.weights[self.has].sum())

    @property
    def changed_at_most(self) -> int:
        """The most of those rows that differ from the model's labels."""
        return min(self.facts.changed_at_most, self.rows)

    @property
    def labels(self) -> dict[Label, LabelRows]:
        """The estimates for each label."""
        return dict(self.facts.labels)

    def add(self, numbers: Numbers, entries: Iterable[list[Entry]], new: FirstStageRows) -> None:
        """Store further prompts' answers, with what is known of them."""
        for batch in entries:
            self.answers.add(batch)
        facts = self.facts
        facts.keys += b"".join(self._prompts.keys(numbers))
        facts.weights = np.concatenate([facts.weights, self._prompts.weights[numbers]])
        facts.changed_at_most += new.changed_at_most
        is_known = facts.changed is not None and new.changed is not None
        facts.changed = (facts.changed or 0) + (new.changed or 0) if is_known else None
        facts.sample += new.sample
        labels = self.labels
        for label, rows in new.labels:
            labels[label] = rows.plus(labels.get(label, LabelRows()))
        facts.labels = list(labels.items())
        self.has[numbers] = True
        save_cascade(self.answers.journal, self._identity, facts)
