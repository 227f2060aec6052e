"""The properties that a schema asks of an answer, by dotted path."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from evalkit.task.schema import Schema

_MAX_DEPTH = 5
_MAX_EXPANDED = 100


@dataclass(frozen=True)
class Property:
    """A property of the answer: its dotted path, its schema, and whether it is required."""

    path: str
    part: dict[str, Any]  # its own schema
    required: bool  # and so is every object around it
    declared: Any  # `part` before its reference is resolved


def properties_of(schema: Schema, label_path: str) -> Iterator[Property]:
    """Yield the schema's properties, depth first.

    References can make a schema huge or recursive, so the number and depth of expanded objects are
    limited. Those that contain the label are always expanded.
    """
    listed = count(1)

    def inside(
        part: dict[str, Any], path: list[str], required: bool, around: list[Any]
    ) -> Iterator[Property]:
        members = part.get("properties", {})
        around = [*around, members]
        for name, inner in members.items():
            found = Property(
                ".".join([*path, name]),
                schema.resolved(inner),
                required and name in part.get("required", ()),
                inner,
            )
            yield found
            contains_itself = any(found.part.get("properties") is outer for outer in around)
            has_room = next(listed) < _MAX_EXPANDED and len(around) < _MAX_DEPTH
            if label_path.startswith(f"{found.path}.") or (has_room and not contains_itself):
                yield from inside(found.part, [*path, name], found.required, around)

    return inside(schema.resolved(schema.document), [], True, [])
