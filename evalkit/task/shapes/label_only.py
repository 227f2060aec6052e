"""The same prompt, with the schema cut down to its fields."""

from dataclasses import replace

from evalkit.task.examples import Example
from evalkit.task.shapes.brief import Brief
from evalkit.task.shapes.default import Default


def label_only(brief: Brief) -> Default:
    schema = brief.schema.standing_alone(brief.cut_down())
    examples = [Example(one.prompt, brief.labels_of(one.answer)) for one in brief.examples]
    return Default(replace(brief, schema=schema, examples=examples))
