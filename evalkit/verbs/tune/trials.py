"""Draw a tune's rows from the queue or the panel, and run its trials on real servers.

The search and the confirmation reach the servers only through the `TrialRunner` protocol.
"""

import hashlib
import heapq
import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import median
from typing import Any, Protocol

from msgspec.structs import replace

from evalkit import clock
from evalkit.analysis.statistics import group_by_key
from evalkit.data.panel import Item, LoadedPanel, fields_by_id, items_digest
from evalkit.data.queue import Batch, Queue, QueueSource
from evalkit.data.sources.table import MAX_ITEM_CHARS
from evalkit.errors import InputError
from evalkit.execution.failures import WorkStopped
from evalkit.store.facts import Timing
from evalkit.store.journal import key_of
from evalkit.store.manifest import Stage, TuneFacts
from evalkit.store.passes import finished_passes
from evalkit.store.race import Condition, Setup
from evalkit.store.reader import MAX_ROWS_WITH_TEXT, StoredRow, add_rows, read_rows
from evalkit.task.task import render_prompts
from evalkit.task.variant import TaskVariant
from evalkit.text import counted, duration
from evalkit.verbs.race.runner import RaceRunner
from evalkit.verbs.race.schedule import PlannedPass
from evalkit.verbs.tune.evidence import FRESH_STAGES, Evidence, Trial, evidence_in, trial_of

_MAX_DRAWN_ROWS = 6000
_MAX_DRAWN_CHARS = 30_000_000
_MAX_SEARCH_ROWS = 1000
_MIN_DRAWN_ROWS = 12
# A long row is among the longest, and exceeds the median both by the ratio and by the characters.
_MAX_LONG_ROW_SHARE = 0.01
_LONG_ROW_MEDIAN_RATIO = 3
_LONG_ROW_EXTRA_CHARS = 200
MIN_PANEL_ITEMS = 24
_QUEUE_ID_PREFIX = "queue-"  # keeps the rows' ids apart from those of a panel's items
# A timed pass needs so many requests a slot: one to fill it, one to time, one to keep it full.
_REQUESTS_PER_SLOT = 3
_MAX_SEARCH_ROWS_WITH_TEXT = 300
_STEPS = ("shorter answers", "panel", "concurrency and settings", "repeatability", "confirming")
_STAGE_TITLES: dict[Stage, str] = {
    "search": "Trying",
    "confirm": "Confirming",
    "repeat": "Checking whether the baseline varies",
    "load": "Checking repeatability",
    "panel": "Asking about the panel",
    "timing": "Timing",
    "long": "Timing long rows",
}


@dataclass(frozen=True)
class DrawnRows:
    """A tune's rows in a random order: first those for the search, then those for confirming."""

    items: list[Item]
    queue: Queue | None = None
    # Each row's position among the queue's rows that can be sent, and how many of those there are.
    ordinals: dict[str, int] = field(default_factory=dict)
    sendable: int | None = None

    @property
    def for_the_search(self) -> int:
        """How many of the rows the search gets."""
        return min(len(self.items) // 4, _MAX_SEARCH_ROWS)

    @property
    def long(self) -> list[str]:
        """The longest 1% of a queue's rows, as far as they are much longer than most."""
        lengths = {item.id: len(item.text) for item in self.items}
        count = math.ceil(_MAX_LONG_ROW_SHARE * len(lengths))
        longest = heapq.nlargest(count, lengths, key=lengths.__getitem__)
        middle = median(lengths.values())
        threshold = max(_LONG_ROW_MEDIAN_RATIO * middle, middle + _LONG_ROW_EXTRA_CHARS)
        return [row for row in longest if self.queue and lengths[row] > threshold]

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
        read = (row for batch in self.queue.batches() for row in _sendable_rows(batch))
        for ordinal, (number, texts) in enumerate(islice(read, size * (max(packs) + 1))):
            if ordinal // size in packs:
                packs[ordinal // size].append(
                    _queue_item(self.queue, _QUEUE_ID_PREFIX, number, texts)
                )
        # A short pack goes last, or it would shift the rows of the packs after it.
        in_order = sorted(packs.values(), key=lambda pack: len(pack) < size)
        return [item for pack in in_order for item in pack]


def draw_rows(
    panel: LoadedPanel, source: QueueSource | None, seed: int, beside_the_panel: bool
) -> DrawnRows:
    """Sample the queue, or shuffle the panel if there is none."""
    if source is None:
        drawn = DrawnRows(_shuffled(panel.items, seed))
    else:
        prefix = _QUEUE_ID_PREFIX if beside_the_panel else ""
        drawn = _sample_queue(Queue(source, list(panel.items[0].fields)), seed, prefix)
    if len(drawn.items) < _MIN_DRAWN_ROWS:
        raise InputError(
            f"a tune needs at least {_MIN_DRAWN_ROWS} rows with text, and has {len(drawn.items)}"
        )
    return drawn


def panel_items(panel: LoadedPanel | None, seed: int, per_label: int) -> list[str]:
    """Choose `per_label` items for each reference label, or more to reach about 24 in all."""
    if panel is None:
        return []
    by_label = group_by_key((item.label, item.id) for item in _shuffled(panel.items, seed))
    per_label = max(per_label, math.ceil(MIN_PANEL_ITEMS / len(by_label)))
    return [row for rows in by_label.values() for row in rows[:per_label]]


def _shuffled(items: Sequence[Item], seed: int) -> list[Item]:
    """Return the items in an order that depends only on their ids and the seed."""
    return sorted(items, key=lambda item: hashlib.sha256(f"{seed}:{item.id}".encode()).digest())


def _sendable_rows(batch: Batch) -> list[tuple[int, list[str]]]:
    """Return the number and the texts of each row that is neither empty nor too long."""
    rows = zip(batch.numbers, batch.texts, strict=True)
    return [(number, texts) for number, texts in rows if 0 < sum(map(len, texts)) <= MAX_ITEM_CHARS]


def _queue_item(queue: Queue, prefix: str, number: int, texts: list[str]) -> Item:
    return Item(f"{prefix}{queue.table.unit}-{number}", dict(zip(queue.fields, texts, strict=True)))


def _sample_queue(queue: Queue, seed: int, prefix: str) -> DrawnRows:
    """Draw a random sample of the queue, holding only the sample in memory.

    Each row gets a random rank, and the rows of lowest rank are kept.
    """
    draw = random.Random(seed).random
    total = 0
    held_chars = 0
    max_rank = 1.0
    held: list[tuple[float, int, Item]] = []  # a heap whose top is the first to be dropped

    def chars(item: Item) -> int:
        return sum(map(len, item.fields.values()))

    def add_batch(batch: Batch) -> None:
        nonlocal total, held_chars, max_rank
        for number, texts in _sendable_rows(batch):
            if (rank := draw()) < max_rank:
                item = _queue_item(queue, prefix, number, texts)
                heapq.heappush(held, (-rank, total, item))
                held_chars += chars(item)
                while (
                    len(held) > _MAX_DRAWN_ROWS or held_chars - chars(held[0][2]) > _MAX_DRAWN_CHARS
                ):
                    dropped, _, item = heapq.heappop(held)
                    held_chars -= chars(item)
                    max_rank = -dropped
            total += 1

    queue.scan(add_batch)
    held.sort(reverse=True)
    ordinals = {item.id: ordinal for _, ordinal, item in held}
    return DrawnRows([item for *_, item in held], queue, ordinals, total)


class TrialRunner(Protocol):
    """What the search and the confirmation need of the servers."""

    evidence: Evidence  # every trial so far
    facts: TuneFacts
    missed_any: bool  # some backend was away or refused us, so it was not searched

    @property
    def left_s(self) -> float:
        """How much of the budget is left."""

    def save(self, **changes: Any) -> None:
        """Change some of the facts, and store them."""

    def begin(self, step: str, needs_s: float | None = None) -> None:
        """Show which of the plan's steps is running, and say how long it should take."""

    async def variants_of(self, backend: str) -> list[str]:
        """Return the variants that a backend can take, starting it if need be; none if it fails."""

    async def run(
        self, condition: Condition, stage: Stage, rows: Sequence[str], *, timed: bool = True
    ) -> Trial | None:
        """Measure a trial, or return None if it cannot be measured."""

    def start_s(self, condition: Condition) -> float:
        """Estimate how long it would take to start a condition's server, given what is running."""

    def latency_s(self, setup: Setup) -> float:
        """Return how long one of a setup's requests took alone, in the preflight."""

    def rows_per_request(self, setup: Setup) -> int:
        """Return how many of the rows that `run` is given make one request."""

    def unseen(self, setup: Setup, rows: Sequence[str]) -> list[str]:
        """Return those of the rows that no cache would help the setup with."""


def rows_to_time(runner: TrialRunner, condition: Condition) -> int:
    """Return the fewest rows with which a trial can be timed without marked padding."""
    return _REQUESTS_PER_SLOT * condition.concurrency * runner.rows_per_request(condition.setup)


class LiveTrialRunner:
    """Runs each trial as a pass in an ordinary run folder."""

    def __init__(self, race: RaceRunner, drawn: DrawnRows, deadline: float) -> None:
        self._race = race
        self._plan = race.context.plan
        self._deadline = deadline
        self._drawn = drawn
        self._folder = race.context.writer.folder
        self._running: Condition | None = None  # the last whose server was used
        self._candidate: Condition | None = None  # the last condition that was not the reference
        self._prepared: set[str] = set()
        self._lost_backends: set[str] = set()  # backends that stayed away, or refused the account
        assert self._plan.panel
        assert race.manifest.tune
        self.facts = race.manifest.tune
        self.missed_any = False
        self._items = {item.id: item for item in drawn.items} if self.facts.keeps_rows_apart else {}
        stored = read_rows(self._folder)
        self._stored_rows = {row.id for row in stored}
        self._rows_with_text = sum(bool(row.fields) for row in stored)
        passes = (finished for _, finished in finished_passes(self._folder))
        self.evidence = evidence_in(race.manifest, self._plan.panel, self._plan.variants, passes)
        # A pass that was cut short has shown its rows to the server, and left no trial.
        self._interrupted_rows = self._stored_rows.difference(
            *(trial.answers for trial in self.evidence.trials)
        )

    @property
    def left_s(self) -> float:
        return self._deadline - clock.now()

    def save(self, **changes: Any) -> None:
        self.facts = replace(self.facts, spent_s=self.facts.budget_s - self.left_s, **changes)
        self._race.save(tune=self.facts)

    def begin(self, step: str, needs_s: float | None = None) -> None:
        if needs_s:
            times = f"{duration(needs_s)}, and {duration(max(self.left_s, 0))} is left"
            self._race.context.progress.say(f"{step.capitalize()} should take about {times}.")
        has_items = self.facts.keeps_rows_apart and self._plan.panel and self._plan.panel.references
        names = (name for name in _STEPS if name != "panel" or has_items or step == name)
        steps = (f"[{name}]" if name == step else name for name in names)
        self._race.context.progress.plan = f"Plan: {', '.join(steps)}"

    async def variants_of(self, backend: str) -> list[str]:
        session = self._race.sessions[backend]
        if backend not in self._prepared:
            self._prepared.add(backend)
            if not session.facts.ready:
                await self.aclose()
            conditions = await self._race.prepare(backend, searches_loads=False)
            self._running = next(iter(conditions), self._running)
            self._race.save()
            if not session.facts.ready and session.facts.problems[-1].code != "start_failed":
                self.missed_any = True
        if not session.facts.ready:
            return []
        return list(session.facts.setups)

    async def run(
        self, condition: Condition, stage: Stage, rows: Sequence[str], *, timed: bool = True
    ) -> Trial | None:
        race = self._race
        writer = race.context.writer
        name = condition.backend
        if not await self.variants_of(name) or name in self._lost_backends:
            return None
        if self._running and self._running.backend != name:
            await self.aclose()
        self._running = condition
        race.save(conditions=list(dict.fromkeys([*race.manifest.conditions, condition])))
        self._show_comparison(condition, stage)
        try:
            planned = self._plan_pass(condition, stage, rows, timed)
            error = await race.measure(planned, _STAGE_TITLES[stage])
        finally:
            self.save()
        if error and error.code != "start_failed":
            self._lost_backends.add(name)
            self.missed_any = True
            if name == self.evidence.baseline.backend:  # nothing can be compared without it
                raise WorkStopped(f"{name}: {self._plan.secrets.scrub(str(error))}")
        if error or (finished := writer.last_pass()).end.server_away:
            writer.set_aside_last_pass()
            return None
        trial = trial_of(finished, race.manifest, self._plan.variants)
        self.evidence.add(trial)
        return trial

    def start_s(self, condition: Condition) -> float:
        launcher = self._plan.launchers[condition.backend]
        running = self._running
        is_up = running is not None and running.backend == condition.backend
        if running and launcher.starts_for_each_load:
            is_up &= running.load == condition.load
        if is_up or not launcher.backend.managed:
            return 0.0
        backends = self._race.manifest.backends
        any_start = [seconds for facts in backends.values() for seconds in facts.startups_s]
        return max(backends[condition.backend].startups_s or any_start, default=0.0)

    def latency_s(self, setup: Setup) -> float:
        return self._race.sessions[setup.backend].facts.setups[setup.variant].latency_s or 0.0

    def rows_per_request(self, setup: Setup) -> int:
        return 1 if self.facts.keeps_rows_apart else self._variant(setup).items_per_request

    def pack_size(self, setup: Setup) -> int:
        """Return how many rows one of a setup's requests holds."""
        return self._variant(setup).pack_size

    def unseen(self, setup: Setup, rows: Sequence[str]) -> list[str]:
        if not self._race.sessions[setup.backend].facts.reuses_items:
            return list(rows)
        backends = self._plan.race.backends
        size = self.pack_size(setup)
        seen = self._interrupted_rows.union(
            *(
                trial.answers
                for trial in self.evidence.trials
                if backends[trial.condition.backend].urls == backends[setup.backend].urls
                if self.pack_size(trial.condition.setup) == size
            )
        )
        return [row for row in rows if row not in seen]

    async def aclose(self) -> None:
        """Let go of the server that was used last."""
        if self._running:
            await self._race.sessions[self._running.backend].aclose()

    def _variant(self, setup: Setup) -> TaskVariant:
        return self._plan.task_variant(setup.variant)

    def _plan_pass(
        self, condition: Condition, stage: Stage, rows: Sequence[str], timed: bool
    ) -> PlannedPass:
        """Plan a trial's pass, and store any of the queue's rows that it is the first to send."""
        is_fresh = len(self.unseen(condition.setup, rows)) == len(rows)
        variant = self._variant(condition.setup)
        are_queue_rows = self._items and self._drawn.ordinals.keys() >= set(rows)
        if variant.pack_size > 1 and are_queue_rows and stage != "long":
            packs = self._drawn.packs_with(rows, variant.pack_size)
            self._add_pack_neighbours([item for item in packs if item.id not in self._items])
            rows = [item.id for item in packs]
        if new := [row for row in rows if row in self._items and row not in self._stored_rows]:
            self._store_rows(new, stage)
        requests = math.ceil(len(rows) / variant.pack_size)
        timing: Timing = "padded"
        if not timed:
            timing = "none"
        elif stage == "long":
            timing = "burst"
        elif requests >= _REQUESTS_PER_SLOT * condition.concurrency:
            timing = "own_rows"
        elif self._items and rows[0] not in self._items:
            timing = "burst"  # the panel's few items are not worth any padding
        number = max((trial.round for trial in self.evidence.of(condition, stage)), default=0) + 1
        return PlannedPass(condition, number, stage, tuple(rows), timing, is_fresh)

    def _store_rows(self, rows: list[str], stage: Stage) -> None:
        """Store rows that are about to be sent, with their text while there is room for it.

        Most of the room is kept for the rows that `run --use` sends again.
        """
        limit = MAX_ROWS_WITH_TEXT if stage in FRESH_STAGES else _MAX_SEARCH_ROWS_WITH_TEXT
        room = max(limit - self._rows_with_text, 0)
        prompts = self._variant(self.evidence.baseline).prompts
        whole = [StoredRow(row, self._items[row].fields) for row in rows[:room]]
        keyed = [StoredRow(row, {}, key=key_of(prompts[row]).hex()) for row in rows[room:]]
        add_rows(self._folder, whole + keyed)
        self._stored_rows.update(rows)
        self._rows_with_text += len(whole)

    def _add_pack_neighbours(self, neighbours: list[Item]) -> None:
        """Render rows that were not drawn, and are needed only to fill packs."""
        if not neighbours:
            return
        self._items |= {item.id: item for item in neighbours}
        fields = fields_by_id(neighbours)
        for variant in self._plan.variants.values():
            assert isinstance(variant, TaskVariant)
            variant.prompts.update(render_prompts(variant.task.template, fields, "the queue"))

    def _show_comparison(self, condition: Condition, stage: Stage) -> None:
        """Show how many rows have been compared for the current candidate, and how many changed."""
        if not self.evidence.is_reference(condition):
            self._candidate = condition
        found = self.evidence.compare(self._trials_to_show(condition, stage))
        detail = ""
        if found.rows:
            changed = max(round((found.unweighted_share or 0) * found.rows), 0)
            variant = (self._candidate or condition).variant
            detail = f"{variant}: {counted(found.rows, 'row')} compared, {changed:,} changed"
            if self.evidence.baseline_is_noisy:
                detail += " beyond the baseline's own variation"
        self._race.context.progress.detail = detail

    def _trials_to_show(self, condition: Condition, stage: Stage) -> list[Trial]:
        """Return the candidate's trials whose comparison is shown while this trial runs."""
        evidence = self.evidence
        if self._candidate and stage == "confirm":
            return evidence.of(self._candidate, "confirm")
        if self._candidate and stage == "repeat":
            return evidence.of(self._candidate, "confirm") or evidence.trials_for_labels(
                self._candidate, "search"
            )
        if evidence.is_reference(condition):
            return []
        if stage in ("timing", "long"):
            return evidence.of(condition, "confirm")
        return evidence.trials_for_labels(condition, "search")
