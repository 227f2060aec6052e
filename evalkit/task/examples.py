"""A task's few-shot examples, rendered as its items are."""

from typing import Any

import msgspec

from evalkit.errors import InputError
from evalkit.task.label_text import label_text
from evalkit.task.prompts import render_prompts
from evalkit.task.schema import Schema, parse_answer
from evalkit.task.task import Task
from evalkit.text import one_line


class Example(msgspec.Struct, frozen=True):
    """A few-shot example: a rendered user message, and the answer to it."""

    prompt: str
    answer: Any


def rendered_examples(task: Task, schema: Schema, where: object) -> list[Example]:
    """Render the task's examples with its template, and check their answers against the schema."""
    examples = []
    for number, written in enumerate(task.examples, 1):
        place = f"{where}, example {number}"
        # Under `fields`, for items that have a field named answer themselves.
        values = written["fields"] if isinstance(written.get("fields"), dict) else written
        fields = {name: label_text(value) for name, value in values.items()}
        if "answer" not in written:
            raise InputError(f"{place} needs the item's text columns, and an `answer`")
        answer = written["answer"]
        try:
            answer = parse_answer(answer) if isinstance(answer, str) else answer
        except ValueError:
            raise InputError(
                f'{place}: write its answer as a table, like {{ label = "…" }}'
            ) from None
        if not schema.accepts(answer):
            raise InputError(
                f"{place} breaks the schema: {one_line(schema.violation(answer), 200)}"
            )
        examples.append(Example(render_prompts(task.template, {"": fields}, place)[""], answer))
    return examples
