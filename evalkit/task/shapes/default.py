"""The shapes that ask for one JSON answer an item: the whole schema, or its labels alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from evalkit.task.answers import Answer, JsonReader, ParsedAnswer
from evalkit.task.examples import Example
from evalkit.task.request import Request
from evalkit.task.schema import parse_answer
from evalkit.task.shapes.config import ShapeCode, ShapeConfig, as_json
from evalkit.task.task import Decoding
from evalkit.task.written import sends_its_schema


class Default:
    """The shape that asks for one JSON answer to each item, under the task's schema."""

    needs_a_constraint = False

    def __init__(self, config: ShapeConfig) -> None:
        self.decoding: Decoding = config.task
        self._config = config
        is_sent = config.task.shape != "default" or sends_its_schema(config.task)
        self._schema = config.schema.document if is_sent else None
        self._reader = JsonReader(config.schema, config.fields, config.task.max_tokens)
        self._confidence = config.confidence_at([config.task.label.split(".")])

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        task = self._config.task
        schema = self._schema
        earlier = self._config.turns(as_json)
        return [
            Request(
                (key,),
                task.rubric,
                text,
                schema,
                task,
                opening=opening,
                earlier=earlier,
                confidence=self._confidence,
            )
            for key, text in prompts.items()
        ]

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        return (self._reader.read(answer),)

    def values(self, answer: Answer) -> Sequence[Any]:
        return (parse_answer(answer.text),)

    def cause(self, answer: Answer, outcome: str) -> str:
        return self._reader.cause(answer, outcome)

    def code(self) -> ShapeCode:
        return ShapeCode("[json.loads(answer)]")


def label_only(config: ShapeConfig) -> Default:
    """Return the default shape with its schema and examples reduced to the label fields."""
    schema = config.schema.subschema(config.labels_schema())
    examples = [
        Example(example.prompt, config.labels_of(example.answer)) for example in config.examples
    ]
    return Default(replace(config, schema=schema, examples=examples))
