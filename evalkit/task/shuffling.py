"""Put a task's labels in another order, for the variant `shuffled`."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from evalkit.task.answers import Field, fields_of, label_text
from evalkit.task.rubric import reordered
from evalkit.task.schema import Schema
from evalkit.task.task import Task


def shuffled_fields(fields: Sequence[Field]) -> list[Field]:
    """Return the fields that list several labels. A boolean's two have no order."""
    return [
        field
        for field in fields
        if len(field.choices or ()) > 1 and set(field.choices or ()) != {"true", "false"}
    ]


def in_another_order(
    task: Task, schema: Schema, seed: int, round_number: int
) -> tuple[str, Schema]:
    """Return the rubric and the schema of one pass, with the labels of both in its own order."""
    fields = fields_of(schema, task.label)
    orders = {f.path: _order(f.choices or (), seed, round_number) for f in shuffled_fields(fields)}
    by_labels = {frozenset(order): order for order in orders.values()}
    return reordered(task.rubric, fields, orders), Schema(
        _with_lists_sorted(schema.document, by_labels)
    )


def _order(labels: Sequence[str], seed: int, round_number: int) -> tuple[str, ...]:
    """Return a pass's order. It is never the task's own, and recurs only once all others have."""
    draw = random.Random(f"{seed} {sorted(labels)}")
    others = min(math.factorial(len(labels)) - 1, round_number)
    orders = {tuple(labels): None}
    while len(orders) <= others:
        orders[tuple(draw.sample(labels, len(labels)))] = None
    return list(orders)[1 + (round_number - 1) % others]


def _with_lists_sorted(
    part: Any, orders: Mapping[frozenset[str], Sequence[str]], key: str = ""
) -> Any:
    """Return a part of a schema with each enum, and each list of constants, in its new order."""
    if isinstance(part, dict):
        return {name: _with_lists_sorted(inner, orders, name) for name, inner in part.items()}
    if not isinstance(part, list):
        return part

    def label_of(entry: Any) -> str:
        return label_text(entry.get("const") if isinstance(entry, dict) else entry)

    labels = set(map(label_of, part))
    if key in ("enum", "anyOf", "oneOf"):
        for listed, order in orders.items():
            if labels <= listed:
                return sorted(part, key=lambda entry: order.index(label_of(entry)))
    return [_with_lists_sorted(inner, orders) for inner in part]
