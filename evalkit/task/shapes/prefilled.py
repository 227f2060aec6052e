"""The `prefilled` shape: the answer is supplied up to the label, and the model writes the label."""

import re
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any

from evalkit.task.answers import Answer, ParsedAnswer
from evalkit.task.confidence import ConfidenceReader
from evalkit.task.request import Request
from evalkit.task.shapes.choice import ChoiceReader
from evalkit.task.shapes.config import ShapeCode, ShapeConfig, UnsupportedShape, as_json
from evalkit.task.task import Decoding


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
