"""The configuration that a shape is built from, and the helpers that shapes share."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from evalkit.errors import InputError
from evalkit.task.answers import (
    HAS_NO_TEXT,
    HIT_THE_CAP,
    WAS_THINKING,
    Answer,
    Field,
    JsonReader,
    ParsedAnswer,
)
from evalkit.task.confidence import ConfidenceReader
from evalkit.task.request import DecisionRoute, EarlyEnd, Questions, Request
from evalkit.task.schema import Schema
from evalkit.task.task import Decoding, Example, Task

# The smallest answer that an engine can enforce: a JSON object, any JSON value, or a bare text.
ConstraintKind = Literal["object", "value", "choice"]


class UnsupportedShape(InputError):
    """A task or an engine cannot take a shape. The message says why."""


class OutputConstraint(msgspec.Struct, frozen=True):
    """How one backend can constrain its output, and how its answers begin."""

    constraint: ConstraintKind = "choice"
    opening: str = ""  # of its answers, up to the label's value
    label_tokens: int = 0  # after the opening, that usually decide the label; 0 if not known
    route: DecisionRoute | None = None  # with one, the variant is asked in the shape `decision`


class Expression(str):
    """Python source that `repr` leaves unquoted, so that a literal can hold an expression."""

    def __repr__(self) -> str:
        return str(self)


class ShapeCode(NamedTuple):
    """The Python expressions with which an exported program asks and parses like a shape."""

    values: str  # the list of the items' answers, from the text `answer` and the list `keys`
    choices: Mapping[str, Any] = {}  # the table that `values` may refer to as CHOICES
    message: str = "prompts[0]"
    schema: str = "SCHEMA"


@dataclass(frozen=True)
class ShapeConfig:
    """The task, schema, examples, prompts and output constraint that a shape is built from."""

    task: Task
    schema: Schema
    fields: list[Field]
    examples: list[Example]
    prompts: Mapping[str, str]
    form: OutputConstraint

    def example_turns(self, write: Callable[[Any], str]) -> tuple[tuple[str, str], ...]:
        """Return the examples as pairs of a prompt and an answer, formatted by `write`."""
        return tuple((example.prompt, write(example.answer)) for example in self.examples)

    def only_field(self) -> tuple[Field, tuple[Any, ...]]:
        """Return the only field and its listed values, or raise UnsupportedShape."""
        field, *others = self.fields
        if others:
            raise UnsupportedShape(f"it takes one field, and the schema has {len(self.fields)}")
        if field.is_set or not field.values:
            raise UnsupportedShape("it takes one label from a list, such as an enum")
        return field, field.values

    def confidence_reader(self, paths: Iterable[Sequence[str]]) -> ConfidenceReader | None:
        """Return the reader for a label at each path of a JSON answer, if the task asks for one."""
        if not self.task.confidence:
            return None
        return ConfidenceReader.in_json(self.fields[0].values or (), paths)

    def labels_schema(self) -> dict[str, Any]:
        """Return the schema reduced to its label fields."""
        return self._reduce_to_fields(self.schema.resolved(self.schema.document), "")

    def labels_of(self, answer: Any, prefix: str = "") -> Any:
        """Return an answer reduced to its label fields."""
        kept = {}
        for name, value in answer.items():
            path = prefix + name
            if self._is_field(path):
                kept[name] = value
            elif self._leads_to_a_field(path):
                kept[name] = self.labels_of(value, f"{path}.")
        return kept

    def _reduce_to_fields(self, part: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Return an object's schema with only the properties that are, or contain, fields."""
        kept = {}
        for name, inner in part.get("properties", {}).items():
            resolved = self.schema.resolved(inner)
            path = prefix + name
            if self._is_field(path):
                kept[name] = resolved
            elif self._leads_to_a_field(path):
                kept[name] = self._reduce_to_fields(resolved, f"{path}.")
        if not kept:
            raise UnsupportedShape("the schema does not list the label as a property")
        return closed_object(kept) | {
            "required": [name for name in kept if name in part.get("required", ())]
        }

    def _is_field(self, path: str) -> bool:
        return any(field.path == path for field in self.fields)

    def _leads_to_a_field(self, path: str) -> bool:
        """Return whether a path is that of a field, or of an object that contains one."""
        return any(f"{field.path}.".startswith(f"{path}.") for field in self.fields)


def closed_object(properties: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of an object that requires these properties and allows no others."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def as_json(value: Any) -> str:
    """Encode a value as JSON without escaping non-ASCII characters."""
    return json.dumps(value, ensure_ascii=False)


class ChoiceReader:
    """A parser for answers that must be exactly one of a few texts."""

    def __init__(
        self,
        field: Field,
        values: Mapping[str, object],
        opening: str = "",
        *,
        reads_prefixes: bool = False,
    ) -> None:
        """Take each text's value, and a prefilled `opening` that some servers repeat.

        If it `reads_prefixes`, an answer that the cap has cut stands for the one text it begins.
        """
        self._reads_prefixes = reads_prefixes
        self._field = field
        self._opening = opening.strip()
        self._parsed_by_text = {
            text.strip(): ParsedAnswer("valid", {field.path: field.label_of(value)})
            for text, value in values.items()
        }

    def read(self, answer: Answer) -> ParsedAnswer:
        """Return the label that the answer's text stands for, or why it is not valid."""
        text = answer.text.strip().removeprefix(self._opening).strip()
        parsed = self._parsed_by_text.get(text)
        if answer.finish_reason == "length":
            # A whole choice may use up the cap. One that is the start of another may have been cut.
            begun = [other for other in self._parsed_by_text if other.startswith(text)]
            if len(begun) != 1 or not (parsed or (text and self._reads_prefixes)):
                return ParsedAnswer("truncated")
            return self._parsed_by_text[begun[0]]
        if parsed:
            return parsed
        return ParsedAnswer("schema_violation" if text else "empty")

    def is_valid(self, answer: Answer) -> bool:
        """Return whether the answer's text stands for a label."""
        return self.read(answer).outcome == "valid"

    def cause(self, answer: Answer, outcome: str) -> str:
        """Say in a few words why an answer is not valid."""
        if answer.thought:
            return WAS_THINKING
        causes = {"truncated": HIT_THE_CAP, "empty": HAS_NO_TEXT}
        return causes.get(outcome, "it is not one of the choices")

    def code(self) -> ShapeCode:
        """Return the code that parses an answer in the same way in an exported program."""
        text = "answer.strip()"
        if self._opening:
            text += f".removeprefix({self._opening!r}).strip()"
        choices = {
            text: self._field.answer_with(parsed.label)
            for text, parsed in self._parsed_by_text.items()
        }
        if self._reads_prefixes:
            begun = f"[key for key in CHOICES if key.startswith({text})]"
            return ShapeCode(f"[CHOICES[only] for (only,) in [{begun}]]", choices)
        return ShapeCode(f"[CHOICES[{text}]]", choices)


class SingleItemShape:
    """The base of the shapes that send one request for each item.

    A subclass sets these attributes when it is built. Most are the `Request` fields so named.
    """

    decoding: Decoding
    _rubric: str
    _schema: Any = None
    _earlier: tuple[tuple[str, str], ...]
    _prefill = ""
    _choices: tuple[str, ...] = ()
    _confidence: ConfidenceReader | None = None
    _reader: JsonReader | ChoiceReader
    _questions: Questions | None = None
    _early_end: EarlyEnd | None = None
    _early_decoding: Decoding | None = None  # in place of `decoding`, with an early end

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        return [
            Request(
                (key,),
                self._rubric,
                text,
                self._schema,
                self._early_decoding or self.decoding,
                opening=opening,
                earlier=self._earlier,
                prefill=self._prefill,
                choices=self._choices,
                confidence=self._confidence,
                early_end=self._early_end,
                questions=self._questions,
            )
            for key, text in prompts.items()
        ]

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        return (self._reader.read(answer),)

    def cause(self, answer: Answer, outcome: str) -> str:
        return self._reader.cause(answer, outcome)
