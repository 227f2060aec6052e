"""Find the label fields in a schema, and parse a response into an outcome and its labels."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from json import JSONDecodeError
from typing import Any, NamedTuple, Protocol

from evalkit.task.schema import Property, Schema, after_thinking, parse_answer, properties_of

_MAX_BRANCH_DEPTH = 8  # of anyOf, oneOf and allOf, which may refer to themselves

# In order: an item's outcome is the first that applies.
OUTCOMES = (
    "not_sent",
    "timeout",
    "connection_error",
    "server_error",
    "incomplete_stream",
    "refused",
    "truncated",
    "empty",
    "invalid_json",
    "schema_violation",
    "valid",
)
_FAILURE_OUTCOMES = {
    "timeout": "timeout",
    "connection": "connection_error",
    "server": "server_error",
    "cut": "incomplete_stream",
    "abandoned": "incomplete_stream",
    "size": "truncated",
    "unsent": "not_sent",
}
_MIN_RUNAWAY_WHITESPACE_CHARS = 32

# Causes of an invalid answer that every reader can report.
WAS_THINKING = "the model was thinking instead of answering"
HIT_THE_CAP = "it hit the output cap"
HAS_NO_TEXT = "it has no text"
AFTER_THINKING = "its text opens with a thinking block, such as <think>…</think>"
IN_A_FENCE = "its JSON is inside a Markdown code fence (```)"


def label_text(value: object) -> str:
    """Return a value's canonical text: 1 and 1.0 are "1", and True is "true"."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, sort_keys=True, default=str)


def label_key(label: str) -> str:
    """Return a key that is equal for labels that differ only in case or spacing."""
    return " ".join(label.split()).casefold()


def set_text(members: Iterable[str]) -> str:
    """Return the canonical text of a set of labels: a sorted JSON array."""
    return json.dumps(sorted(set(members)), ensure_ascii=False)


def members_of(label: str) -> list[str]:
    """Return the members of a set of labels. A plain label is a set of one."""
    with suppress(ValueError, RecursionError):
        if isinstance(members := json.loads(label), list):
            return [label_text(member) for member in members]
    return [label]


@dataclass(frozen=True)
class Field:
    """A label in an answer: its dotted path, and the values that the schema allows for it."""

    path: str
    values: tuple[Any, ...] | None = None  # if the schema lists them; for a set, its members
    is_set: bool = False

    @cached_property
    def choices(self) -> list[str] | None:
        """Return the allowed labels as text, or None if the schema does not list them."""
        if self.values is None:
            return None
        return list(dict.fromkeys(map(label_text, self.values)))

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

    def value_of(self, label: str) -> Any:
        """Return the value that has this label text. It is the inverse of `label_of`."""
        listed = {label_text(value): value for value in self.values or ()}
        members = [listed.get(member, member) for member in self._members(label)]
        return members if self.is_set else members[0]

    def label_of(self, value: Any) -> str:
        """Return a value of this field as label text. A list is treated as a set."""
        if isinstance(value, list):
            return set_text(map(label_text, value))
        return label_text(value)

    def label_in(self, answer: Any) -> str | None:
        """Return this field's label in an answer, or None if the answer lacks it."""
        try:
            return self.label_of(self.value_in(answer))
        except LookupError:
            return None

    def unreachable(self, references: Iterable[str]) -> list[str]:
        """Return the reference labels that no valid answer can have."""
        if self.choices is None:
            return []
        named = {member for reference in references for member in self._members(reference)}
        return sorted(named - set(self.choices))

    def spelled(self, reference: str) -> str:
        """Return a reference label in the schema's spelling, if the schema has one for it."""
        members = [self._spelled_member(member) for member in self._members(reference)]
        return set_text(members) if self.is_set else members[0]

    def _spelled_member(self, member: str) -> str:
        if self.choices and member in self.choices:
            return member
        return self._spellings.get(label_key(member), member)

    def _members(self, reference: str) -> list[str]:
        """Split a reference label into its members if the field is a set, or return it alone."""
        return members_of(reference) if self.is_set else [reference]


def nested_under(path: Sequence[str], value: Any) -> Any:
    """Wrap a value in one object for each name of the path: {"a": {"b": value}}."""
    return reduce(lambda inner, name: {name: inner}, reversed(path), value)


def fields_of(schema: Schema, label_path: str) -> list[Field]:
    """Return an answer's fields: the task's label, of any type, then the rest in schema order."""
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
    branches = _branches(schema, found.part, _MAX_BRANCH_DEPTH)
    if lists := [branch for branch in branches if "array" in _json_types(branch)]:
        branches = _branches(schema, lists[0].get("items"), _MAX_BRANCH_DEPTH)
    listed = [_allowed_values(branch) for branch in branches]
    values = None
    if None not in listed:
        values = tuple(value for allowed in listed for value in allowed or ())
    is_label = all(
        allowed or _json_types(branch) <= {"integer", "null"}
        for branch, allowed in zip(branches, listed, strict=True)
    )
    return Field(found.path, values, bool(lists)), is_label


def _json_types(part: dict[str, Any]) -> set[str]:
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


def _allowed_values(part: dict[str, Any]) -> list[Any] | None:
    """Return every value that a part of a schema allows, or None if they cannot be listed."""
    if "const" in part:
        return [part["const"]]
    if "enum" in part:
        return list(part["enum"])
    listed: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    if (types := _json_types(part)) <= listed.keys():
        return [value for name in sorted(types) for value in listed[name]]
    return None


class Answer(Protocol):
    """The parts of a server's response that parsing needs."""

    items: tuple[str, ...]
    text: str
    error: str
    refusal: str
    chunks: int
    finish_reason: str | None
    output_tokens: int | None

    @property
    def failure(self) -> str | None:
        """Return the kind of failure, or None if the request succeeded."""

    @property
    def thought(self) -> bool:
        """Return whether the model produced reasoning."""


class ParsedAnswer(NamedTuple):
    """An item's outcome, and its labels by field if the answer is valid."""

    outcome: str
    labels: Mapping[str, str | None] = {}  # of a valid answer; None for a field that it lacks

    @property
    def label(self) -> str | None:
        """Return the label of the first field, or None if there is none."""
        return next(iter(self.labels.values()), None)


def failure_or_refusal(answer: Answer) -> ParsedAnswer | None:
    """Return the outcome of a failed or refused request, or None if its text must be parsed."""
    if answer.failure:
        return ParsedAnswer(_FAILURE_OUTCOMES[answer.failure])
    if answer.refusal or answer.finish_reason == "content_filter":
        return ParsedAnswer("refused")
    return None


def _why_not_json(text: str, error: ValueError) -> str:
    """Say in plain words why a text is not one JSON document."""
    start = text.lstrip()
    if start.startswith("```"):
        return IN_A_FENCE
    if not start.startswith(("{", "[", '"')):
        return "it has text before the JSON" if "{" in start else "it is text, and not JSON"
    if not isinstance(error, JSONDecodeError):
        return str(error)
    if error.msg == "Extra data":
        return f"it has text after the JSON (char {error.pos})"
    return f"its JSON is broken: {error.msg.removesuffix(' at').lower()} (char {error.pos})"


class JsonReader:
    """A parser for answers that are one JSON document under a schema."""

    def __init__(self, schema: Schema, fields: Sequence[Field], max_tokens: int) -> None:
        self._schema = schema
        self._fields = fields
        self._max_tokens = max_tokens
        # At temperature 0 most answers repeat from pass to pass.
        self._cached_parse = lru_cache(maxsize=50_000)(self._parse)
        # Answers with the same labels share one object, which saves memory.
        self._cached_valid_answer = lru_cache(maxsize=50_000)(self._valid_answer)

    def read(self, answer: Answer) -> ParsedAnswer:
        """Parse an answer's text, and check it for truncation and against the schema."""
        if answer.finish_reason == "length":
            return ParsedAnswer("truncated")
        parsed = self._cached_parse(answer.text)
        if parsed.outcome in ("empty", "invalid_json") and answer.output_tokens == self._max_tokens:
            return ParsedAnswer("truncated")  # some servers say "stop" at the cap
        return parsed

    def cause(self, answer: Answer, outcome: str) -> str:
        """Say in a few words why an answer is not valid."""
        if outcome == "schema_violation":
            return self._schema.violation(parse_answer(answer.text))
        if outcome == "invalid_json" and after_thinking(answer.text) != answer.text:
            return AFTER_THINKING
        if answer.thought:
            return WAS_THINKING
        if outcome == "truncated":
            blanks = len(answer.text) - len(answer.text.rstrip())
            if blanks >= min(_MIN_RUNAWAY_WHITESPACE_CHARS, self._max_tokens // 2):
                return "it wrote whitespace up to the output cap"
            return HIT_THE_CAP
        try:
            parse_answer(answer.text)
        except ValueError as error:
            if outcome == "invalid_json":
                return _why_not_json(answer.text, error)
            return HAS_NO_TEXT
        return ""

    def _parse(self, text: str) -> ParsedAnswer:
        """Parse an answer's text as JSON, and return its outcome and labels."""
        if not text or text.isspace():
            return ParsedAnswer("empty")
        try:
            value = parse_answer(text)
        except ValueError:
            return ParsedAnswer("invalid_json")
        return self.read_value(value)

    def read_value(self, value: Any) -> ParsedAnswer:
        """Check a decoded value against the schema, and extract its labels."""
        if not self._schema.accepts(value):
            return ParsedAnswer("schema_violation")
        return self._cached_valid_answer(tuple(field.label_in(value) for field in self._fields))

    def _valid_answer(self, labels: tuple[str | None, ...]) -> ParsedAnswer:
        """Return a valid answer with these labels, which are in the order of the fields."""
        return ParsedAnswer(
            "valid", {field.path: label for field, label in zip(self._fields, labels, strict=True)}
        )
