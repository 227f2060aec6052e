"""The rows of a tune: drawn at random from the user's queue, or else the panel's own."""

import hashlib
import heapq
import math
import random
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice
from statistics import median

from msgspec.structs import replace

from evalkit.data.items import Item, items_digest
from evalkit.data.limits import MAX_ITEM_CHARS
from evalkit.data.panel import LoadedPanel, fields_by_id
from evalkit.data.queue import Batch, Queue, QueueSource
from evalkit.errors import InputError
from evalkit.task.variant import TaskVariant

_MOST_ROWS = 6000
_MOST_CHARS = 30_000_000
_MOST_FOR_THE_SEARCH = 1000
_FEWEST_ROWS = 12
_LONGEST_SHARE = 0.01
_TIMES_THE_MEDIAN = 3
_FURTHER_CHARS = 200
_FEWEST_PANEL_ITEMS = 24
_PREFIX = "queue-"  # keeps the rows' ids apart from those of a panel's items


@dataclass(frozen=True)
class DrawnRows:
    """A tune's rows in a random order: first those for the search, then those for confirming."""

    items: list[Item]
    queue: Queue | None = None
    ordinals: dict[str, int] = field(
        default_factory=dict
    )  # among the queue's rows that can be sent
    sendable: int | None = None  # how many of those there are

    @property
    def for_the_search(self) -> int:
        """How many of the rows the search gets."""
        return min(len(self.items) // 4, _MOST_FOR_THE_SEARCH)

    @property
    def long(self) -> list[str]:
        """The longest 1% of a queue's rows, as far as they are much longer than most."""
        lengths = {item.id: len(item.text) for item in self.items}
        longest = heapq.nlargest(
            math.ceil(_LONGEST_SHARE * len(lengths)), lengths, key=lengths.__getitem__
        )
        middle = median(lengths.values())
        usual = max(_TIMES_THE_MEDIAN * middle, middle + _FURTHER_CHARS)
        return [row for row in longest if self.queue and lengths[row] > usual]

    def as_panel(self, panel: LoadedPanel, seed: int) -> LoadedPanel:
        """Return a panel of these rows alone, with the task of `panel`."""
        origin = replace(
            panel.origin, digest=items_digest(self.items), items=len(self.items), seed=seed
        )
        default = panel.variant
        variant = TaskVariant.rendered(
            default.task, default.schema, fields_by_id(self.items), panel.folder
        )
        return LoadedPanel(panel.folder, self.items, origin, variant, drawn=True)

    def packs_with(self, rows: Collection[str], size: int) -> list[Item]:
        """Read the packs in which `label` would send these rows, in the order of the rows."""
        assert self.queue
        packs: dict[int, list[Item]] = {self.ordinals[row] // size: [] for row in rows}
        read = (row for batch in self.queue.batches() for row in _sendable(batch))
        for ordinal, (number, texts) in enumerate(islice(read, size * (max(packs) + 1))):
            if ordinal // size in packs:
                packs[ordinal // size].append(_item(self.queue, _PREFIX, number, texts))
        in_order = sorted(packs.values(), key=lambda pack: len(pack) < size)  # a short one ends it
        return [item for pack in in_order for item in pack]


def draw_rows(
    panel: LoadedPanel, source: QueueSource | None, seed: int, beside_the_panel: bool
) -> DrawnRows:
    """Sample the queue, or shuffle the panel if there is none."""
    prefix = _PREFIX if beside_the_panel else ""
    if source is None:
        drawn = DrawnRows(sorted(panel.items, key=lambda item: _rank(item, seed)))
    else:
        drawn = _sample(Queue(source, list(panel.items[0].fields)), seed, prefix)
    if len(drawn.items) < _FEWEST_ROWS:
        raise InputError(
            f"a tune needs at least {_FEWEST_ROWS} rows with text, and has {len(drawn.items)}"
        )
    return drawn


def panel_items(panel: LoadedPanel | None, seed: int, each: int) -> list[str]:
    """Choose so many of a panel's items for each reference label, and about 24 at the least."""
    if panel is None:
        return []
    by_label = defaultdict(list)
    for item in sorted(panel.items, key=lambda item: _rank(item, seed)):
        by_label[item.label].append(item.id)
    each = max(each, math.ceil(_FEWEST_PANEL_ITEMS / len(by_label)))
    return [row for rows in by_label.values() for row in rows[:each]]


def _rank(item: Item, seed: int) -> bytes:
    return hashlib.sha256(f"{seed}:{item.id}".encode()).digest()


def _sendable(batch: Batch) -> list[tuple[int, list[str]]]:
    rows = zip(batch.numbers, batch.texts, strict=True)
    return [(number, texts) for number, texts in rows if 0 < sum(map(len, texts)) <= MAX_ITEM_CHARS]


def _item(queue: Queue, prefix: str, number: int, texts: list[str]) -> Item:
    return Item(f"{prefix}{queue.table.unit}-{number}", dict(zip(queue.fields, texts, strict=True)))


def _sample(queue: Queue, seed: int, prefix: str) -> DrawnRows:
    """Draw a random sample of the queue, holding only the sample in memory."""
    draw = random.Random(seed).random
    total = 0
    held_chars = 0
    cut = 1.0
    held: list[tuple[float, int, Item]] = []  # a heap whose top is the first to be dropped

    def chars(item: Item) -> int:
        return sum(map(len, item.fields.values()))

    def look_at(batch: Batch) -> None:
        nonlocal total, held_chars, cut
        for number, texts in _sendable(batch):
            if (rank := draw()) < cut:
                heapq.heappush(held, (-rank, total, item := _item(queue, prefix, number, texts)))
                held_chars += chars(item)
                while len(held) > _MOST_ROWS or held_chars - chars(held[0][2]) > _MOST_CHARS:
                    dropped, _, item = heapq.heappop(held)
                    held_chars = held_chars - chars(item)
                    cut = -dropped
            total += 1

    queue.read_through(look_at)
    held.sort(reverse=True)
    ordinals = {item.id: ordinal for _, ordinal, item in held}
    return DrawnRows([item for *_, item in held], queue, ordinals, total)
