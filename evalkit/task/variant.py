"""A variant: a named task. Its shape turns items into requests, and responses into labels."""

import copy
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Protocol

import msgspec

from evalkit.errors import InputError, suggest
from evalkit.task.answers import (
    Answer,
    Field,
    ParsedAnswer,
    failure_or_refusal,
    fields_of,
    label_key,
    label_text,
)
from evalkit.task.confidence import why_no_confidence
from evalkit.task.decode import DecodeVariant
from evalkit.task.request import Request
from evalkit.task.schema import Schema, parse_answer, properties_of, unfenced
from evalkit.task.shapes.bare import Letter, Prefilled
from evalkit.task.shapes.config import (
    OutputConstraint,
    ShapeCode,
    ShapeConfig,
    UnsupportedShape,
    closed_object,
)
from evalkit.task.shapes.decision import Decision
from evalkit.task.shapes.json import Default, Packed, StopEarly, label_only
from evalkit.task.shuffling import in_another_order, shuffled_fields
from evalkit.task.task import (
    SCHEMA_FILE,
    Decoding,
    Example,
    Task,
    render_prompts,
    rendered_examples,
    shared_prefix_length,
)
from evalkit.text import listed

MAX_PACK_SIZE = 100

DEFAULT_VARIANT = "default"
STOP_EARLY = "stop-early"
DECISION = "decision"
SHUFFLED = "shuffled"
SHORTER_SHAPES = (STOP_EARLY, "label-only", "prefilled", "letter", "packed-4", DECISION)
# Properties of an answer that a shape may drop without the user's consent.
EXPLANATION_KEYS = ("rationale", "reasoning", "explanation", "justification")


class Shape(Protocol):
    """A way to build the requests for a task and to parse their answers."""

    decoding: Decoding
    needs_a_constraint: bool  # its requests depend on the backend's OutputConstraint

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        """Return the requests for these items, in order.

        `opening` is the length of the prefix that all the prompts share.
        """

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        """Parse an answered request into one result for each of its items."""

    def values(self, answer: Answer) -> Sequence[Any]:
        """Return each item's answer, laid out as in the task's schema. Some item must be valid."""

    def cause(self, answer: Answer, outcome: str) -> str:
        """Say in a few words why an item of the answer is not valid."""

    def code(self) -> ShapeCode:
        """Return the code that an exported program needs to ask and parse in the same way."""


SHAPES: dict[str, Callable[[ShapeConfig], Shape]] = {
    "default": Default,
    STOP_EARLY: StopEarly,
    "label-only": label_only,
    "prefilled": Prefilled,
    "letter": Letter,
    DECISION: Decision,
    SHUFFLED: Default,  # each pass has a copy of the task, from `in_another_order`
}


def shape_factory(name: str) -> Callable[[ShapeConfig], Shape]:
    """Return the factory for a shape's name, such as "letter" or "packed-4"."""
    if packed := re.fullmatch(r"packed-([0-9]{1,9})", name):
        if not 2 <= (size := int(packed[1])) <= MAX_PACK_SIZE:
            raise InputError(f"a pack holds from 2 to {MAX_PACK_SIZE} items, not {size}")
        return partial(Packed, size=size)
    if name not in SHAPES:
        raise InputError(f"unknown shape {name!r}; {suggest(name, [*SHAPES, 'packed-4'])}")
    return SHAPES[name]


@dataclass(frozen=True, eq=False)
class TaskVariant:
    """A named task with its items rendered into prompts.

    Creating one raises UnsupportedShape if the task cannot take its shape.
    """

    name: str
    task: Task
    schema: Schema
    prompts: dict[str, str]  # each item's user message by its id, in the panel's order
    examples: list[Example]
    form: OutputConstraint | None = None  # set once the variant is prepared for one backend
    reads_fences: bool = False  # a job reads JSON in a fence or after thinking; a race does not

    def __post_init__(self) -> None:
        _ = self.shape  # building it checks that the task can take it
        if self.is_a_test and not shuffled_fields(self.fields):
            raise UnsupportedShape("the schema lists no labels to put in another order")
        if self.gives_confidence and (reason := why_no_confidence(self.fields[0])):
            raise UnsupportedShape(reason)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the fields, and none of the cached readers, for a worker."""
        return TaskVariant, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @classmethod
    def rendered(
        cls,
        task: Task,
        schema: Schema,
        items: Mapping[str, dict[str, str]],
        where: object,
        name: str = DEFAULT_VARIANT,
    ) -> "TaskVariant":
        """Make a variant by rendering the task over the items, given as fields by item id."""
        prompts = render_prompts(task.template, items, where)
        # The schema's path makes no difference to a request.
        normalized = msgspec.structs.replace(task, schema=SCHEMA_FILE)
        return cls(name, normalized, schema, prompts, rendered_examples(task, schema, where))

    @cached_property
    def fields(self) -> list[Field]:
        """Return the label fields of an answer, with the task's label first."""
        return fields_of(self.schema, self.task.label)

    @property
    def shape_name(self) -> str:
        """The task's shape, unless its backend only decides."""
        return DECISION if self.form and self.form.route else self.task.shape

    @property
    def decides(self) -> bool:
        """Whether it is asked of a decision route."""
        return self.shape_name == DECISION

    @property
    def gives_whole_answers(self) -> bool:
        """Whether its answers have all of the schema's properties."""
        return self.shape_name in ("default", SHUFFLED)

    @property
    def is_a_test(self) -> bool:
        """Whether it only shows how labels depend on their order, and so labels no queue."""
        return self.task.shape == SHUFFLED

    @cached_property
    def answer_paths(self) -> list[str]:
        """Return the dotted path of each value that an answer holds."""
        fields = [field.path for field in self.fields]
        if not self.gives_whole_answers:
            return fields
        paths = [found.path for found in properties_of(self.schema, self.task.label)]
        paths += [path for path in fields if path not in paths]
        return [path for path in paths if not any(other.startswith(f"{path}.") for other in paths)]

    def paths_missing_from(self, other: "TaskVariant") -> list[str]:
        """Return the paths that the other variant's answers have and this one's lack."""
        return [path for path in other.answer_paths if path not in self.answer_paths]

    @cached_property
    def shape(self) -> Shape:
        """Return the shape that builds this variant's requests and parses its answers."""
        config = ShapeConfig(
            self.task,
            self.schema,
            self.fields,
            self.examples,
            self.prompts,
            self.form or OutputConstraint(),
        )
        return shape_factory(self.shape_name)(config)

    def on(self, items: Mapping[str, dict[str, str]], where: object) -> "TaskVariant":
        """Return this variant with the prompts of other items, given as fields by item id."""
        return replace(self, prompts=render_prompts(self.task.template, items, where))

    def constrained(self, form: OutputConstraint | None) -> "TaskVariant":
        """Return this variant with one backend's output constraint, if one is given."""
        return self if form is None else replace(self, form=form)

    def shaped(self, shape: str) -> "TaskVariant":
        """Return a copy with another shape and no output constraint."""
        return replace(self, task=msgspec.structs.replace(self.task, shape=shape), form=None)

    def for_recorded(self, *, has_replies: bool) -> "TaskVariant":
        """Return the variant that reads answers made elsewhere: whole ones, or the label alone."""
        plain = self.with_confidence(False).shaped("default")
        if has_replies:
            return plain
        label = self.fields[0]
        part: dict[str, Any] = {} if label.values is None else {"enum": list(label.values)}
        if label.is_set:
            part = {"type": "array", "items": part}
        for name in reversed(label.path.split(".")):
            part = closed_object({name: part})
        return replace(plain, schema=Schema(part, "the label's schema"), examples=[])

    @property
    def gives_confidence(self) -> bool:
        """Whether each label comes with its confidence."""
        return bool(self.task.confidence)

    def with_confidence(self, is_wanted: bool) -> "TaskVariant":
        """Return this variant with a confidence for each label, or without."""
        if is_wanted == self.gives_confidence:
            return self
        task = msgspec.structs.replace(self.task, confidence=is_wanted or msgspec.UNSET)
        return replace(self, task=task)

    @property
    def context(self) -> int:
        """Return the context length in tokens that the requests ask for."""
        return self.shape.decoding.context

    @cached_property
    def pack_size(self) -> int:
        """Return how many items a full request holds."""
        return len(self._empty_requests(MAX_PACK_SIZE)[0].items)

    def empty_request(self) -> Request:
        """Return a full request whose items have no text."""
        (request,) = self._empty_requests(self.pack_size)
        return request

    def _empty_requests(self, items: int) -> list[Request]:
        return self.shape.requests(dict.fromkeys(map(str, range(items)), ""), 0)

    def for_probes(self) -> "TaskVariant":
        """Return the variant without confidence, and in the default shape unless it decides."""
        probing = self if self.decides else self.shaped("default")
        return probing.with_confidence(False)

    @property
    def items_per_request(self) -> int:
        """Return the pack size, or the number of items if that is smaller."""
        return min(self.pack_size, len(self.prompts))

    @property
    def thinks(self) -> bool:
        """Return whether the task turns the model's thinking on."""
        return bool(self.task.thinking)

    @cached_property
    def requests_digest(self) -> str:
        """Return the SHA-256 of all that a server is asked, including the property order."""
        task = self.task
        settings = [task.temperature, task.seed, task.max_tokens, task.context, task.thinking]
        digest = hashlib.sha256(msgspec.json.encode([task.rubric, self.schema.document, settings]))
        for item in self.prompts.items():
            digest.update(msgspec.json.encode(item))
        if self.examples or task.shape != "default":
            digest.update(msgspec.json.encode([task.shape, self.examples]))
        if task.sampler or task.request:
            digest.update(msgspec.json.encode([task.sampler, task.request or ""]))
        if self.gives_confidence:
            digest.update(b"confidence")
        return digest.hexdigest()

    def has_task_and_schema(self, task: Task, schema: Schema) -> bool:
        """Return whether this variant has the given task and schema.

        Prompts are not compared, because a template may render differently each time.
        """
        same_task = msgspec.structs.replace(task, schema=SCHEMA_FILE) == self.task
        return same_task and schema.is_same(self.schema)

    def has_same_requests(self, other: "TaskVariant") -> bool:
        """Return whether two variants are equal, taking templates with equal prompts as equal."""
        template = self.task.template
        respelled = msgspec.structs.replace(other.task, template=template)
        same_prompts = other.task.template == template or other.prompts == self.prompts
        return same_prompts and self.has_task_and_schema(respelled, other.schema)

    def has_labels_of(self, other: "TaskVariant") -> bool:
        """Return whether it is the other variant stopped early, and so gives the same labels."""
        is_stopped = self.task.shape == STOP_EARLY and other.task.shape == "default"
        return is_stopped and self.shaped("default").has_same_requests(other)

    def texts(self) -> Iterator[str]:
        """Yield the texts that a model is given: the rubric, the schema and each prompt."""
        yield self.task.rubric
        yield self.task.request or ""
        yield json.dumps(self.schema.document, ensure_ascii=False)
        yield from self.prompts.values()

    @cached_property
    def _shared_prefix_length(self) -> int:
        return shared_prefix_length(self.task.template, self.prompts.values())

    def requests(self, ids: Iterable[str]) -> list[Request]:
        """Return the requests for the items with these ids, in order."""
        return self.shape.requests(
            {key: self.prompts[key] for key in ids}, self._shared_prefix_length
        )

    @property
    def first_request(self) -> Request:
        """Return the request for the panel's first item, or its first pack of items."""
        return self.requests(islice(self.prompts, self.pack_size))[0]

    def items_in_pass(self, concurrency: int) -> int:
        """Return how many items a pass scores: all of them, at any concurrency."""
        return len(self.prompts)

    def unscored_requests(self, seed: int, first_items: int | None) -> list[Request]:
        """Return requests to warm up and check a server with: of the first items, or of all."""
        if first_items:
            return self.requests(islice(self.prompts, first_items))
        return self.shuffled(seed, 0)

    def shuffled(self, seed: int, round_number: int, *, same_packs: bool = False) -> list[Request]:
        """Return requests for all items, in an order that depends only on the seed and round.

        With `same_packs`, the items are packed in their own order, and the packs are shuffled.
        """

        def rank(key: str) -> bytes:
            return hashlib.sha256(f"{seed}:{round_number}:{key}".encode()).digest()

        if self.is_a_test and round_number:
            rubric, schema = in_another_order(self.task, self.schema, seed, round_number)
            task = msgspec.structs.replace(self.task, rubric=rubric, shape="default")
            return replace(self, task=task, schema=schema).shuffled(seed, round_number)
        if same_packs:
            return sorted(self.requests(self.prompts), key=lambda request: rank(request.items[0]))
        return self.requests(sorted(self.prompts, key=rank))

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        """Parse a response into one result for each of its items."""
        if parsed := failure_or_refusal(answer):
            return [parsed] * len(answer.items)
        return self.shape.read(self._unwrapped(answer))

    def values(self, answer: Answer) -> Sequence[Any]:
        """Return each item's answer, laid out as in the task's schema. Some item must be valid."""
        return self.shape.values(self._unwrapped(answer))

    def _unwrapped(self, answer: Answer) -> Answer:
        """Return the answer without its thinking and code fence, if this variant reads those."""
        if self.reads_fences and (text := unfenced(answer.text)) != answer.text:
            answer = copy.copy(answer)
            answer.text = text
        return answer

    def rationale(self, valid: Answer) -> str | None:
        """Return a valid answer's rationale, or None if it has none.

        An answer that holds more than labels, but has no `rationale`, is returned whole.
        """
        if not self.gives_whole_answers or not isinstance(value := parse_answer(valid.text), dict):
            return None
        if isinstance(rationale := value.get("rationale"), str):
            return label_text(rationale) or None
        has_more = value.keys() - {field.path.partition(".")[0] for field in self.fields}
        return label_text(valid.text) if has_more else None

    def cause(self, answer: Answer, outcome: str) -> str:
        """Say in a few words why an item has no valid answer."""
        if answer.error:
            return answer.error
        if outcome == "refused":
            return answer.refusal or "a content filter stopped it"
        return self.shape.cause(self._unwrapped(answer), outcome)


Variant = TaskVariant | DecodeVariant


def exact_variants(variants: Mapping[str, Variant]) -> list[str]:
    """Name the variants that give the default one's labels by construction."""
    default = variants.get(DEFAULT_VARIANT)
    return [
        name
        for name, variant in variants.items()
        if isinstance(variant, TaskVariant) and isinstance(default, TaskVariant)
        if variant.has_labels_of(default)
    ]


def shapes_to_try(default: TaskVariant) -> tuple[list[str], dict[str, str]]:
    """Return the shapes that a search tries where none is named, and why any is left out.

    A shape gives only the labels, so none is tried where the user needs another property.
    """
    if default.decides:
        return [], {}
    labels = [field.path for field in default.fields]
    dropped = [path for path in default.answer_paths if path not in labels]
    if needed := [
        path for path in dropped if path.rpartition(".")[2].lower() not in EXPLANATION_KEYS
    ]:
        why = f"its answers would have no {listed(needed)}. To accept that, name it with --variant"
        return [], dict.fromkeys(SHORTER_SHAPES, why)
    return [s for s in SHORTER_SHAPES if dropped or s not in (STOP_EARLY, "label-only")], {}


def example_items(variants: Iterable[Variant]) -> list[str]:
    """Return the ids of the items that any variant also shows as an example, with its answer."""
    found: dict[str, None] = {}
    for variant in variants:
        if isinstance(variant, TaskVariant) and variant.examples:
            shown = {label_key(example.prompt) for example in variant.examples}
            found |= {
                key: None for key, text in variant.prompts.items() if label_key(text) in shown
            }
    return list(found)
