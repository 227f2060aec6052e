"""What a shape is made from."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from evalkit.errors import InputError
from evalkit.task.examples import Example
from evalkit.task.fields import Field
from evalkit.task.schema import Schema
from evalkit.task.task import Task

# The least that an engine can hold an answer to: a JSON object, any JSON value, or a bare text.
ConstraintKind = Literal["object", "value", "choice"]


class UnsupportedShape(InputError):
    """A task or an engine cannot take a shape. The message says why."""


class OutputConstraint(msgspec.Struct, frozen=True):
    """What a shape needs to know of one backend."""

    constraint: ConstraintKind = "choice"
    opening: str = ""  # of its answers, up to the label's value


class ShapeCode(NamedTuple):
    """Python expressions."""

    values: str  # each item's, from the text `answer` and the list `keys`
    choices: Mapping[str, Any] = {}  # which that may look up in CHOICES
    message: str = "prompts[0]"
    schema: str = "SCHEMA"


@dataclass(frozen=True)
class ShapeConfig:
    task: Task
    schema: Schema
    fields: list[Field]
    examples: list[Example]
    prompts: Mapping[str, str]
    form: OutputConstraint

    def turns(self, write: Callable[[Any], str]) -> tuple[tuple[str, str], ...]:
        return tuple((example.prompt, write(example.answer)) for example in self.examples)

    def only_field(self) -> tuple[Field, tuple[Any, ...]]:
        """With its values, for the shapes that choose one of them."""
        field, *others = self.fields
        if others:
            raise UnsupportedShape(f"it takes one field, and the schema has {len(self.fields)}")
        if field.is_set or not field.values:
            raise UnsupportedShape("it takes one label from a list, such as an enum")
        return field, field.values

    def labels_schema(self) -> dict[str, Any]:
        """The schema, with nothing but its fields."""
        return self._fields_only(self.schema.resolved(self.schema.document), "")

    def labels_of(self, answer: Any, prefix: str = "") -> Any:
        """An answer, with nothing but its fields."""
        return {
            name: value
            if self._is_field(prefix + name)
            else self.labels_of(value, f"{prefix}{name}.")
            for name, value in answer.items()
            if self._leads_to_a_field(prefix + name)
        }

    def _fields_only(self, part: dict[str, Any], prefix: str) -> dict[str, Any]:
        kept = {}
        for name, inner in part.get("properties", {}).items():
            resolved = self.schema.resolved(inner)
            if self._leads_to_a_field(path := prefix + name):
                kept[name] = (
                    resolved if self._is_field(path) else self._fields_only(resolved, f"{path}.")
                )
        if not kept:
            raise UnsupportedShape("the schema does not list the label as a property")
        return closed_object(kept) | {
            "required": [name for name in kept if name in part.get("required", ())]
        }

    def _is_field(self, path: str) -> bool:
        return any(field.path == path for field in self.fields)

    def _leads_to_a_field(self, path: str) -> bool:
        return any(f"{field.path}.".startswith(f"{path}.") for field in self.fields)


def closed_object(properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
