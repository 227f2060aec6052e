"""A panel: frozen items, a task, and the prompts that they make together."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from evalkit import files, shipped
from evalkit.errors import InputError
from evalkit.panel.items import ORIGIN_FILE, Item, Origin, copy_items, read_items
from evalkit.task.labels import label_key
from evalkit.task.prompts import render_prompts
from evalkit.task.schema import Schema
from evalkit.task.task import SCHEMA_FILE, TASK_FILE, Task, read_task, write_task


@dataclass(frozen=True)
class LoadedPanel:
    folder: Path
    items: list[Item]
    origin: Origin
    task: Task
    schema: Schema
    prompts: list[str]  # the user message of each item, in the items' order
    label_choices: list[str] | None

    @cached_property
    def requests_digest(self) -> str:
        """SHA-256 of all that is asked of a server. The schema's property order counts."""
        task = self.task
        settings = [task.temperature, task.seed, task.max_tokens, task.context, task.thinking]
        digest = hashlib.sha256(msgspec.json.encode([task.rubric, self.schema.document, settings]))
        for item, prompt in zip(self.items, self.prompts, strict=True):
            digest.update(msgspec.json.encode([item.id, prompt]))
        return digest.hexdigest()

    @cached_property
    def references(self) -> dict[str, str]:
        """Each labelled item's reference label, in the schema's spelling where it has one."""
        choices = self.label_choices or []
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
        if self.label_choices is None:
            return []
        return sorted(set(self.references.values()) - set(self.label_choices))

    def copy_to(self, folder: Path) -> None:
        """Write a copy that needs no file outside its folder."""
        copy_items(self.folder, folder, self.origin)
        write_task(folder, msgspec.structs.replace(self.task, schema=SCHEMA_FILE))
        files.write_json(folder / SCHEMA_FILE, self.schema.document)


def read_panel(name: str | Path, *, foreign: bool = False) -> LoadedPanel:
    """Open a panel by folder or shipped name. A foreign one may not point outside its folder."""
    folder = shipped.locate(name, ORIGIN_FILE, shipped.panels())
    items, origin = read_items(folder)
    task = read_task(folder)
    schema_path = folder / task.schema
    if foreign and not schema_path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{folder / TASK_FILE}: the schema lies outside the panel's folder")
    schema = Schema(files.read_json(schema_path), schema_path)
    prompts = render_prompts(task.template, items, folder / TASK_FILE)
    choices = schema.label_choices(task.label)
    return LoadedPanel(folder, items, origin, task, schema, prompts, choices)
