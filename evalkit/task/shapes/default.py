"""The task as it is written: one item in a request, and the whole schema as its answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from evalkit.task.answers import Answer, JsonReader, Reading
from evalkit.task.request import Request
from evalkit.task.schema import parse_answer
from evalkit.task.shapes.brief import Brief, ShapeCode, as_json
from evalkit.task.task import Decoding


class Default:
    needs_a_form = False

    def __init__(self, brief: Brief) -> None:
        self.decoding: Decoding = brief.task
        self._brief = brief
        self._reader = JsonReader(brief.schema, brief.fields, brief.task.max_tokens)

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        task, schema, earlier = (
            self._brief.task,
            self._brief.schema.document,
            self._brief.turns(as_json),
        )
        return [
            Request((key,), task.rubric, text, schema, task, opening=opening, earlier=earlier)
            for key, text in prompts.items()
        ]

    def read(self, answer: Answer) -> Sequence[Reading]:
        return (self._reader.read(answer),)

    def values(self, answer: Answer) -> Sequence[Any]:
        return (parse_answer(answer.text),)

    def cause(self, answer: Answer, outcome: str) -> str:
        return self._reader.cause(answer, outcome)

    def code(self) -> ShapeCode:
        return ShapeCode("[json.loads(answer)]")
