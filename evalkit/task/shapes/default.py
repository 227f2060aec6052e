"""The task as it is written: one item in a request, and the whole schema as its answer."""

from collections.abc import Mapping, Sequence

from evalkit.task.answers import Answer, JsonReader, Reading
from evalkit.task.request import Request
from evalkit.task.schema import Schema
from evalkit.task.task import Task


class Default:
    def __init__(self, task: Task, schema: Schema) -> None:
        self._task = task
        self._schema = schema
        self._reader = JsonReader(schema, task.fields, task.max_tokens)

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        task, schema = self._task, self._schema.document
        return [
            Request((key,), task.rubric, text, schema, task, opening=opening)
            for key, text in prompts.items()
        ]

    def read(self, answer: Answer) -> Sequence[Reading]:
        return (self._reader.read(answer),)

    def cause(self, answer: Answer, outcome: str) -> str:
        return self._reader.cause(answer, outcome)
