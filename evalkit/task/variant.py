"""A variant: a named task. It turns items into requests, and an answer into a result for each."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import msgspec

from evalkit.task.answers import Answer, ParsedAnswer, without_text
from evalkit.task.decode import DecodeVariant
from evalkit.task.examples import Example, rendered_examples
from evalkit.task.fields import Field, fields_of
from evalkit.task.label_text import label_text
from evalkit.task.prompts import render_prompts, shared_opening
from evalkit.task.properties import properties_of
from evalkit.task.request import Request
from evalkit.task.schema import Schema, parse_answer
from evalkit.task.shapes import MAX_PACK_SIZE, Shape, shape_named
from evalkit.task.shapes.config import OutputConstraint, ShapeConfig
from evalkit.task.task import SCHEMA_FILE, Task

DEFAULT_VARIANT = "default"


@dataclass(frozen=True, eq=False)
class TaskVariant:
    """Making one raises Unfit if the task cannot take its shape."""

    name: str
    task: Task
    schema: Schema
    prompts: dict[str, str]  # each item's user message by its id, in the panel's order
    examples: list[Example]
    form: OutputConstraint | None = None  # once it is meant for one backend

    def __post_init__(self) -> None:
        _ = self.shape

    @classmethod
    def rendered(
        cls,
        task: Task,
        schema: Schema,
        items: Mapping[str, dict[str, str]],
        where: object,
        name: str = DEFAULT_VARIANT,
    ) -> "TaskVariant":
        """From each item's fields by its id."""
        prompts = render_prompts(task.template, items, where)
        # Where the schema lay makes no difference to a request.
        normalized = msgspec.structs.replace(task, schema=SCHEMA_FILE)
        return cls(name, normalized, schema, prompts, rendered_examples(task, schema, where))

    @cached_property
    def fields(self) -> list[Field]:
        return fields_of(self.schema, self.task.label)

    @cached_property
    def gives(self) -> list[str]:
        """The dotted path of each value in an answer."""
        fields = [field.path for field in self.fields]
        if self.task.shape != "default":
            return fields
        paths = [found.path for found in properties_of(self.schema, self.task.label)]
        paths += [path for path in fields if path not in paths]
        return [path for path in paths if not any(other.startswith(f"{path}.") for other in paths)]

    def lacks_of(self, other: "TaskVariant") -> list[str]:
        return [path for path in other.gives if path not in self.gives]

    @cached_property
    def shape(self) -> Shape:
        config = ShapeConfig(
            self.task,
            self.schema,
            self.fields,
            self.examples,
            self.prompts,
            self.form or OutputConstraint(),
        )
        return shape_named(self.task.shape)(config)

    def constrained(self, form: OutputConstraint | None) -> "TaskVariant":
        return self if form is None else replace(self, form=form)

    def shaped(self, shape: str) -> "TaskVariant":
        return replace(self, task=msgspec.structs.replace(self.task, shape=shape), form=None)

    @property
    def context(self) -> int:
        return self.shape.decoding.context

    @cached_property
    def pack_size(self) -> int:
        """How many items a request holds, where there are enough."""
        return len(
            self.shape.requests(dict.fromkeys(map(str, range(MAX_PACK_SIZE)), ""), 0)[0].items
        )

    @property
    def items_a_request(self) -> int:
        return min(self.pack_size, len(self.prompts))

    @property
    def thinks(self) -> bool:
        return bool(self.task.thinking)

    @cached_property
    def requests_digest(self) -> str:
        """SHA-256 of all that is asked of a server. The schema's property order counts."""
        task = self.task
        settings = [task.temperature, task.seed, task.max_tokens, task.context, task.thinking]
        digest = hashlib.sha256(msgspec.json.encode([task.rubric, self.schema.document, settings]))
        for item in self.prompts.items():
            digest.update(msgspec.json.encode(item))
        if self.examples or task.shape != "default":
            digest.update(msgspec.json.encode([task.shape, self.examples]))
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

    @cached_property
    def _opening(self) -> int:
        return shared_opening(self.task.template, self.prompts.values())

    def requests(self, ids: Iterable[str]) -> list[Request]:
        return self.shape.requests({key: self.prompts[key] for key in ids}, self._opening)

    @property
    def first_request(self) -> Request:
        return self.requests(islice(self.prompts, self.pack_size))[0]

    @property
    def shortest_request(self) -> Request:
        return self.requests([min(self.prompts, key=lambda key: len(self.prompts[key]))])[0]

    def shuffled(self, seed: int, round_number: int) -> list[Request]:
        """Every item, in an order that is the same for every backend and differs by round."""
        salt = f"{seed}:{round_number}:"
        return self.requests(
            sorted(self.prompts, key=lambda key: hashlib.sha256((salt + key).encode()).digest())
        )

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        """One reading for each of the answer's items."""
        if parsed := without_text(answer):
            return [parsed] * len(answer.items)
        return self.shape.read(answer)

    def rationale(self, valid: Answer) -> str | None:
        """Or the whole answer, where it holds more than labels under another name."""
        if self.task.shape != "default" or not isinstance(value := parse_answer(valid.text), dict):
            return None
        if isinstance(rationale := value.get("rationale"), str):
            return label_text(rationale) or None
        has_more = value.keys() - {field.path.partition(".")[0] for field in self.fields}
        return label_text(valid.text) if has_more else None

    def cause(self, answer: Answer, outcome: str) -> str:
        """Why an item has no valid answer, in a few words."""
        if answer.error:
            return answer.error
        if outcome == "refused":
            return answer.refusal or "a content filter stopped it"
        return self.shape.cause(answer, outcome)


Variant = TaskVariant | DecodeVariant
