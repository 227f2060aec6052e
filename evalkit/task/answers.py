"""Parsing a response into an item's outcome and its labels by field. Nothing is repaired."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from json import JSONDecodeError
from typing import Any, NamedTuple, Protocol

from evalkit.task.fields import Field
from evalkit.task.schema import Schema, parse_answer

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
_RUNAWAY_BLANKS = 32

# Causes of an invalid answer that every reader can report.
WAS_THINKING = "the model was thinking instead of answering"
HIT_THE_CAP = "it hit the output cap"
HAS_NO_TEXT = "it has no text"
IN_A_FENCE = "its JSON is inside a Markdown code fence (```)"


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
        self._cap = max_tokens
        # At temperature 0 most answers repeat from pass to pass.
        self._read_text = lru_cache(maxsize=50_000)(self._parse)
        # Answers with the same labels share one object, which saves memory.
        self._shared_answer = lru_cache(maxsize=50_000)(self._valid_answer)

    def read(self, answer: Answer) -> ParsedAnswer:
        """Parse an answer's text, and check it for truncation and against the schema."""
        if answer.finish_reason == "length":
            return ParsedAnswer("truncated")
        parsed = self._read_text(answer.text)
        if parsed.outcome in ("empty", "invalid_json") and answer.output_tokens == self._cap:
            return ParsedAnswer("truncated")  # some servers say "stop" at the cap
        return parsed

    def cause(self, answer: Answer, outcome: str) -> str:
        """Say in a few words why an answer is not valid."""
        if outcome == "schema_violation":
            return self._schema.violation(parse_answer(answer.text))
        if answer.thought:
            return WAS_THINKING
        if outcome == "truncated":
            blanks = len(answer.text) - len(answer.text.rstrip())
            runaway = blanks >= min(_RUNAWAY_BLANKS, self._cap // 2)
            return "it wrote whitespace up to the output cap" if runaway else HIT_THE_CAP
        try:
            parse_answer(answer.text)
        except ValueError as error:
            return _why_not_json(answer.text, error) if outcome == "invalid_json" else HAS_NO_TEXT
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
        return self._shared_answer(tuple(field.label_in(value) for field in self._fields))

    def _valid_answer(self, labels: tuple[str | None, ...]) -> ParsedAnswer:
        """Return a valid answer with these labels, which are in the order of the fields."""
        return ParsedAnswer(
            "valid", {field.path: label for field, label in zip(self._fields, labels, strict=True)}
        )
