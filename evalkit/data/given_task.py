"""A task that needs no editing: made from a list of labels, or from the user's own request."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from evalkit.data.items import Item, Origin, items_digest
from evalkit.data.label_list import LabelList
from evalkit.data.panel import LoadedPanel, fields_by_id
from evalkit.errors import InputError
from evalkit.task.fields import field_of
from evalkit.task.label_text import label_text
from evalkit.task.prompts import placeholder, tokens_needed
from evalkit.task.properties import properties_of
from evalkit.task.schema import Schema
from evalkit.task.shapes.config import closed_object
from evalkit.task.task import Task
from evalkit.task.variant import TaskVariant
from evalkit.task.written import Body, task_of

USUAL_INSTRUCTION = "Classify the user's text."
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_LARGEST_CONTEXT = 8192  # a server may reserve it for each slot, so one huge row does not set it
_A_SLOT_FOR_THE_TEXT = re.compile(r"\{\{.*\}\}|\{\s*(text|input|row|item)?\s*\}")


@dataclass(frozen=True)
class GivenTask:
    """A task with its schema, as yet without items."""

    task: Task
    schema: Schema

    @classmethod
    def of_labels(
        cls,
        labels: Mapping[str, LabelList],
        prompt: str | None,
        fields: list[str],
        label_path: str | None = None,
    ) -> "GivenTask":
        """Make the task that asks for one label of each list. `prompt` opens its rubric."""
        if prompt and (slot := _A_SLOT_FOR_THE_TEXT.search(prompt)):
            raise InputError(
                f"--prompt is the instruction, and each row follows it as a message of its own: "
                f"leave out {slot[0]}"
            )
        demands = [
            f'whose "{name}" is exactly one of these:\n'
            + "".join(f"- {label_text(one)}{text and ': '}{text}\n" for one, text in listed.items())
            for name, listed in labels.items()
        ]
        instruction = (prompt or "").strip() or USUAL_INSTRUCTION
        rubric = f"{instruction}\n\nAnswer with one JSON object {'and '.join(demands)}"
        task = Task(
            rubric=rubric, template=template_for(fields), label=label_path or next(iter(labels))
        )
        return cls(task, label_schema(labels))

    @classmethod
    def of_request(
        cls, body: Body, where: str, schema: Schema | None = None, label_path: str | None = None
    ) -> "GivenTask":
        """Make the task that sends a request as it is written. `schema` is for one without."""
        task, document = task_of(body, where)
        if document is not None and schema:
            raise InputError(f"{where} has a schema of its own: leave out --labels and --schema")
        if (schema := schema if document is None else Schema(document, where)) is None:
            raise InputError(
                f"{where} has no JSON schema in its response_format, so its answers cannot be "
                'read: if they are like {"label": "spam"}, give --labels; or else freeze it with '
                "--schema"
            )
        found = [p for p in properties_of(schema, "label") if "properties" not in p.part]
        paths = [
            p.path
            for p in sorted(found, key=lambda p: (p.path != "label", not field_of(schema, p)[1]))
        ]
        return cls(
            msgspec.structs.replace(task, label=label_path or next(iter(paths), "label")), schema
        )

    def with_room_for(self, texts: Iterable[str]) -> "GivenTask":
        """Return it with a context that holds the longest of these texts, within a limit."""
        task = self.task
        rubric = task.rubric + (task.request or "")
        needed = math.ceil(tokens_needed(rubric, texts, task.max_tokens) / 1024) * 1024
        for_any_row = math.ceil(tokens_needed(rubric, [""], task.max_tokens + 1024) / 1024) * 1024
        context = max(task.context, for_any_row, min(needed, _LARGEST_CONTEXT))
        return replace(self, task=msgspec.structs.replace(task, context=context))

    def panel_of(self, items: list[Item]) -> LoadedPanel:
        """Return a panel in memory, of items without reference labels."""
        origin = Origin(
            digest=items_digest(items),
            source="",
            seed=0,
            sampling="all",
            items=len(items),
            labels={},
            strata={},
            skipped={},
            source_cells=[],
        )
        variant = TaskVariant.rendered(self.task, self.schema, fields_by_id(items), "the task")
        return LoadedPanel(Path("panel"), items, origin, variant, drawn=True)


def label_schema(labels: Mapping[str, LabelList]) -> Schema:
    """Return the schema of an answer that has one label of each list, and nothing else."""
    properties = {}
    for name, listed in labels.items():
        types = sorted({_JSON_TYPES[type(label)] for label in listed})
        properties[name] = {"type": types if len(types) > 1 else types[0], "enum": list(listed)}
    return Schema(closed_object(properties), "--labels")


def template_for(fields: list[str]) -> str:
    """Return a prompt template that shows each field, under its name if there are several."""
    if len(fields) == 1:
        return f"{placeholder(fields[0])}\n"
    # A brace in a column's name would open template syntax.
    return "\n".join(f"{re.sub('[{}]', '', name)}:\n{placeholder(name)}\n" for name in fields)
