"""Inspect and write a panel's folder, with a starter or given task and its schema.

A generated task.toml ends in a fingerprint, so the user's edits are detected and never overwritten.
"""

import hashlib
import json
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from inspect import cleandoc
from pathlib import Path
from typing import Any

import tomli_w

from evalkit import files
from evalkit.data.panel import (
    ITEMS_FILE,
    ORIGIN_FILE,
    Item,
    LabelColumn,
    LoadedPanel,
    Origin,
    field_for,
    fields_by_id,
    write_items,
)
from evalkit.data.queue import DEFAULT_INSTRUCTION, GivenTask, context_for, template_for
from evalkit.errors import InputError
from evalkit.task.answers import Field, field_of
from evalkit.task.schema import Property, Schema, properties_of
from evalkit.task.shapes.config import closed_object
from evalkit.task.task import (
    SCHEMA_FILE,
    TASK_FILE,
    Decoding,
    Task,
    read_task,
    task_text,
    tokens_needed,
)
from evalkit.task.variant import TaskVariant
from evalkit.text import one_line

_STARTER_COMMENT = "# While this file is unedited, freezing again refreshes it. Fingerprint: "
_GIVEN_TASK_COMMENT = (
    "# While this file is unedited, other --labels or requests replace it. Fingerprint: "
)
_MAX_RATIONALE_CHARS = 200
_MAX_SET_MEMBERS = 20
_MAX_SCHEMA_DEPTH = 5  # a type may refer to itself
_BRANCH_KEYWORDS = ("allOf", "anyOf", "oneOf")

_STARTER_TASK = """\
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
        label: dict[str, Any] = {"type": "string"}
        if len(column.labels) > 1:  # an enum of one label would make every answer right
            label["enum"] = column.labels
        # uniqueItems troubles every engine, so the length is what ends a loop.
        many = {
            "type": "array",
            "items": label,
            "maxItems": min(len(column.labels), _MAX_SET_MEMBERS),
        }
        properties[name] = many if column.is_set else label
    rationale: dict[str, Any] = {"type": "string"}
    if bounded:
        rationale["maxLength"] = _MAX_RATIONALE_CHARS
    return closed_object(properties | {"rationale": rationale})


def starter_task(items: Sequence[Item], schema: Schema, label_path: str) -> str:
    """Return the text of a starter task.toml, ending in a fingerprint that reveals edits."""
    decoding = Decoding()
    rubric = _starter_rubric(schema, label_path)
    template = template_for(list(items[0].fields))
    texts = (template + "".join(item.fields.values()) for item in items)
    body = _STARTER_TASK.format(
        stamp=tomli_w.dumps(files.stamp("task")),
        rubric=tomli_w.dumps({"rubric": rubric}, multiline_strings=True),
        template=tomli_w.dumps({"template": template}, multiline_strings=True),
        answer=tomli_w.dumps({"schema": SCHEMA_FILE, "label": label_path}),
        decoding=decoding,
        context=max(decoding.context, context_for(rubric, texts, decoding.max_tokens)),
    )
    return _with_fingerprint(body, _STARTER_COMMENT)


def given_task_text(given: GivenTask) -> str:
    """Return a given task's task.toml, whose fingerprint covers the task and its schema."""
    return _with_fingerprint(
        task_text(given.task) + "\n", _GIVEN_TASK_COMMENT, json.dumps(given.schema.document)
    )


def _is_unedited(text: str, comment: str, schema_text: str = "") -> bool:
    """Return whether a task's text, with its schema's if given, still matches its fingerprint."""
    return text == _with_fingerprint(text.rpartition(comment)[0], comment, schema_text)


def _with_fingerprint(body: str, comment: str, schema_text: str = "") -> str:
    """End a task's text with the comment and a hash, so that a later edit can be detected."""
    digest = hashlib.sha256((body + schema_text).encode()).hexdigest()
    return f"{body}{comment}{digest[:12]}\n"


def _starter_rubric(schema: Schema, label_path: str) -> str:
    """Return a starter rubric that describes each property of the schema and lists the labels."""
    root = schema.resolved(schema.document)
    instruction = cleandoc(str(root.get("description", ""))) or DEFAULT_INSTRUCTION
    lines = [instruction, "", "Answer with one JSON object that has these fields:"]
    for found in properties_of(schema, label_path):
        field, _ = field_of(schema, found)
        indent = "  " * found.path.count(".")
        name = found.path.rpartition(".")[2]
        descriptions = dict.fromkeys(_descriptions(schema, found.declared))
        description = "".join(f"{text.rstrip('.')}; " for text in descriptions)
        description = description.replace("\n", f"\n{indent}  ")
        is_label = found.path == label_path
        lines.append(f"{indent}- {name}: {description}{_value_description(found, field, is_label)}")
        if is_label and found.part.get("type") != "boolean":
            lines += [f"{indent}  - {_format_choice(choice)}" for choice in field.values or ()]
    return "\n".join(lines) + "\n"


def _descriptions(schema: Schema, part: Any, depth: int = _MAX_SCHEMA_DEPTH) -> Iterator[str]:
    """Yield a part's description, and those of its type, its alternatives and its members.

    Pydantic puts the docstring of an Enum or of a nested model in the type's own definition.
    """
    if not isinstance(part, dict) or not depth:
        return
    if description := cleandoc(str(part.get("description", ""))):
        if "const" in part:
            description = f"{_format_choice(part['const'])}: {description}"
        yield description
    inner = [part.get("items"), *(one for key in _BRANCH_KEYWORDS for one in part.get(key, ()))]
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
        if field.is_set:
            return f"a list of all that apply, of {choices}"
        return f"exactly one of {choices}"
    if part == {"type": "string"} and is_label:
        return "the category that fits best, in one or two words"
    if part.get("type") == "string" and found.path == "rationale" and "description" not in part:
        return "one sentence that says why"
    kind = part.get("type", "any value")
    if isinstance(kind, list):
        kind = " or ".join(kind)
    bounds = [f"{bound} {part[bound]}" for bound in ("minimum", "maximum") if bound in part]
    return ", ".join([kind, *bounds])


def _format_choice(choice: object) -> str:
    return choice if isinstance(choice, str) else json.dumps(choice)


@dataclass
class PanelFolder:
    """The folder that a panel is frozen into, and what it already holds."""

    path: Path
    previous: Origin | None
    edited_task: Task | None
    schema_path: Path
    user_schema: Schema | None  # the user's, as opposed to a starter
    label_path: str | None  # None leaves it to the starter schema
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def write(self, items: list[Item], origin: Origin, given: GivenTask | None) -> LoadedPanel:
        """Check the items against the task and schema, then write the panel and return it.

        A `given` task is written instead of the starter task.
        """
        if given:
            given = given.with_context_for(item.text for item in items)
            self.user_schema = given.schema
            self.label_path = given.task.label
        schema = self.user_schema or Schema(
            starter_schema(_label_columns(origin)), self.schema_path
        )
        label_path = self.label_path or property_names(_label_columns(origin))[0]
        starter = ""
        if not self.edited_task:
            _check_label_path(schema, label_path)
            starter = starter_task(items, schema, label_path)
        if given:
            starter = given_task_text(given)
        task = self.edited_task or _parse_task(starter)
        variant = TaskVariant.rendered(task, schema, fields_by_id(items), self.path / TASK_FILE)
        panel = LoadedPanel(self.path, items, origin, variant)
        for column in origin.columns[1:]:
            if not field_for(column.name, variant.fields[1:]):
                fields = ", ".join(field.path for field in variant.fields)
                raise InputError(
                    f"{schema.where} has no field for the --label column {column.name}, only "
                    f"{one_line(fields, 300)}: add one, or start afresh in another folder"
                )
        self._add_notes_and_warnings(panel)

        write_items(self.path, items, origin)
        if not (self.schema_path.exists() and _holds_document(self.schema_path, schema.document)):
            files.write_json(self.schema_path, schema.document)
        if starter:
            files.write_atomically(self.path / TASK_FILE, starter.encode())
        return panel

    def _add_notes_and_warnings(self, panel: LoadedPanel) -> None:
        """Report replaced items, and a task that may not fit the new ones."""
        task = panel.variant.task
        where = self.path / TASK_FILE
        if self.previous and self.previous.digest != panel.origin.digest:
            self.notes.append(f"Replaced the {self.previous.items:,} items that {self.path} held.")
        if not self.user_schema and not panel.variant.fields[0].choices:
            self.warnings.append(
                f'without two labels any answer counts: list yours as the "enum" of "label" in '
                f"{self.schema_path}, and explain them in the rubric in {where}"
            )
        if not self.edited_task:
            return
        self.notes.append(f"Kept your edited {where}.")
        if unused := [
            name for name in panel.items[0].fields if not _may_use_field(task.template, name)
        ]:
            self.warnings.append(f"the template in {where} does not use {', '.join(unused)}")
        prompts = list(panel.variant.prompts.values())
        if (needed := tokens_needed(task.rubric, prompts, task.max_tokens)) > task.context:
            self.warnings.append(
                f"the longest item may need {needed:,} tokens: raise the context of "
                f"{task.context:,} in {where}"
            )
        known = set(_source_labels(self.previous or panel.origin))
        new = [label for label in _source_labels(panel.origin) if label not in known]
        if unnamed := [label for label in new if label not in task.rubric]:
            listing = one_line(", ".join(unnamed), 200)
            self.warnings.append(f"the rubric in {where} does not name the new labels {listing}")


def inspect_folder(
    path: Path, schema: Schema | None, label_path: str | None, columns: list[str]
) -> PanelFolder:
    """Read what a folder holds, and raise if freezing would lose or contradict any of it."""
    previous = _previous_origin(path)
    task_path = path / TASK_FILE
    task = None
    edited = None
    if task_path.exists():
        task = read_task(path)
        if not _is_unedited(files.read_text(task_path), _STARTER_COMMENT):
            edited = task
    if edited and label_path not in (None, edited.label):
        raise InputError(
            f"your edited {task_path} has the label {edited.label!r}, not {label_path!r}: "
            "change it there"
        )
    schema_path = path / (edited.schema if edited else SCHEMA_FILE)
    is_starter = schema_path == path / SCHEMA_FILE and _is_starter_or_absent(schema_path, previous)
    notes = []
    if not is_starter:
        if schema and not _holds_document(schema_path, schema.document):
            raise InputError(
                f"{schema_path} differs from --schema, and is never overwritten: delete it, or "
                "leave out --schema"
            )
        schema = Schema(files.read_json(schema_path), schema_path)
        notes.append(f"Kept your {schema_path}.")
    # An unedited task remembers the label of the schema that it was written for.
    if task and (edited or not is_starter):
        label_path = label_path or task.label
    if schema and not label_path:
        label_path = _guess_label_path(schema, columns)
    if schema and label_path and not edited:
        _check_label_path(schema, label_path)
    return PanelFolder(path, previous, edited, schema_path, schema, label_path, notes)


def inspect_folder_for_given_task(path: Path, columns: list[str]) -> PanelFolder:
    """Read what a folder holds, and raise if a given task would overwrite the user's own."""
    task_path = path / TASK_FILE
    schema_path = path / SCHEMA_FILE
    if (
        task_path.is_file()
        and schema_path.is_file()
        and _is_unedited(
            files.read_text(task_path),
            _GIVEN_TASK_COMMENT,
            json.dumps(files.read_json(schema_path)),
        )
    ):
        return PanelFolder(path, _previous_origin(path), None, schema_path, None, None)
    folder = inspect_folder(path, None, None, columns)
    if folder.edited_task or folder.user_schema:
        own = task_path if folder.edited_task else schema_path
        raise InputError(
            f"{own} is your own, and is never overwritten: delete it, or name another folder"
        )
    return folder


def _is_starter_or_absent(schema_path: Path, previous: Origin | None) -> bool:
    """Return whether a schema file is missing, or is the starter that the previous freeze wrote."""
    if not schema_path.exists():
        return True
    if previous is None:
        return False
    columns = _label_columns(previous)
    starters = (starter_schema(columns, bounded=bounded) for bounded in (True, False))
    return any(_holds_document(schema_path, starter) for starter in starters)


def _previous_origin(folder: Path) -> Origin | None:
    """Return the origin of a panel already there. Raise InputError if writing is unsafe."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a panel is a folder")
    if (path := folder / ORIGIN_FILE).exists():
        return files.read_stamped(path, "panel", Origin)
    if (folder / ITEMS_FILE).exists():
        raise InputError(
            f"{folder / ITEMS_FILE} is not part of a panel and would be lost: choose another folder"
        )
    return None


def _guess_label_path(schema: Schema, columns: list[str]) -> str:
    """Guess the label's path: the property `label`, or the one named like the first column."""
    paths = [Field(found.path) for found in properties_of(schema, "label")]
    if not columns or (len(columns) == 1 and Field("label") in paths):
        return "label"
    named = field_for(columns[0], paths)
    return named.path if named else "label"


def _check_label_path(schema: Schema, label_path: str) -> None:
    """Raise InputError if the schema has no property at `label_path` that can hold a label."""
    paths = [
        found.path for found in properties_of(schema, label_path) if "properties" not in found.part
    ]
    if label_path in paths:
        return
    if paths:
        remedy = f"give --label-path one of {one_line(', '.join(paths), 300)}"
    else:
        remedy = 'it needs "properties" at its top level'
    raise InputError(f"the schema has no property {label_path!r} to hold the label: {remedy}")


def _source_labels(origin: Origin) -> list[str]:
    """Return all the source's labels, since a model may give one that the draw missed."""
    return [label for column in _label_columns(origin) for label in column.labels]


def _label_columns(origin: Origin) -> list[LabelColumn]:
    """Return the source's label columns, or one named `label` if the origin lists none."""
    labels = dict.fromkeys(cell.label for cell in origin.source_cells if cell.label)
    return origin.columns or [LabelColumn("label", list(labels))]


def _holds_document(path: Path, document: Any) -> bool:
    """Return whether a file holds this JSON document, with its keys in the same order."""
    return json.dumps(files.read_json(path)) == json.dumps(document)  # property order counts


def _may_use_field(template: str, name: str) -> bool:
    """Return whether a template may use a field: it names it, or reads `fields` indirectly."""
    return name in template or "fields." in template or "in fields" in template


def _parse_task(starter: str) -> Task:
    """Parse the text of a task.toml that has not been written yet."""
    content = files.without_stamp(tomllib.loads(starter), "task", TASK_FILE)
    return files.parse_strict(content, Task, TASK_FILE)
