"""The shapes that ask for the label alone: `letter` and `prefilled`."""

import re
from collections.abc import Mapping, Sequence
from itertools import permutations
from string import ascii_uppercase
from typing import Any

from msgspec.structs import replace

from evalkit.task.answers import Answer, Field, JsonReader, ParsedAnswer, label_text
from evalkit.task.confidence import ConfidenceReader
from evalkit.task.request import Request
from evalkit.task.schema import Schema
from evalkit.task.shapes.config import (
    ChoiceReader,
    ShapeCode,
    ShapeConfig,
    UnsupportedShape,
    as_json,
    closed_object,
)
from evalkit.task.task import Decoding

_KEY = "letter"


class Letter:
    """The shape that asks for a label's letter: bare, as a JSON string, or in a JSON object."""

    needs_a_constraint = True

    def __init__(self, config: ShapeConfig) -> None:
        self._field, values = config.only_field()
        if len(values) > len(ascii_uppercase):
            raise UnsupportedShape(f"it takes up to 26 labels, and the schema has {len(values)}")
        self._config = config
        self._labels = dict(zip(ascii_uppercase, map(label_text, values), strict=False))
        # Only a schema leaves a model room to think first.
        self._constraint = "object" if config.task.thinking else config.form.constraint
        bare = self._constraint == "choice"
        self.decoding: Decoding = replace(config.task, max_tokens=1) if bare else config.task
        letters = {"type": "string", "enum": list(self._labels)}
        self._schema: Any = {"object": closed_object({_KEY: letters}), "value": letters}.get(
            self._constraint
        )
        self._reader: JsonReader | ChoiceReader
        if self._constraint == "object":
            self._reader = JsonReader(Schema(self._schema), [Field(_KEY)], config.task.max_tokens)
        else:
            self._reader = ChoiceReader(
                Field(_KEY), {self._written(letter): letter for letter in self._labels}
            )
        self._confidence = None
        if config.task.confidence and self._constraint == "object":
            self._confidence = ConfidenceReader.in_json(list(self._labels), [[_KEY]])
        elif config.task.confidence:
            self._confidence = ConfidenceReader(tuple(map(self._written, self._labels)))
        self._parsed_by_letter = {
            letter: ParsedAnswer("valid", {self._field.path: label})
            for letter, label in self._labels.items()
        }

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        listing = "".join(f"{letter}: {label}\n" for letter, label in self._labels.items())
        asked = "the label's letter alone"
        if self._constraint == "object":
            asked = f'a JSON object that has the label\'s letter as "{_KEY}"'
        rubric = (
            f"{self._config.task.rubric.rstrip()}\n\nEach label has a letter:\n{listing}\n"
            f"In place of any other format, answer with {asked}.\n"
        ).lstrip()
        letter_of = {label: letter for letter, label in self._labels.items()}
        earlier = self._config.turns(
            lambda answer: self._written(letter_of.get(self._field.label_in(answer) or "", ""))
        )
        choices = () if self._schema else tuple(self._labels)
        return [
            Request(
                (key,),
                rubric,
                text,
                self._schema,
                self.decoding,
                opening=opening,
                earlier=earlier,
                choices=choices,
                confidence=self._confidence,
            )
            for key, text in prompts.items()
        ]

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        parsed = self._reader.read(answer)
        return (self._parsed_by_letter.get(parsed.label or "", parsed),)

    def values(self, answer: Answer) -> Sequence[Any]:
        return [self._field.answer_with(parsed.label) for parsed in self.read(answer)]

    def cause(self, answer: Answer, outcome: str) -> str:
        return self._reader.cause(answer, outcome)

    def code(self) -> ShapeCode:
        letter = {"choice": "answer.strip()", "value": "json.loads(answer)"}.get(
            self._constraint, f"json.loads(answer)[{_KEY!r}]"
        )
        choices = {key: self._field.answer_with(label) for key, label in self._labels.items()}
        return ShapeCode(f"[CHOICES[{letter}]]", choices)

    def _written(self, letter: str) -> str:
        """Return a letter as the model would write it under this output constraint."""
        forms = {"choice": letter, "value": as_json(letter), "object": as_json({_KEY: letter})}
        return forms[self._constraint]


def opening_in(text: str, label_path: str) -> str | None:
    """Return an answer's text up to the label's value, or None if the label is not first."""
    steps = (rf"\s*\{{\s*{re.escape(as_json(name))}\s*:" for name in label_path.split("."))
    found = re.match(rf"{''.join(steps)}\s*(?=\S)", text)
    return found[0] if found else None


class Prefilled:
    """The shape that has the model continue a partial answer with one of the labels."""

    needs_a_constraint = True

    def __init__(self, config: ShapeConfig) -> None:
        field, values = config.only_field()
        if config.task.thinking:
            raise UnsupportedShape(
                "a model that thinks first cannot be given the start of its answer"
            )
        if config.form.constraint == "object":
            raise UnsupportedShape("this engine cannot continue a partial answer")
        self.decoding: Decoding = config.task
        self._config = config
        opening = config.form.opening or "".join(
            f"{{{as_json(name)}: " for name in field.path.split(".")
        )
        if config.form.constraint == "value":
            self._prefill = opening.rstrip()
            completions = {as_json(value): value for value in values}
            self._schema: Any = _enum_schema(values)
        else:
            self._prefill, completions = _split(opening, values)
            self._schema = None
        self._choices = () if self._schema else tuple(completions)
        self._reader = ChoiceReader(field, completions, self._prefill)
        reader = ConfidenceReader(tuple(map(str.strip, completions)), prefill=self._prefill)
        self._confidence = reader if config.task.confidence else None

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        task = self._config.task
        earlier = self._config.turns(as_json)
        return [
            Request(
                (key,),
                task.rubric,
                text,
                self._schema,
                task,
                opening=opening,
                earlier=earlier,
                prefill=self._prefill,
                choices=self._choices,
                confidence=self._confidence,
            )
            for key, text in prompts.items()
        ]

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        return (self._reader.read(answer),)

    def values(self, answer: Answer) -> Sequence[Any]:
        return [self._config.fields[0].answer_with(parsed.label) for parsed in self.read(answer)]

    def cause(self, answer: Answer, outcome: str) -> str:
        return self._reader.cause(answer, outcome)

    def code(self) -> ShapeCode:
        return self._reader.code()


def _enum_schema(values: Sequence[Any]) -> dict[str, Any]:
    kind = {"type": "string"} if all(isinstance(value, str) for value in values) else {}
    return kind | {"enum": list(values)}


def _split(opening: str, values: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    """Return the prefill, and each value by the text that completes it.

    The split is where tokenizers split too, so the model sees the tokens that it would have
    written.
    """
    if not all(isinstance(value, str) and value for value in values):
        prefill = opening.rstrip()
        return prefill, {opening[len(prefill) :] + as_json(value): value for value in values}
    # The closing quote costs a token. Without it, a label that begins another is seldom chosen.
    closed = any(b.startswith(a) for a, b in permutations(values, 2))
    return opening + '"', {as_json(value)[1 : None if closed else -1]: value for value in values}
