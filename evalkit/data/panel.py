"""Loading a panel: its frozen items, and its task rendered as the default variant."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from evalkit import files, shipped
from evalkit.data.items import ORIGIN_FILE, Item, Origin, copy_items, read_items, write_items
from evalkit.errors import InputError
from evalkit.task.fields import Field
from evalkit.task.lint import task_warnings
from evalkit.task.schema import Schema
from evalkit.task.task import SCHEMA_FILE, TASK_FILE, Task, read_task, write_task
from evalkit.task.variant import TaskVariant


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

    def references_for(self, fields: list[Field]) -> dict[str, dict[str, str]]:
        """Return the reference labels by field path and item id, in the schema's spelling."""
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
                    if label is not None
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
    folder = shipped.locate(name, ORIGIN_FILE, shipped.panels())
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
