"""The shapes that ask for the label alone: `letter` and `prefilled`."""

import re
from collections.abc import Sequence
from itertools import permutations
from string import ascii_uppercase
from typing import Any

from msgspec.structs import replace

from evalkit.task.answers import Answer, Field, JsonReader, ParsedAnswer, label_text
from evalkit.task.confidence import ConfidenceReader
from evalkit.task.request import EarlyEnd
from evalkit.task.schema import Schema
from evalkit.task.shapes.config import (
    ChoiceReader,
    ShapeCode,
    ShapeConfig,
    SingleItemShape,
    UnsupportedShape,
    as_json,
    closed_object,
)

_LETTER_KEY = "letter"


class Letter(SingleItemShape):
    """The shape that asks for a label's letter: bare, as a JSON string, or in a JSON object."""

    needs_a_constraint = True

    def __init__(self, config: ShapeConfig) -> None:
        self._field, values = config.only_field()
        if len(values) > len(ascii_uppercase):
            raise UnsupportedShape(f"it takes up to 26 labels, and the schema has {len(values)}")
        task = config.task
        self._labels = dict(zip(ascii_uppercase, map(label_text, values), strict=False))
        # Only a schema leaves a model room to think first.
        self._constraint = "object" if task.thinking else config.form.constraint

        self.decoding = task
        letters = list(self._labels)
        if self._constraint == "choice":
            self.decoding = replace(task, max_tokens=1)
            self._choices = tuple(letters)
        elif self._constraint == "value":
            self._schema = _enum_schema(letters)
        else:
            self._schema = closed_object({_LETTER_KEY: _enum_schema(letters)})

        if self._constraint == "object":
            self._reader = JsonReader(Schema(self._schema), [Field(_LETTER_KEY)], task.max_tokens)
            confidence = ConfidenceReader.in_json(letters, [[_LETTER_KEY]])
        else:
            letter_by_text = {self._answer_text(letter): letter for letter in letters}
            self._reader = ChoiceReader(Field(_LETTER_KEY), letter_by_text)
            confidence = ConfidenceReader(tuple(letter_by_text))
        if task.confidence:
            self._confidence = confidence

        self._rubric = self._rubric_with_letters(task.rubric)
        letter_of = {label: letter for letter, label in self._labels.items()}
        self._earlier = config.example_turns(
            lambda answer: self._answer_text(letter_of.get(self._field.label_in(answer) or "", ""))
        )
        self._parsed_by_letter = {
            letter: ParsedAnswer("valid", {self._field.path: label})
            for letter, label in self._labels.items()
        }

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        parsed = self._reader.read(answer)
        return (self._parsed_by_letter.get(parsed.label or "", parsed),)

    def values(self, answer: Answer) -> Sequence[Any]:
        return [self._field.answer_with(parsed.label) for parsed in self.read(answer)]

    def code(self) -> ShapeCode:
        letter = {"choice": "answer.strip()", "value": "json.loads(answer)"}.get(
            self._constraint, f"json.loads(answer)[{_LETTER_KEY!r}]"
        )
        choices = {key: self._field.answer_with(label) for key, label in self._labels.items()}
        return ShapeCode(f"[CHOICES[{letter}]]", choices)

    def _rubric_with_letters(self, rubric: str) -> str:
        """Return the rubric, followed by each label's letter and the format to answer in."""
        listing = "".join(f"{letter}: {label}\n" for letter, label in self._labels.items())
        asked = "the label's letter alone"
        if self._constraint == "object":
            asked = f'a JSON object that has the label\'s letter as "{_LETTER_KEY}"'
        return (
            f"{rubric.rstrip()}\n\nEach label has a letter:\n{listing}\n"
            f"In place of any other format, answer with {asked}.\n"
        ).lstrip()

    def _answer_text(self, letter: str) -> str:
        """Return a letter as the model would write it under this output constraint."""
        forms = {
            "choice": letter,
            "value": as_json(letter),
            "object": as_json({_LETTER_KEY: letter}),
        }
        return forms[self._constraint]


def opening_in(text: str, label_path: str) -> str | None:
    """Return an answer's text up to the label's value, or None if the label is not first."""
    steps = (rf"\s*\{{\s*{re.escape(as_json(name))}\s*:" for name in label_path.split("."))
    found = re.match(rf"(?:```\w*)?{''.join(steps)}\s*(?=\S)", text)
    return found[0] if found else None


class Prefilled(SingleItemShape):
    """The shape that has the model continue a partial answer with one of the labels."""

    needs_a_constraint = True
    _reader: ChoiceReader

    def __init__(self, config: ShapeConfig) -> None:
        field, values = config.only_field()
        if config.task.thinking:
            raise UnsupportedShape(
                "a model that thinks first cannot be given the start of its answer"
            )
        if config.form.constraint == "object":
            raise UnsupportedShape("this engine cannot continue a partial answer")
        self.decoding = config.task
        self._field = field
        self._rubric = config.task.rubric
        self._earlier = config.example_turns(as_json)
        opening = config.form.opening or "".join(
            f"{{{as_json(name)}: " for name in field.path.split(".")
        )
        if config.form.constraint == "value":
            self._prefill = opening.rstrip()
            completions = {as_json(value): value for value in values}
            self._schema = _enum_schema(values)
        else:
            self._prefill, completions = _split_prefill(opening, values)
            self._choices = tuple(completions)
        # A confidence needs every token of the label.
        is_prefix_free = not any(b.startswith(a) for a, b in permutations(completions, 2))
        cap = config.form.label_tokens if is_prefix_free and not config.task.confidence else 0
        self._reader = ChoiceReader(field, completions, self._prefill, reads_prefixes=bool(cap))
        if cap:
            self._early_decoding = replace(config.task, max_tokens=cap)
            full_settings = {"max_tokens": config.task.max_tokens}
            self._early_end = EarlyEnd(self._reader.is_valid, full_settings)
        if config.task.confidence:
            texts = tuple(map(str.strip, completions))
            self._confidence = ConfidenceReader(texts, prefill=self._prefill)

    def values(self, answer: Answer) -> Sequence[Any]:
        return [self._field.answer_with(parsed.label) for parsed in self.read(answer)]

    def code(self) -> ShapeCode:
        return self._reader.code()


def _enum_schema(values: Sequence[Any]) -> dict[str, Any]:
    """Return the schema that allows only these values."""
    if all(isinstance(value, str) for value in values):
        return {"type": "string", "enum": list(values)}
    return {"enum": list(values)}


def _split_prefill(opening: str, values: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    """Return the prefill, and each value by the text that completes it.

    The split is where tokenizers split too, so the model sees the tokens that it would have
    written.
    """
    if not all(isinstance(value, str) and value for value in values):
        prefill = opening.rstrip()
        return prefill, {opening[len(prefill) :] + as_json(value): value for value in values}
    # The closing quote costs a token. Without it, a label that begins another is seldom chosen.
    needs_closing_quote = any(b.startswith(a) for a, b in permutations(values, 2))
    end = None if needs_closing_quote else -1
    return opening + '"', {as_json(value)[1:end]: value for value in values}
