"""Write predictions into the journal while requests are out."""

import asyncio
import json
from collections.abc import Awaitable
from typing import Any

from evalkit.analysis.comparison.answers import Labels
from evalkit.client.labeller import Prediction
from evalkit.execution.progress import Progress
from evalkit.store.journal import Answers, Entry
from evalkit.task.fields import Field
from evalkit.task.variant import TaskVariant
from evalkit.workflows.label.backlog import Backlog


class EntryFormat:
    """How the journal stores a variant's answer: a value for each path, then any confidence."""

    def __init__(self, variant: TaskVariant) -> None:
        self._paths = [Field(path) for path in variant.answer_paths]
        self._fields = [field for field in variant.fields if field.path in variant.answer_paths]
        self._has_confidence = variant.gives_confidence
        self.columns = [f"predicted_{path}" for path in variant.answer_paths]
        self.columns += ["confidence"] if self._has_confidence else []

    def entry(self, key: bytes, prediction: Prediction) -> Entry:
        """Return a prediction's entry, which holds its cause if it is not valid."""
        _, outcome, answer, cause, confidence = prediction
        if outcome != "valid":
            return Entry(key, outcome, json.dumps(cause))
        values = [_value(path, answer) for path in self._paths]
        if self._has_confidence:
            values.append(confidence)
        return Entry(key, outcome, json.dumps(values))

    def labels_in(self, content: str) -> Labels:
        """Return the labels in a valid entry's content."""
        paths = (field.path for field in self._paths)
        values = dict(zip(paths, json.loads(content), strict=False))
        return {field.path: field.label_of(values[field.path]) for field in self._fields}


def _value(path: Field, answer: Any) -> Any:
    try:
        return path.value_in(answer)
    except LookupError:
        return None


class JournalWriter:
    """Stores all the predictions that come in one turn of the event loop in one transaction."""

    def __init__(
        self, answers: Answers, backlog: Backlog, variant: TaskVariant, progress: Progress
    ) -> None:
        self._answers = answers
        self._backlog = backlog
        self._progress = progress
        self._format = EntryFormat(variant)
        self._predictions: list[Prediction] = []
        self._written: asyncio.Future[None] | None = None
        self.has_written = asyncio.Event()

    def write(self, predictions: list[Prediction]) -> Awaitable[None]:
        """Queue predictions, and return a future that is done once they would outlive a kill."""
        self._predictions += predictions
        if self._written is None:
            loop = asyncio.get_running_loop()
            self._written = loop.create_future()
            loop.call_soon(self._flush, self._written)
        return self._written

    def _flush(self, written: asyncio.Future[None]) -> None:
        """Commit the queued predictions, and pass the result to those who await it."""
        predictions = self._predictions
        self._predictions = []
        self._written = None
        backlog = self._backlog
        try:
            self._answers.add([self._format.entry(backlog.key_of(p.row), p) for p in predictions])
        except Exception as error:  # raised where it is awaited
            if not written.done():
                written.set_exception(error)
            return
        for prediction in predictions:
            backlog.settle(prediction.row)
        self._progress.returned += len(predictions)
        self.has_written.set()
        if not written.done():
            written.set_result(None)
