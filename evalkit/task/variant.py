"""A variant: a named task. It turns items into requests, and an answer into a result for each."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import msgspec

from evalkit.errors import InputError, suggest
from evalkit.task.answers import Answer, Reading, without_text
from evalkit.task.decode import DecodeVariant
from evalkit.task.prompts import render_prompts, shared_opening
from evalkit.task.request import Request
from evalkit.task.schema import Schema
from evalkit.task.shapes import SHAPES
from evalkit.task.task import SCHEMA_FILE, Task

DEFAULT_VARIANT = "default"


class TaskVariant:
    def __init__(self, name: str, task: Task, schema: Schema, prompts: dict[str, str]) -> None:
        """`prompts` has each item's user message by its id, in the panel's order."""
        if task.shape not in SHAPES:
            raise InputError(f"unknown shape {task.shape!r}; {suggest(task.shape, SHAPES)}")
        self.name = name
        # Where the schema lay makes no difference to a request.
        self.task = msgspec.structs.replace(task, schema=SCHEMA_FILE)
        self.schema = schema
        self.prompts = prompts
        self.label_choices = schema.label_choices(task.label)
        self._opening = shared_opening(task.template, prompts.values())
        self._shape = SHAPES[task.shape](self.task, schema)

    @classmethod
    def rendered(
        cls, task: Task, schema: Schema, items: Mapping[str, dict[str, str]], where: object
    ) -> "TaskVariant":
        """A panel's own variant, from each item's fields by its id."""
        return cls(DEFAULT_VARIANT, task, schema, render_prompts(task.template, items, where))

    @property
    def context(self) -> int:
        return self.task.context

    @property
    def thinks(self) -> bool:
        return self.task.thinking

    @cached_property
    def requests_digest(self) -> str:
        """SHA-256 of all that is asked of a server. The schema's property order counts."""
        task = self.task
        settings = [task.temperature, task.seed, task.max_tokens, task.context, task.thinking]
        digest = hashlib.sha256(msgspec.json.encode([task.rubric, self.schema.document, settings]))
        for item in self.prompts.items():
            digest.update(msgspec.json.encode(item))
        return digest.hexdigest()

    def is_written_as(self, task: Task, schema: Schema) -> bool:
        """Whether this is its task and schema. A template may render otherwise each time."""
        same_task = msgspec.structs.replace(task, schema=SCHEMA_FILE) == self.task
        return same_task and schema.is_same(self.schema)

    def asks_as(self, other: "TaskVariant") -> bool:
        """Whether it is written as the other is, or only its template's spelling differs."""
        template = self.task.template
        respelled = msgspec.structs.replace(other.task, template=template)
        same_prompts = other.task.template == template or other.prompts == self.prompts
        return same_prompts and self.is_written_as(respelled, other.schema)

    def texts(self) -> Iterator[str]:
        """All the words that a model is shown or held to."""
        yield self.task.rubric
        yield json.dumps(self.schema.document, ensure_ascii=False)
        yield from self.prompts.values()

    def requests(self, ids: Iterable[str]) -> list[Request]:
        return self._shape.requests({key: self.prompts[key] for key in ids}, self._opening)

    def shuffled(self, seed: int, round_number: int) -> list[Request]:
        """Every item, in an order that is the same for every backend and differs by round."""
        salt = f"{seed}:{round_number}:"
        return self.requests(
            sorted(self.prompts, key=lambda key: hashlib.sha256((salt + key).encode()).digest())
        )

    def read(self, answer: Answer) -> Sequence[Reading]:
        """One reading for each of the answer's items."""
        if reading := without_text(answer):
            return [reading] * len(answer.items)
        return self._shape.read(answer)

    def cause(self, answer: Answer, outcome: str) -> str:
        """Why an item has no valid answer, in a few words."""
        if answer.error:
            return answer.error
        if outcome == "refused":
            return answer.refusal or "a content filter stopped it"
        return self._shape.cause(answer, outcome)


Variant = TaskVariant | DecodeVariant
