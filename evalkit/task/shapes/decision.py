"""The shape `decision`, which asks a server's decision route for each label's probability."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from evalkit.task.answers import Answer, Field, JsonReader, ParsedAnswer
from evalkit.task.request import Question, Questions, Request
from evalkit.task.rubric import descriptions_in, without_format
from evalkit.task.schema import Schema, parse_answer, properties_of
from evalkit.task.shapes.config import (
    Expression,
    ShapeCode,
    ShapeConfig,
    SingleItemShape,
    UnsupportedShape,
    as_json,
    closed_object,
)

_MAX_OPTIONS = 255
_DEFAULT_INSTRUCTION = "Which option fits the text best?"
_MIN_CACHED_CHARS = 4096  # OpenAI caches no fewer than 1,024 tokens


class Decision(SingleItemShape):
    """The shape that asks one question for each field. The server writes the prompt.

    The text of its response is a JSON object with each question's chosen label.
    """

    needs_a_constraint = True
    _earlier = ()

    def __init__(self, config: ShapeConfig) -> None:
        task = self.decoding = config.task
        fields = self._fields = config.fields
        _require_a_fit(config)
        described = descriptions_in(task.rubric, fields)
        questions = tuple(
            Question(
                field.path,
                f"The question is about: {field.path}."
                * (len(fields) > 1 or field.path != "label"),
                tuple(
                    (label, described.get((field.path, label), "")) for label in field.choices or ()
                ),
                all(isinstance(value, bool) for value in field.values or ()),
            )
            for field in fields
        )
        route = config.form.route or "systemone"
        self._questions = Questions(route, questions)
        paths = {found.path for found in properties_of(config.schema, task.label)}
        dropped = sorted(paths - {field.path for field in fields})
        parts = [without_format(task.rubric, fields, dropped) or _DEFAULT_INSTRUCTION]
        for example in config.examples:
            parts.append(
                f"Example: {example.prompt}\nAnswer: {as_json(config.labels_of(example.answer))}"
            )
        self._rubric = "\n\n".join(parts)
        # OpenAI's route caches the start of its input, and never a question.
        self._top = ""
        if route == "decisions" and len(self._rubric) >= _MIN_CACHED_CHARS:
            self._top = f"{self._rubric}\n\nThe text:\n"
            self._rubric = "Follow the instructions that come before the text."
        schema = closed_object({field.path: {"enum": field.choices} for field in fields})
        self._reader = JsonReader(Schema(schema), [], 0)

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        requests = super().requests(prompts, len(self._top) + opening)
        if self._top:
            return [replace(request, prompt=self._top + request.prompt) for request in requests]
        return requests

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        parsed = self._reader.read(answer)
        if parsed.outcome == "valid":
            return (ParsedAnswer("valid", parse_answer(answer.text)),)
        return (parsed,)

    def values(self, answer: Answer) -> Sequence[Any]:
        labels = parse_answer(answer.text)
        return [_nested({field: field.value_of(labels[field.path]) for field in self._fields})]

    def code(self) -> ShapeCode:
        assert self._questions
        is_by_name = self._questions.route == "systemone"
        values = {}
        for number, (field, question) in enumerate(
            zip(self._fields, self._questions.asked, strict=True)
        ):
            found = f'json.loads(answer)["answers"][{question.name if is_by_name else number!r}]'
            values[field] = Expression(f'CHOICES[{field.path!r}][{found}["choice"]]')
            if question.is_yes_or_no:
                values[field] = Expression(
                    f"{found}[{'noul' if is_by_name else 'probability'!r}] >= 0.5"
                )
        choices = {
            field.path: {label: field.value_of(label) for label in field.choices or ()}
            for field in self._fields
        }
        message = f"{self._top!r} + prompts[0]" if self._top else "prompts[0]"
        return ShapeCode(repr([_nested(values)]), choices, message)


def _require_a_fit(config: ShapeConfig) -> None:
    """Raise UnsupportedShape unless the task only chooses among listed labels."""
    if config.task.thinking:
        raise UnsupportedShape("a decision leaves the model no room to think")
    if config.task.request:
        raise UnsupportedShape("your own requests are chat requests, and are sent as written")
    for field in config.fields:
        if field.is_set or not field.choices:
            kind = "a set" if field.is_set else "not from a list"
            raise UnsupportedShape(
                f"a decision is one label from a list, and {field.path} is {kind}"
            )
        if not 2 <= len(field.choices) <= _MAX_OPTIONS:
            raise UnsupportedShape(
                f"a decision has 2 to {_MAX_OPTIONS} options, and {field.path} has "
                f"{len(field.choices):,}"
            )


def _nested(values: Mapping[Field, Any]) -> dict[str, Any]:
    """Lay the fields' values out as in the task's schema."""
    answer: dict[str, Any] = {}
    for field, value in values.items():
        *parents, name = field.path.split(".")
        inner = answer
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[name] = value
    return answer
