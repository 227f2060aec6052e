"""The shapes that ask for JSON: `default`, `stop-early`, `label-only` and `packed-N`."""

import heapq
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Any

import msgspec

from evalkit.task.answers import Answer, JsonReader, ParsedAnswer, nested_under
from evalkit.task.request import EarlyEnd, Request
from evalkit.task.schema import Schema, parse_answer
from evalkit.task.shapes.config import (
    ShapeCode,
    ShapeConfig,
    SingleItemShape,
    UnsupportedShape,
    as_json,
    closed_object,
)
from evalkit.task.task import Decoding, Example, tokens_needed
from evalkit.task.written import sends_its_schema

_MAX_TOKENS_PER_FIELD = 48
_ITEM_FORMAT = '<item key="{}">\n{}\n</item>'
_MAX_STOP_SEQUENCES = 4  # at OpenAI
_FIRST_TAG = '<item key="1">\n'


class Default(SingleItemShape):
    """The shape that asks for one JSON answer to each item, under the task's schema."""

    needs_a_constraint = False

    def __init__(self, config: ShapeConfig) -> None:
        task = config.task
        self.decoding = task
        self._rubric = task.rubric
        if task.shape != "default" or sends_its_schema(task):
            self._schema = config.schema.document
        self._earlier = config.example_turns(as_json)
        self._reader = JsonReader(config.schema, config.fields, task.max_tokens)
        self._confidence = config.confidence_reader([task.label.split(".")])

    def values(self, answer: Answer) -> Sequence[Any]:
        return (parse_answer(answer.text),)

    def code(self) -> ShapeCode:
        return ShapeCode("[json.loads(answer)]")


class StopEarly(Default):
    """The default shape's own request, with stop sequences that end it after its last label.

    The server writes the same tokens up to there, so the labels are the default shape's.
    """

    def __init__(self, config: ShapeConfig) -> None:
        task = msgspec.structs.replace(config.task, shape="default")
        if task.thinking:
            raise UnsupportedShape("a stop sequence would also end the model's thinking")
        if task.stop:
            raise UnsupportedShape("the task has stop sequences of its own")
        if task.confidence:
            raise UnsupportedShape(
                "a server may withhold the last tokens, which a confidence needs"
            )
        super().__init__(replace(config, task=task))
        self._config = config
        self._labels_schema = config.schema.subschema(config.labels_schema())
        self._labels_reader = JsonReader(self._labels_schema, config.fields, task.max_tokens)
        first = self._label_names = list(self._labels_schema.document["properties"])
        self._early_decoding = msgspec.structs.replace(task, stop=_stop_sequences(config, first))
        self._early_end = EarlyEnd(partial(_has_members, first), {"stop": task.stop})
        self._labels_in = lru_cache(maxsize=50_000)(self._parse_labels)

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        if answer.finish_reason == "length" or (labels := self._labels_in(answer.text)) is None:
            return (self._reader.read(answer),)
        return (self._labels_reader.read_value(labels),)

    def values(self, answer: Answer) -> Sequence[Any]:
        return (self._labels_in(answer.text) or parse_answer(answer.text),)

    def cause(self, answer: Answer, outcome: str) -> str:
        if outcome == "schema_violation" and (labels := self._labels_in(answer.text)):
            return self._labels_schema.violation(labels)
        return super().cause(answer, outcome)

    def code(self) -> ShapeCode:
        closed = """answer if in_full else answer.rstrip().removesuffix(",") + "}\""""
        names = self._label_names
        return ShapeCode(f"[{{name: json.loads({closed})[name] for name in {names}}}]")

    def _parse_labels(self, text: str) -> Any:
        """Return the label fields of a stopped or whole answer, or None if it lacks any."""
        if members := _members_including(self._label_names, text):
            with suppress(AttributeError):  # where an object around a label is of another type
                return self._config.labels_of(members)
        return None


def _stop_sequences(config: ShapeConfig, label_names: Sequence[str]) -> list[str]:
    """Return the texts that follow the last label. Raises UnsupportedShape if there are none."""
    names = list(config.schema.resolved(config.schema.document)["properties"])
    if names[: len(label_names)] != list(label_names):
        raise UnsupportedShape("it needs the labels to come first in the schema")
    if not (later := names[len(label_names) :]):
        raise UnsupportedShape("the answers hold nothing after their labels")
    field, *others = config.fields
    is_one_value = field.path in names and not others and not field.is_set
    if is_one_value and field.choices and "," not in "".join(field.choices):
        return [","]  # which comes several tokens before the next key ends
    return list(map(as_json, later[:_MAX_STOP_SEQUENCES]))


def _members_including(names: Sequence[str], text: str) -> dict[str, Any] | None:
    """Parse an object that may have been stopped. Return None unless it has all the names."""
    for closed in (text.rstrip().removesuffix(",") + "}", text):
        with suppress(ValueError):
            members = parse_answer(closed)
            if isinstance(members, dict) and members.keys() >= set(names):
                return members
    return None


def _has_members(names: Sequence[str], answer: Answer) -> bool:
    return _members_including(names, answer.text) is not None


def label_only(config: ShapeConfig) -> Default:
    """Return the default shape with its schema and examples reduced to the label fields."""
    schema = config.schema.subschema(config.labels_schema())
    examples = [
        Example(example.prompt, config.labels_of(example.answer)) for example in config.examples
    ]
    return Default(replace(config, schema=schema, examples=examples))


def _pack(prompts: Sequence[str]) -> str:
    """Join prompts into one message, numbering them from 1."""
    return "\n".join(_ITEM_FORMAT.format(n, text) for n, text in enumerate(prompts, 1))


class Packed:
    """The shape that asks about `size` items in one request, and validates each separately."""

    needs_a_constraint = False

    def __init__(self, config: ShapeConfig, size: int) -> None:
        self._config = config
        self._size = size
        task = config.task
        whole = config.labels_schema()
        named = " and ".join(field.path for field in config.fields)
        # One field needs no object around it, so each key holds the value at this path.
        self._path: list[str] = []
        if len(config.fields) == 1:
            self._path = config.fields[0].path.split(".")
        else:
            named += ", as an object"
        self._item_schema = reduce(lambda part, name: part["properties"][name], self._path, whole)
        self._rubric = (
            f"{task.rubric.rstrip()}\n\nThe user sends several items, each with a key. Judge "
            "each on its own. In place of any other format, answer with one JSON object that gives "
            f"under each key that item's {named}.\n"
        ).lstrip()
        cap = max(task.max_tokens, _MAX_TOKENS_PER_FIELD * len(config.fields) * size)
        longest = _pack(heapq.nlargest(size, config.prompts.values(), key=len))
        needed = tokens_needed(self._rubric, [longest], cap)
        self.decoding: Decoding = msgspec.structs.replace(
            task, max_tokens=cap, context=max(task.context, needed)
        )
        any_size = {"type": "object", "additionalProperties": self._item_schema}
        self._told_schema = config.schema.subschema(any_size).document
        self._pack_reader = JsonReader(Schema({"type": "object"}), [], cap)
        self._labels_schema = config.schema.subschema(whole)
        self._item_reader = JsonReader(self._labels_schema, config.fields, cap)

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        keys = list(prompts)
        schemas = {}
        readers = {}
        earlier = self._example_turns()
        inside = [] if self._path else self._config.fields[0].path.split(".")
        requests = []
        for start in range(0, len(keys), self._size):
            ids = tuple(keys[start : start + self._size])
            if len(ids) not in schemas:
                keyed = closed_object({str(n + 1): self._item_schema for n in range(len(ids))})
                schemas[len(ids)] = self._config.schema.subschema(keyed).document
                paths = ([key, *inside] for key in keyed["required"])
                readers[len(ids)] = self._config.confidence_reader(paths)
            text = _pack([prompts[key] for key in ids])
            requests.append(
                Request(
                    ids,
                    self._rubric,
                    text,
                    schemas[len(ids)],
                    self.decoding,
                    opening=len(_FIRST_TAG) + opening,
                    earlier=earlier,
                    confidence=readers[len(ids)],
                    told_schema=self._told_schema,
                )
            )
        return requests

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        if (whole := self._pack_reader.read(answer)).outcome != "valid":
            return [whole] * len(answer.items)
        return [self._item_reader.read_value(value) for value in self.values(answer)]

    def cause(self, answer: Answer, outcome: str) -> str:
        if self._pack_reader.read(answer).outcome != "valid":
            return self._pack_reader.cause(answer, outcome)
        answers = self.values(answer)
        if None in answers:
            return "it has no answer for an item"
        return next(filter(None, map(self._labels_schema.violation, answers)), "")

    def values(self, answer: Answer) -> list[Any]:
        """Return each item's answer as `label-only` would give it, or None for a missing key."""
        keyed = parse_answer(answer.text)
        return [
            nested_under(self._path, keyed[key]) if key in keyed else None
            for key in map(str, range(1, len(answer.items) + 1))
        ]

    def code(self) -> ShapeCode:
        value = "json.loads(answer)[key]"
        for name in reversed(self._path):
            value = f"{{{name!r}: {value}}}"
        return ShapeCode(
            f"[{value} for key in keys]",
            message=f'"\\n".join(map({_ITEM_FORMAT!r}.format, keys, prompts))',
            schema='SCHEMA | {"properties": dict.fromkeys(keys, SCHEMA["properties"]["1"]), '
            '"required": keys}',
        )

    def _example_turns(self) -> tuple[tuple[str, str], ...]:
        """Return the task's examples as one packed prompt and its answer, if there are any."""
        if not (examples := self._config.examples):
            return ()
        keyed = {}
        for number, example in enumerate(examples, 1):
            value = self._config.labels_of(example.answer)
            for name in self._path:
                value = value.get(name)
            keyed[str(number)] = value
        return ((_pack([example.prompt for example in examples]), as_json(keyed)),)
