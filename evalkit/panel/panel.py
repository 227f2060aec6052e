"""A panel: frozen items, and the variant that its own task makes of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from evalkit import files, shipped
from evalkit.errors import InputError
from evalkit.panel.items import ORIGIN_FILE, Item, Origin, copy_items, read_items
from evalkit.task.labels import label_key
from evalkit.task.lint import task_warnings
from evalkit.task.schema import Schema
from evalkit.task.task import SCHEMA_FILE, TASK_FILE, Task, read_task, write_task
from evalkit.task.variant import TaskVariant


@dataclass(frozen=True)
class LoadedPanel:
    folder: Path
    items: list[Item]
    origin: Origin
    variant: TaskVariant

    @cached_property
    def references(self) -> dict[str, str]:
        """Each labelled item's reference label, in the schema's spelling where it has one."""
        choices = self.variant.label_choices or []
        spelling = {label_key(choice): choice for choice in choices}
        return {
            item.id: item.label
            if item.label in choices
            else spelling.get(label_key(item.label), item.label)
            for item in self.items
            if item.label is not None
        }

    @property
    def unreachable_labels(self) -> list[str]:
        """Reference labels that no valid answer can give."""
        if self.variant.label_choices is None:
            return []
        return sorted(set(self.references.values()) - set(self.variant.label_choices))

    @property
    def warnings(self) -> list[str]:
        return task_warnings(self.variant, self.references.values())

    def copy_to(self, folder: Path) -> None:
        """Write a copy that needs no file outside its folder."""
        copy_items(self.folder, folder, self.origin)
        write_task(folder, self.variant.task)
        files.write_json(folder / SCHEMA_FILE, self.variant.schema.document)


def fields_by_id(items: Iterable[Item]) -> dict[str, dict[str, str]]:
    return {item.id: item.fields for item in items}


def read_panel(name: str | Path, *, foreign: bool = False) -> LoadedPanel:
    """Open a panel by folder or shipped name. A foreign one may not point outside its folder."""
    folder = shipped.locate(name, ORIGIN_FILE, shipped.panels())
    items, origin = read_items(folder)
    task, schema = read_task_and_schema(folder, foreign=foreign)
    variant = TaskVariant.rendered(task, schema, fields_by_id(items), folder / TASK_FILE)
    return LoadedPanel(folder, items, origin, variant)


def read_task_and_schema(folder: Path, *, foreign: bool) -> tuple[Task, Schema]:
    task = read_task(folder)
    path = folder / task.schema
    if foreign and not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{folder / TASK_FILE}: the schema lies outside the panel's folder")
    return task, Schema(files.read_json(path), path)
