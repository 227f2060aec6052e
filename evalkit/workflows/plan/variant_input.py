"""A race's variants: tasks laid over the panel's own."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from evalkit import files
from evalkit.data.panel import LoadedPanel, fields_by_id
from evalkit.errors import InputError
from evalkit.task.decode import DECODE_PREFIX
from evalkit.task.fields import fields_of
from evalkit.task.schema import Schema
from evalkit.task.shapes.config import UnsupportedShape
from evalkit.task.task import Task
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant
from evalkit.text import unique_name

Table = dict[str, Any]


def chosen_variants(listed: Any, base: Path, given: Any) -> dict[str, Table]:
    """Return the tables of the variants to race: the given ones, or else the file's.

    A given variant is a shape, a name from the file, or NAME=TASK.toml.
    """
    if not isinstance(listed, dict) or not all(
        isinstance(table, dict) for table in listed.values()
    ):
        raise InputError("write each variant as a table, [variants.NAME]")
    tables = {name: _resolve_paths(table, base) for name, table in listed.items()}
    if given:
        named = given.items() if isinstance(given, Mapping) else _parse_variant_flags(given, tables)
        tables = {}
        for name, table in named:
            if name in tables:
                raise InputError(f"two variants are named {name!r}")
            tables[name] = _resolve_paths(_as_table(table), Path.cwd())
    if tables.get(DEFAULT_VARIANT) in ({}, {"shape": "default"}):
        del tables[DEFAULT_VARIANT]  # it always runs
    for name in tables:
        if not name.strip() or name == DEFAULT_VARIANT or name.startswith(DECODE_PREFIX):
            raise InputError(f"a variant cannot be named {name!r}: the panel's own task is default")
    return tables


def _parse_variant_flags(
    given: str | Iterable[str], listed: dict[str, Table]
) -> Iterable[tuple[str, Table]]:
    """Yield a name and a table for each --variant value."""
    for text in [given] if isinstance(given, str) else given:
        name, equals, path = text.partition("=")
        if equals:
            yield name, {"task": path}
        elif text in listed:
            yield text, listed[text]
        elif text.lower().endswith(".toml"):
            raise InputError(f"give a task file a name, like --variant mine={text}")
        else:
            yield from (
                (shape, {"shape": shape}) for shape in text.lower().replace(",", " ").split()
            )


def _as_table(given: Any) -> Table:
    """Return a variant as a table. A string is a task file if it ends in .toml, else a shape."""
    if isinstance(given, Mapping):
        return dict(given)
    return {"task" if os.fspath(given).endswith(".toml") else "shape": os.fspath(given)}


def _resolve_paths(table: Table, base: Path) -> Table:
    """Return a variant's table with its task and schema paths resolved against `base`."""
    paths = (key for key in ("task", "schema") if isinstance(table.get(key), str | os.PathLike))
    return table | {key: str(base / Path(table[key]).expanduser()) for key in paths}


def variants_of(
    panel: LoadedPanel, tables: Mapping[str, Table]
) -> tuple[list[TaskVariant], dict[str, str]]:
    """Render the variants, the panel's own first. Return them, and why any were skipped."""
    variants = [panel.variant]
    skipped = {}
    for name, table in tables.items():
        try:
            variants.append(_build_variant(name, dict(table), panel))
        except UnsupportedShape as error:
            skipped[name] = str(error)
    return variants, skipped


def with_confidence_twins(variants: list[TaskVariant]) -> list[TaskVariant]:
    """Follow each variant with one that differs only in asking for a confidence, or in not asking.

    Raises UnsupportedShape if the panel's own label can have no confidence.
    """
    paired = list[TaskVariant]()
    for variant in variants:
        paired.append(variant)
        with suppress(*() if variant is variants[0] else (UnsupportedShape,)):
            twin = variant.with_confidence(not variant.gives_confidence)
            name = "confidence" if twin.gives_confidence else "no-confidence"
            name = name if variant is variants[0] else f"{variant.name}+{name}"
            if all(other.requests_digest != twin.requests_digest for other in variants):
                paired.append(replace(twin, name=unique_name(name, {v.name for v in variants})))
    return paired


def _build_variant(name: str, table: Table, panel: LoadedPanel) -> TaskVariant:
    """Build a variant from the panel's task and schema, overridden by the table's keys."""
    where = f"variant {name!r}"
    panel_variant = panel.variant
    if isinstance(table.get("task"), str):
        path = Path(table.pop("task"))
        table = (
            _resolve_paths(files.without_stamp(files.read_toml(path), "task", path), path.parent)
            | table
        )
    schema = panel_variant.schema
    if isinstance(given := table.pop("schema", None), str):
        schema = Schema(files.read_json(Path(given)), given)
    elif given is not None:
        schema = Schema.of(given, where)
    task = files.parse_strict(msgspec.to_builtins(panel_variant.task) | table, Task, where)
    # Every field is scored anyway, and the panel's label must stay the first wherever it is given.
    if panel_variant.task.label in (field.path for field in fields_of(schema, task.label)):
        task = msgspec.structs.replace(task, label=panel_variant.task.label)
    variant = TaskVariant.rendered(task, schema, fields_by_id(panel.items), where, name)
    # A template may draw at random, and the same one must give the same prompts.
    return (
        replace(variant, prompts=panel_variant.prompts)
        if task.template == panel_variant.task.template
        else variant
    )
