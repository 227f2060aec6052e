"""The fields that a schema asks of an answer, by dotted path."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from evalkit.task.schema import Schema

MAX_DEPTH = 5  # a schema may contain itself


@dataclass(frozen=True)
class AnswerField:
    path: str
    part: dict[str, Any]  # the field's own schema
    required: bool  # and so is every object around it


def answer_fields(schema: Schema) -> Iterator[AnswerField]:
    def inside(part: dict[str, Any], path: list[str], required: bool) -> Iterator[AnswerField]:
        for name, inner in part.get("properties", {}).items():
            field = AnswerField(
                ".".join([*path, name]),
                schema.followed(inner),
                required and name in part.get("required", ()),
            )
            yield field
            if len(path) + 1 < MAX_DEPTH:
                yield from inside(field.part, [*path, name], field.required)

    return inside(schema.followed(schema.document), [], True)
