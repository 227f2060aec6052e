"""The starter task and schema of a new panel, which work unedited and are meant to be edited."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from inspect import cleandoc
from typing import Any

import tomli_w

from evalkit import files
from evalkit.data.given_task import USUAL_INSTRUCTION, GivenTask, template_for
from evalkit.data.items import Item, LabelColumn
from evalkit.errors import InputError
from evalkit.task.fields import Field, field_of
from evalkit.task.prompts import tokens_needed
from evalkit.task.properties import Property, properties_of
from evalkit.task.schema import Schema
from evalkit.task.shapes.config import closed_object
from evalkit.task.task import SCHEMA_FILE, Decoding, task_text

_FINGERPRINT = "# While this file is unedited, freezing again refreshes it. Fingerprint: "
_GIVEN = "# While this file is unedited, other --labels or requests replace it. Fingerprint: "
_RATIONALE_CHARS = 200
_MAX_MEMBERS = 20
_MAX_DEPTH = 5  # a type may refer to itself
_BRANCHES = ("allOf", "anyOf", "oneOf")

_TASK = """\
# What each item is asked. Edit freely: `evalkit freeze` never overwrites an edited task.
{stamp}
# The system message. Say here what each label means, as your own pipeline does. Most servers do
# not show the schema to the model, so keep describing the answer's fields too.
{rubric}
# The user message, a Jinja template over the item's fields.
{template}
# The answer's JSON Schema, relative to this file, and the dotted path of the label in an answer.
{answer}
temperature = {decoding.temperature}
seed = {decoding.seed}
max_tokens = {decoding.max_tokens}  # an answer that reaches this cap counts as truncated
context = {context}  # tokens for the rubric, the longest item and the answer
thinking = false

"""


def property_names(columns: Sequence[LabelColumn]) -> list[str]:
    """Return the name of the answer's property for each label column."""
    if len(columns) < 2:
        return ["label"]
    names = [column.name.replace(".", "_") for column in columns]  # a dot would make it a path
    if len({*names, "rationale"}) <= len(names):
        raise InputError("the --label columns need different names, and none may be rationale")
    return names


def starter_schema(columns: Sequence[LabelColumn], *, bounded: bool = True) -> dict[str, Any]:
    """Return a schema with a property for each label column, and a rationale.

    `bounded` limits the rationale's length, since a small model otherwise writes up to the output
    cap. Release 1 wrote the schema without that limit.
    """
    properties: dict[str, Any] = {}
    for name, column in zip(property_names(columns), columns, strict=True):
        # A list of one label would make every answer right.
        label = {"type": "string"} | ({"enum": column.labels} if column.labels[1:] else {})
        # uniqueItems troubles every engine, so the length is what ends a loop.
        many = {"type": "array", "items": label, "maxItems": min(len(column.labels), _MAX_MEMBERS)}
        properties[name] = many if column.is_set else label
    bound = {"maxLength": _RATIONALE_CHARS} if bounded else {}
    return closed_object(properties | {"rationale": {"type": "string"} | bound})


def starter_task(items: Sequence[Item], schema: Schema, label_path: str) -> str:
    """Return the text of a starter task.toml, ending in a fingerprint that reveals edits."""
    decoding = Decoding()
    rubric = _rubric(schema, label_path)
    template = template_for(list(items[0].fields))
    texts = (template + "".join(item.fields.values()) for item in items)
    needed = tokens_needed(rubric, texts, decoding.max_tokens)
    body = _TASK.format(
        stamp=tomli_w.dumps(files.stamp("task")),
        rubric=tomli_w.dumps({"rubric": rubric}, multiline_strings=True),
        template=tomli_w.dumps({"template": template}, multiline_strings=True),
        answer=tomli_w.dumps({"schema": SCHEMA_FILE, "label": label_path}),
        decoding=decoding,
        context=max(decoding.context, math.ceil(needed / 1024) * 1024),
    )
    return _with_fingerprint(body)


def given_task_text(given: GivenTask) -> str:
    """Return the task.toml of a given task. Its last line reveals an edit of it or its schema."""
    return _with_given_fingerprint(task_text(given.task) + "\n", given.schema.document)


def is_as_given(text: str, schema: Any) -> bool:
    """Return whether a task and its schema were given by options, and not edited since."""
    return text == _with_given_fingerprint(text.rpartition(_GIVEN)[0], schema)


def _with_given_fingerprint(body: str, schema: Any) -> str:
    return (
        f"{body}{_GIVEN}{hashlib.sha256((body + json.dumps(schema)).encode()).hexdigest()[:12]}\n"
    )


def is_unedited(text: str) -> bool:
    """Return whether a task's text still matches its fingerprint."""
    return text == _with_fingerprint(text.rpartition(_FINGERPRINT)[0])


def _with_fingerprint(body: str) -> str:
    """Append a hash of the starter task's text, so that a later edit can be detected."""
    return f"{body}{_FINGERPRINT}{hashlib.sha256(body.encode()).hexdigest()[:12]}\n"


def _rubric(schema: Schema, label_path: str) -> str:
    """Return a starter rubric that describes each property of the schema and lists the labels."""
    root = schema.resolved(schema.document)
    instruction = cleandoc(str(root.get("description", ""))) or USUAL_INSTRUCTION
    lines = [instruction, "", "Answer with one JSON object that has these fields:"]
    for found in properties_of(schema, label_path):
        field, _ = field_of(schema, found)
        indent = "  " * found.path.count(".")
        name = found.path.rpartition(".")[2]
        said = dict.fromkeys(_descriptions(schema, found.declared))
        description = "".join(f"{text.rstrip('.')}; " for text in said)
        description = description.replace("\n", f"\n{indent}  ")
        is_label = found.path == label_path
        lines.append(f"{indent}- {name}: {description}{_value_description(found, field, is_label)}")
        if is_label and found.part.get("type") != "boolean":
            lines += [f"{indent}  - {_format_choice(choice)}" for choice in field.values or ()]
    return "\n".join(lines) + "\n"


def _descriptions(schema: Schema, part: Any, depth: int = _MAX_DEPTH) -> Iterator[str]:
    """Yield a part's description, and those of its type, its alternatives and its members.

    Pydantic puts the docstring of an Enum or of a nested model in the type's own definition.
    """
    if not isinstance(part, dict) or not depth:
        return
    if description := cleandoc(str(part.get("description", ""))):
        yield f"{_format_choice(part['const'])}: {description}" if "const" in part else description
    inner = [part.get("items"), *(one for key in _BRANCHES for one in part.get(key, ()))]
    if "$ref" in part:
        inner.append(schema.resolved({"$ref": part["$ref"]}))
    # The openai SDK copies a type into a field that has a description, which replaces the type's.
    named = schema.document.get("$defs", {}).get(part.get("title"))
    if isinstance(named, dict) and all(named.get(k) == part.get(k) for k in ("type", "enum")):
        inner.append(named)
    for one in inner:
        yield from _descriptions(schema, one, depth - 1)


def _value_description(found: Property, field: Field, is_label: bool) -> str:
    """Describe, for the rubric, the values that a property may take."""
    part = found.part
    if field.values and part.get("type") != "boolean":
        choices = "these labels" if is_label else ", ".join(map(_format_choice, field.values))
        return (
            f"a list of all that apply, of {choices}"
            if field.is_set
            else f"exactly one of {choices}"
        )
    if part == {"type": "string"} and is_label:
        return "the category that fits best, in one or two words"
    if part.get("type") == "string" and found.path == "rationale" and "description" not in part:
        return "one sentence that says why"
    kind = part.get("type", "any value")
    words = [" or ".join(kind) if isinstance(kind, list) else kind]
    return ", ".join(
        words + [f"{bound} {part[bound]}" for bound in ("minimum", "maximum") if bound in part]
    )


def _format_choice(choice: object) -> str:
    return choice if isinstance(choice, str) else json.dumps(choice)
