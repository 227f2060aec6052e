"""The properties that a schema asks of an answer, by dotted path."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from evalkit.task.schema import Schema

MAX_DEPTH = 5  # a schema may contain itself


@dataclass(frozen=True)
class Property:
    path: str
    part: dict[str, Any]  # its own schema
    required: bool  # and so is every object around it


def properties_of(schema: Schema) -> Iterator[Property]:
    def inside(part: dict[str, Any], path: list[str], required: bool) -> Iterator[Property]:
        for name, inner in part.get("properties", {}).items():
            found = Property(
                ".".join([*path, name]),
                schema.followed(inner),
                required and name in part.get("required", ()),
            )
            yield found
            if len(path) + 1 < MAX_DEPTH:
                yield from inside(found.part, [*path, name], found.required)

    return inside(schema.followed(schema.document), [], True)
