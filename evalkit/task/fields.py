"""Fields: the parts of an answer that are labels. Enums, booleans, integers, and sets of these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from evalkit.task.label_text import label_key, label_text, members_of, set_text
from evalkit.task.properties import Property, properties_of
from evalkit.task.schema import Schema

_MAX_DEPTH = 8  # branches may refer to themselves


@dataclass(frozen=True)
class Field:
    """A label in an answer: its dotted path, and the values that the schema allows for it."""

    path: str
    values: tuple[Any, ...] | None = None  # where the schema lists them; a set's are its members'
    is_set: bool = False

    @cached_property
    def choices(self) -> list[str] | None:
        """Return the allowed labels as text, or None if the schema does not list them."""
        return None if self.values is None else list(dict.fromkeys(map(label_text, self.values)))

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """Map each choice's normalized key to the choice as the schema spells it."""
        return {label_key(choice): choice for choice in self.choices or []}

    def value_in(self, answer: Any) -> Any:
        """Return this field's value in an answer. Raise LookupError if the answer lacks it."""
        for name in self.path.split("."):
            if not isinstance(answer, dict):
                raise LookupError(name)
            answer = answer[name]
        return answer

    def answer_with(self, label: str | None) -> Any:
        """Return an answer that holds only this field, set to one of its listed labels."""
        value = next(choice for choice in self.values or () if self.label_of(choice) == label)
        return nested_under(self.path.split("."), value)

    def label_of(self, value: Any) -> str:
        """Return a value of this field as label text. A list is treated as a set."""
        return set_text(map(label_text, value)) if isinstance(value, list) else label_text(value)

    def label_in(self, answer: Any) -> str | None:
        """Return this field's label in an answer, or None if the answer lacks it."""
        try:
            return self.label_of(self.value_in(answer))
        except LookupError:
            return None

    def unreachable(self, references: Iterable[str]) -> list[str]:
        """Return the reference labels that no valid answer can have."""
        named = {member for reference in references for member in self._members(reference)}
        return [] if self.choices is None else sorted(named - set(self.choices))

    def spelled(self, reference: str) -> str:
        """Return a reference label in the schema's spelling, if the schema has one for it."""
        choices = self.choices or []
        members = self._members(reference)
        spelled = [
            member if member in choices else self._spellings.get(label_key(member), member)
            for member in members
        ]
        return set_text(spelled) if self.is_set else spelled[0]

    def _members(self, reference: str) -> list[str]:
        """Split a reference label into its members if the field is a set, or return it alone."""
        return members_of(reference) if self.is_set else [reference]


def nested_under(path: Sequence[str], value: Any) -> Any:
    """Wrap a value in one object for each name of the path: {"a": {"b": value}}."""
    return reduce(lambda inner, name: {name: inner}, reversed(path), value)


def fields_of(schema: Schema, label_path: str) -> list[Field]:
    """Return the task's label, whatever its type, then the other fields in the schema's order."""
    schema.require_property(label_path)
    first = Field(label_path)
    others = []
    for found in properties_of(schema, label_path):
        field, is_label = field_of(schema, found)
        if found.path == label_path:
            first = field
        elif is_label and not found.path.startswith(f"{label_path}."):
            others.append(field)
    return [first, *others]


def field_of(schema: Schema, found: Property) -> tuple[Field, bool]:
    """Return a property as a field, and whether its type makes it a label."""
    branches = _branches(schema, found.part, _MAX_DEPTH)
    if lists := [branch for branch in branches if "array" in _types(branch)]:
        branches = _branches(schema, lists[0].get("items"), _MAX_DEPTH)
    listed = [_values(branch) for branch in branches]
    values = (
        None if None in listed else tuple(value for allowed in listed for value in allowed or ())
    )
    is_label = all(
        allowed or _types(branch) <= {"integer", "null"}
        for branch, allowed in zip(branches, listed, strict=True)
    )
    return Field(found.path, values, bool(lists)), is_label


def _types(part: dict[str, Any]) -> set[str]:
    """Return the JSON types that a part of a schema names, or {"any"} if it names none."""
    named = part.get("type", "any")
    return set(named) if isinstance(named, list) else {named}


def _branches(schema: Schema, part: Any, depth: int) -> list[dict[str, Any]]:
    """Return the alternatives that a part allows, as from Optional[...] or a union of literals."""
    resolved = schema.resolved(part)
    if not depth or "enum" in resolved or "const" in resolved:
        return [resolved]
    if alternatives := resolved.get("anyOf") or resolved.get("oneOf"):
        return [branch for inner in alternatives for branch in _branches(schema, inner, depth - 1)]
    if parts := resolved.get("allOf"):
        merged = {key: value for key, value in resolved.items() if key != "allOf"}
        for inner in parts:
            merged = schema.resolved(inner) | merged
        return _branches(schema, merged, depth - 1)
    return [resolved]


def _values(part: dict[str, Any]) -> list[Any] | None:
    """Return every value that a part of a schema allows, or None if they cannot be listed."""
    if "const" in part or "enum" in part:
        return [part["const"]] if "const" in part else list(part["enum"])
    listed: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    if (types := _types(part)) <= listed.keys():
        return [value for name in sorted(types) for value in listed[name]]
    return None
