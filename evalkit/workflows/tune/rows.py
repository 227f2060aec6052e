"""The rows of a tune: drawn at random from the user's queue, or else the panel's own."""

import hashlib
import heapq
import random
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from evalkit.data.items import Item, items_digest
from evalkit.data.limits import MAX_ITEM_CHARS
from evalkit.data.panel import LoadedPanel, fields_by_id
from evalkit.data.queue import QueueSource, texts_of
from evalkit.data.sources.table import Table
from evalkit.errors import InputError
from evalkit.task.variant import TaskVariant
from evalkit.text import one_line

_MOST_ROWS, _MOST_CHARS = 6000, 30_000_000
_MOST_FOR_THE_SEARCH = 1000
_FEWEST_ROWS = 12


class DrawnRows(NamedTuple):
    """The rows of a tune, how many of them the search gets, and the size of the queue."""

    panel: LoadedPanel  # in a random order: first those for the search, then those for confirming
    for_the_search: int
    in_the_queue: int | None


def draw_rows(panel: LoadedPanel, queue: QueueSource | None, seed: int) -> DrawnRows:
    """Sample the queue, or shuffle the panel if there is none, and reserve rows for the search."""
    origin, total = panel.origin, None
    if queue is None:
        items = sorted(
            panel.items, key=lambda item: hashlib.sha256(f"{seed}:{item.id}".encode()).digest()
        )
    else:
        names = list(panel.items[0].fields)
        table = queue.open(names)
        items, total = _sample(table, names, seed)
        origin = replace(
            origin,
            source=one_line(table.name),
            credit=None,
            labels={},
            strata={},
            skipped={},
            source_cells=[],
            columns=[],
        )
    if len(items) < _FEWEST_ROWS:
        raise InputError(
            f"a tune needs at least {_FEWEST_ROWS} rows with text, and has {len(items)}"
        )
    origin = replace(origin, digest=items_digest(items), items=len(items), seed=seed)
    default = panel.variant
    variant = TaskVariant.rendered(default.task, default.schema, fields_by_id(items), panel.folder)
    drawn = LoadedPanel(panel.folder, items, origin, variant, drawn=True)
    return DrawnRows(drawn, min(len(items) // 4, _MOST_FOR_THE_SEARCH), total)


def _sample(table: Table, names: list[str], seed: int) -> tuple[list[Item], int]:
    """Return a random sample and the count of usable rows, holding only the sample in memory."""
    draw, total = random.Random(seed).random, 0

    def ranked() -> Iterator[tuple[float, int, list[str]]]:
        nonlocal total
        for number, values in table.rows:
            texts = texts_of(values)
            if 0 < sum(map(len, texts)) <= MAX_ITEM_CHARS:
                total += 1
                yield draw(), number, texts

    items, chars = [], 0
    for _, number, texts in heapq.nsmallest(_MOST_ROWS, ranked()):
        items.append(Item(f"{table.unit}-{number}", dict(zip(names, texts, strict=True))))
        if (chars := chars + sum(map(len, texts))) > _MOST_CHARS:
            break
    return items, total
