"""Read and write a panel: its frozen items, the record of how they were drawn, and its task.

This module also warns of schemas that engines mishandle, or that cannot produce a reference label.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec

from evalkit import files
from evalkit.errors import InputError
from evalkit.files import locate, shipped_panels
from evalkit.task.answers import Field
from evalkit.task.schema import Property, Schema, parse_answer, properties_of
from evalkit.task.task import SCHEMA_FILE, TASK_FILE, Task, read_task, write_task
from evalkit.task.variant import TaskVariant, Variant, example_items
from evalkit.text import one_line

ITEMS_FILE = "items.jsonl"
ORIGIN_FILE = "panel.json"

_IGNORED = "llama.cpp and Ollama ignore it"
_NOT_IN_XGRAMMAR = "vLLM switches to another grammar engine for it"
_NOT_STRICT = "OpenAI's strict mode refuses it"
_PROBLEM_KEYWORDS = {
    "uniqueItems": f"{_IGNORED}, and {_NOT_IN_XGRAMMAR}",
    "contains": f"{_IGNORED}, and {_NOT_IN_XGRAMMAR}",
    "patternProperties": _IGNORED,
    "not": f"{_IGNORED}, and {_NOT_STRICT}",
    "if": f"{_IGNORED}, and {_NOT_STRICT}",
    "multipleOf": _NOT_IN_XGRAMMAR,
    "allOf": _NOT_STRICT,
    "dependentRequired": _NOT_STRICT,
    "dependentSchemas": _NOT_STRICT,
}
_BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# A bound of 3 is known to work and one of 5,000 to crash; where it starts is not known.
_MAX_SAFE_LENGTH_BOUND = 1000


class Item(msgspec.Struct, frozen=True, gc=False):
    """One frozen example: its text fields, and its reference label and stratum if it has them."""

    id: str
    fields: dict[str, str]
    label: str | None = None
    stratum: str | None = None
    # The references of further label columns, by column. Left out where there are none.
    labels: dict[str, str] | msgspec.UnsetType = msgspec.UNSET

    @property
    def text(self) -> str:
        """Return all fields as one text for display, each under its name if there are several."""
        if len(self.fields) == 1:
            return next(iter(self.fields.values()))
        return "\n".join(f"{name}: {text}" for name, text in self.fields.items())


class Cell(msgspec.Struct, frozen=True):
    """The number of source rows that have one combination of label and stratum."""

    label: str | None
    stratum: str | None
    rows: int


class LabelColumn(msgspec.Struct, frozen=True):
    """A label column of the source, with the labels that occur in it."""

    name: str
    labels: list[str]  # every label in the source; for a column of sets, their members
    is_set: bool = False


class Origin(msgspec.Struct, kw_only=True):
    """The record of how a panel's items were drawn, as stored in panel.json."""

    digest: str  # SHA-256 of the items file
    source: str  # a name without its folder: panels get published
    revision: str | None = None
    credit: str | None = None
    seed: int
    sampling: str  # balanced, proportional or all
    items: int
    labels: dict[str, int]
    strata: dict[str, int]
    skipped: dict[str, int]
    source_cells: list[Cell]  # the source's mix of labels, used to weight a queue's forecast
    columns: list[LabelColumn] = []  # empty unless there are several, or one holds sets
    # Set only if the items are a tune's rows, in the order of its packs: what they were drawn from.
    tuned_on: Literal["queue", "panel"] | msgspec.UnsetType = msgspec.UNSET

    @property
    def has_sets(self) -> bool:
        """Return whether the first label column holds sets, which sampling does not group by."""
        return bool(self.columns) and self.columns[0].is_set

    def cell_of(self, item: Item) -> tuple[str | None, str | None]:
        """Return the label and stratum of the source cell that the item was drawn from."""
        if self.has_sets:
            return None, item.stratum
        return item.label, item.stratum


def encode_items(items: Sequence[Item]) -> bytes:
    """Encode the items as JSON Lines."""
    return msgspec.json.Encoder().encode_lines(items)


def items_digest(items: Sequence[Item]) -> str:
    """Return the SHA-256 digest of the items as they are written to a file."""
    return hashlib.sha256(encode_items(items)).hexdigest()


def write_items(folder: Path, items: Sequence[Item], origin: Origin) -> None:
    """Write the items and their origin into a panel's folder."""
    folder.mkdir(parents=True, exist_ok=True)
    files.write_atomically(folder / ITEMS_FILE, encode_items(items))
    files.write_stamped(folder / ORIGIN_FILE, "panel", origin)


def copy_items(source: Path, folder: Path, origin: Origin) -> None:
    """Verify a panel's items and copy them, with their origin, into another folder.

    The items are not encoded again, which could change their bytes and break their digest.
    """
    folder.mkdir(parents=True, exist_ok=True)
    files.write_atomically(folder / ITEMS_FILE, _read_verified(source / ITEMS_FILE, origin))
    files.write_atomically(folder / ORIGIN_FILE, (source / ORIGIN_FILE).read_bytes())


def _read_verified(path: Path, origin: Origin) -> bytes:
    """Return the content of an items file, after checking it against the origin's digest."""
    # Read as text, so that a checkout with Windows line ends keeps its digest.
    content = files.read_text(path).encode()
    if hashlib.sha256(content).hexdigest() != origin.digest:
        raise InputError(
            f"{path} was edited after it was frozen (its digest no longer matches {ORIGIN_FILE}): "
            "restore it, or change the source and freeze again"
        )
    return content


def read_items(folder: Path) -> tuple[list[Item], Origin]:
    """Read a panel's items and origin, checking the digest and that the ids are unique."""
    path = folder / ORIGIN_FILE
    origin = files.read_stamped(path, "panel", Origin)
    path = folder / ITEMS_FILE
    content = _read_verified(path, origin)
    try:
        items = msgspec.json.Decoder(Item).decode_lines(content)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {error}") from None
    if not items or len({item.id for item in items}) != len(items):
        raise InputError(f"{path} must hold at least one item, each with an id of its own")
    return items, origin


def task_warnings(variant: TaskVariant, references: Collection[str]) -> list[str]:
    """Return warnings about the label, and about schema features that engines mishandle."""
    keywords = {warning for part in variant.schema.parts() for warning in _keyword_warnings(part)}
    found = (
        *_label_warnings(variant, references),
        *sorted(keywords),
        *_strict_mode_warnings(variant),
    )
    return [one_line(warning) for warning in found]


def _strict_mode_warnings(variant: TaskVariant) -> Iterator[str]:
    """Yield a warning if the strict mode of hosted APIs would refuse the schema."""
    objects = [part for part in variant.schema.parts() if "properties" in part]
    faults = []
    if any(part.get("additionalProperties") is not False for part in objects):
        faults.append('an object lacks "additionalProperties": false')
    optional = [
        name
        for part in objects
        for name in part["properties"]
        if name not in part.get("required", ())
    ]
    if optional:
        faults.append(f"{one_line(', '.join(optional), 100)} may be left out")
    if faults:
        yield f"{' and '.join(faults)}: the strict mode of hosted APIs refuses such a schema"


def _keyword_warnings(part: dict[str, Any]) -> Iterator[str]:
    """Yield a warning for each keyword in a part of a schema that some engine mishandles."""
    for keyword in _PROBLEM_KEYWORDS.keys() & part.keys():
        yield f"the schema uses {keyword}: {_PROBLEM_KEYWORDS[keyword]}"
    kinds = part.get("type", [])
    if (bounds := [bound for bound in _BOUND_KEYWORDS if bound in part]) and "integer" not in kinds:
        yield (
            f"the schema uses {' and '.join(bounds)} on a number: llama.cpp and Ollama ignore "
            "that, and vLLM may write blank lines up to the output cap; use an integer or an enum"
        )
    for keyword in ("minLength", "maxLength"):
        if part.get(keyword, 0) > _MAX_SAFE_LENGTH_BOUND:
            yield (
                f"the schema uses {keyword} {part[keyword]}: a bound this large can crash Ollama "
                "and fail on llama.cpp; limit the answer with max_tokens"
            )
    if (pattern := part.get("pattern")) is not None:
        if re.search(r"\\[dDwWsS]", pattern):
            yield (
                f"the schema uses the pattern {pattern}: a class such as \\d crashes Ollama, and "
                "llama.cpp ignores it or fails; spell it out, as in [0-9]"
            )
        if not (pattern.startswith("^") and pattern.endswith("$")):
            yield f"the schema uses the pattern {pattern}: llama.cpp needs it inside ^ and $"


def _label_warnings(variant: TaskVariant, references: Collection[str]) -> Iterator[str]:
    """Yield warnings if an answer may lack the label, or can never give a reference label."""
    path = variant.task.label
    found = next(
        (candidate for candidate in properties_of(variant.schema, path) if candidate.path == path),
        None,
    )
    if found is None:
        yield f"the schema does not list the label {path!r} as a property: an answer may lack it"
        return
    if not found.required:
        yield f"the schema does not require the label {path!r}: a valid answer may lack it"
    if labels := _unreachable_labels(sorted(set(references)), variant, found):
        yield (
            f"the schema cannot produce the reference labels "
            f"{one_line(', '.join(map(repr, labels)), 300)}: their items will always count as wrong"
        )


def _unreachable_labels(
    labels: list[str], variant: TaskVariant, label_property: Property
) -> list[str]:
    """Return the reference labels that the schema does not allow as an answer."""
    field = variant.fields[0]
    if field.choices is not None or field.is_set:
        return field.unreachable(labels)
    try:
        accepts = variant.schema.subschema(label_property.part).accepts
    except InputError:  # it refers to some other part
        return []
    return [label for label in labels if not any(map(accepts, _possible_values(label)))]


def _possible_values(label: str) -> Iterator[Any]:
    """Yield the JSON values that a label's text could stand for."""
    yield from (label, label.lower(), label.upper())
    with suppress(ValueError):
        yield parse_answer(label.lower())


@dataclass(frozen=True)
class LoadedPanel:
    """A panel in memory: its items, their origin, and the variant made from its task."""

    folder: Path
    items: list[Item]
    origin: Origin
    variant: TaskVariant
    drawn: bool = False  # the items were drawn in memory, and are not those in `folder`

    @cached_property
    def references(self) -> dict[str, str]:
        """Return the reference labels of the task's label field, by item id."""
        return self.references_for(self.variant.fields).get(self.variant.task.label, {})

    def references_for(
        self, fields: list[Field], variants: Iterable[Variant] = ()
    ) -> dict[str, dict[str, str]]:
        """Return the reference labels by field path and item id, in the schema's spelling.

        Those of items that any of the `variants` shows as an example are left out.
        """
        shown = set(example_items(variants))
        first = next(
            (field for field in fields if field.path == self.variant.task.label), fields[0]
        )
        by_column = {first: {item.id: item.label for item in self.items}}
        for column in self.origin.columns[1:]:
            if field := field_for(column.name, [other for other in fields if other != first]):
                by_column[field] = {
                    item.id: (item.labels or {}).get(column.name) for item in self.items
                }
        found = {}
        for field, labels in by_column.items():
            spelled = {
                label: field.spelled(label) for label in set(labels.values()) if label is not None
            }
            if spelled:
                found[field.path] = {
                    item_id: spelled[label]
                    for item_id, label in labels.items()
                    if label is not None and item_id not in shown
                }
        return found

    @property
    def unreachable_labels(self) -> list[str]:
        """Return the reference labels that no valid answer can give."""
        fields = self.variant.fields
        references = self.references_for(fields)
        return [
            label
            for field in fields
            for label in field.unreachable(references.get(field.path, {}).values())
        ]

    @property
    def warnings(self) -> list[str]:
        """Return warnings about the task and schema that need no request to find."""
        return task_warnings(self.variant, self.references.values())

    def copy_to(self, folder: Path) -> None:
        """Write a copy that needs no file outside its folder."""
        if self.drawn:
            write_items(folder, self.items, self.origin)
        else:
            copy_items(self.folder, folder, self.origin)
        write_task(folder, self.variant.task)
        files.write_json(folder / SCHEMA_FILE, self.variant.schema.document)


def field_for(column: str, fields: Sequence[Field]) -> Field | None:
    """Return the field named like a column, matching its whole path or else its last part."""

    def key(name: str) -> str:
        return re.sub(r"[\W_]+", "", name.casefold())

    whole = [field for field in fields if key(field.path) == key(column)]
    ends = [field for field in fields if key(field.path.rpartition(".")[2]) == key(column)]
    return next(iter(whole or ends), None)


def fields_by_id(items: Iterable[Item]) -> dict[str, dict[str, str]]:
    """Return each item's text fields by its id."""
    return {item.id: item.fields for item in items}


def read_panel(name: str | Path, *, foreign: bool = False) -> LoadedPanel:
    """Open a panel by folder or shipped name. A foreign one may not point outside its folder."""
    folder = locate(name, ORIGIN_FILE, shipped_panels())
    items, origin = read_items(folder)
    task, schema = read_task_and_schema(folder, foreign=foreign)
    variant = TaskVariant.rendered(task, schema, fields_by_id(items), folder / TASK_FILE)
    return LoadedPanel(folder, items, origin, variant)


def read_task_and_schema(folder: Path, *, foreign: bool) -> tuple[Task, Schema]:
    """Read a panel's task and schema. A foreign panel's schema must be inside its folder."""
    task = read_task(folder)
    path = folder / task.schema
    if foreign and not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{folder / TASK_FILE}: the schema lies outside the panel's folder")
    return task, Schema(files.read_json(path), path)
