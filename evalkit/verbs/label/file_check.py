"""Confirm a setup on random rows of the file that it is about to label."""

import dataclasses
import heapq
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, closing
from itertools import chain, islice
from typing import Protocol

import msgspec
from msgspec.structs import replace

from evalkit import clock
from evalkit.analysis.answers import AnswerTable, Labels
from evalkit.analysis.compare import ALPHA, Comparison, compare
from evalkit.analysis.growing_sample import GrowingSample, sample_until_decided
from evalkit.analysis.lost_labels import MAX_ROWS_FOR_RARE_LABELS, ROWS_TO_SHOW_RARE
from evalkit.data.queue import Queue
from evalkit.store.journal import key_of
from evalkit.verbs.label.backlog import Row, SpillFile
from evalkit.verbs.label.labeller import ModelLabeller
from evalkit.verbs.label.setup import CheckPlan

PackAround = Callable[[Row], list[Row]]

# Each is divided by the tolerance. The first block confirms a setup that changes nothing.
_FIRST_BLOCK_FACTOR = 6
_MAX_ROWS_FACTOR = 60
_MAX_BLOCKS_FOR_HALF_TOLERANCE = 3  # first blocks
SHARED_RISK = ALPHA / 2
_SMALLEST_TOLERANCE = 0.01  # for those sizes
_MAX_COUNTED_KEYS = 50_000
_FAIL_MARGIN = 1.645  # standard errors; a wrong "changed" stops a job, so it takes some evidence


def first_block(tolerance: float) -> int:
    """Return the number of rows that a check begins with."""
    return math.ceil(_FIRST_BLOCK_FACTOR / max(tolerance, _SMALLEST_TOLERANCE))


def most_rows(tolerance: float, *, has_passed: bool = True) -> int:
    """Return the number of rows after which a check gives up, which is more for a rare label."""
    for_the_bound = math.ceil(_MAX_ROWS_FACTOR / max(tolerance, _SMALLEST_TOLERANCE))
    if has_passed:
        return max(for_the_bound, MAX_ROWS_FOR_RARE_LABELS)
    return for_the_bound


class SampledAnswers(Protocol):
    """Both sides' answers to random rows. A row's id is its place in the sample."""

    def tables(self) -> tuple[AnswerTable, AnswerTable]:
        """Return the reference's answers so far, and the candidate's."""

    async def ask(self, block: range) -> None:
        """Have both sides answer further rows."""

    async def repeat(self, rows: list[str]) -> None:
        """Have the reference answer some rows again."""


async def check_in_blocks(
    answers: SampledAnswers,
    queue_rows: int,
    tolerance: float,
    *,
    is_shared: bool = False,
    alpha: float = ALPHA,
    resize_block: Callable[[Comparison, int], int] = lambda _, rows: rows,
) -> Comparison:
    """Compare more and more random rows until there is a verdict, or the rows run out.

    If the tolerance `is_shared` with a cascade, the check goes on a little for a bound that leaves
    half of it. `resize_block` may change the size of the next block, and 0 ends the check.
    """
    first = first_block(tolerance)
    rows = 0

    def compared(aim: float = tolerance) -> Comparison:
        sample = GrowingSample(aim, alpha, margin=_FAIL_MARGIN, is_census=rows == queue_rows)
        return compare(*answers.tables(), sample)

    def aimed_at(found: Comparison) -> Comparison:
        """Return the comparison to decide next: at half the tolerance, if a cascade shares it."""
        if is_shared and found.verdict == "pass" and rows < _MAX_BLOCKS_FOR_HALF_TOLERANCE * first:
            return compared(tolerance / 2)
        return found

    def next_block(found: Comparison) -> int:
        if not rows:
            return first
        if (aimed := aimed_at(found)).verdict == "inconclusive":
            needed = (aimed.rows_needed or math.inf) - found.requests
            return int(min(max(needed, first // 3), 2 * first))
        if any(not label.items for label in found.labels_in_doubt):  # one has not been seen yet
            return max(ROWS_TO_SHOW_RARE - found.rows, 1)
        return math.ceil(rows / 4)

    async def add_rows(found: Comparison) -> bool:
        nonlocal rows
        most = min(queue_rows, most_rows(tolerance, has_passed=found.verdict == "pass"))
        if not tolerance and most < queue_rows:  # only the whole queue could pass
            most = first
        if rows >= most or (rows and not found.rows):
            return False
        if not (block := range(rows, min(rows + resize_block(found, next_block(found)), most))):
            return False
        rows = block.stop
        await answers.ask(block)
        return True

    found = await sample_until_decided(
        compared, add_rows, answers.repeat, lambda found: aimed_at(found).verdict != "inconclusive"
    )
    if found.verdict == "pass" and found.labels_in_doubt:
        return dataclasses.replace(found, verdict="inconclusive")
    return found


class _SampledRow(msgspec.Struct, array_like=True):
    """A sampled row, with the pack that the job would send it in."""

    position: int
    texts: list[str]
    key: bytes
    pack: list[Row] = []


class QueueSample:
    """Random rows of a queue in a random order. They wait in a temporary file.

    Rows that are added at the queue's end leave the order of the others as it is.
    """

    def __init__(
        self, queue: Queue, candidate: ModelLabeller, size: int, pack_around: PackAround | None
    ) -> None:
        self._pack_around = pack_around
        self._spilled = SpillFile(_SampledRow)
        self._indexes = dict[int, int]()  # in that file, by a row's place in the sample
        draw = random.Random(repr(next(queue.texts()))).random
        ordinals = heapq.nsmallest(size, range(queue.rows_with_text), key=lambda _: draw())
        turns = {ordinal: turn for turn, ordinal in enumerate(ordinals)}
        texts: list[str] = []

        def rows_with_text() -> Iterator[tuple[int, list[str]]]:
            nonlocal texts
            for position, texts in queue.texts():
                if any(texts):
                    yield position, texts

        pack = dict[bytes, Row]()
        waiting = dict[int, _SampledRow]()
        counted_keys = set[bytes]()
        first_bytes = min(256 * _MAX_COUNTED_KEYS // queue.rows_with_text + 1, 256)  # of those keys
        for ordinal, row in enumerate(candidate.rows(rows_with_text())):
            if len(pack) == candidate.variant.pack_size and row.key not in pack:
                self._store(waiting, pack)
            pack.setdefault(row.key, row)
            if row.key[0] < first_bytes:
                counted_keys.add(row.key)
            if ordinal in turns:
                waiting[turns[ordinal]] = _SampledRow(row.position, texts, row.key)
        self._store(waiting, pack)
        self.size = len(turns)
        self.distinct_rows = len(counted_keys) * 256 // first_bytes  # estimated, in a long queue

    def rows(self, turns: Iterable[int]) -> Iterator[_SampledRow]:
        """Yield the rows at these places in the sample's order."""
        return (self._spilled[self._indexes[turn]] for turn in turns)

    def close(self) -> None:
        """Delete the temporary file."""
        self._spilled.close()

    def _store(self, waiting: dict[int, _SampledRow], pack: dict[bytes, Row]) -> None:
        """Write the sampled rows of a pack that is complete, and empty both arguments."""
        for turn, drawn in waiting.items():
            own = pack[drawn.key]
            rows = self._pack_around(own) if self._pack_around else list(pack.values())
            self._indexes[turn] = self._spilled.append(replace(drawn, pack=rows))
        waiting.clear()
        pack.clear()


class JobAnswers:
    """Both sides' answers to a sample of the queue. The candidate's count towards the job."""

    def __init__(
        self,
        sample: QueueSample,
        candidate: ModelLabeller,
        reference: ModelLabeller,
        other_rows: Iterator[Row],
        *,
        is_at_another_load: bool = False,
        keeps_reference: bool = False,
    ) -> None:
        """`other_rows` keep the candidate's server under its whole load around each block.

        If it `is_at_another_load` than the run chose, stored answers say nothing of that load.
        If it `keeps_reference`, the reference's first answers are stored as the job's own.
        """
        self._keeps_reference = keeps_reference
        self._is_at_another_load = is_at_another_load
        self._sample = sample
        self._other_rows = other_rows
        self._candidate = candidate
        self._reference = reference
        self._context = candidate.context
        self._given: dict[str, list[Labels | None]] = {}
        self._expected: dict[str, list[Labels | None]] = {}
        self.new_keys: list[bytes] = []  # of the candidate's answers that the check asked for

    def tables(self) -> tuple[AnswerTable, AnswerTable]:
        reference = self._reference
        candidate = self._candidate
        return (
            AnswerTable(
                reference.server.condition,
                reference.variant.fields,
                self._expected,
                planned_repeats=1,
            ),
            AnswerTable(candidate.server.condition, candidate.variant.fields, self._given),
        )

    async def ask(self, block: range) -> None:
        candidate = self._candidate
        progress = self._context.progress
        progress.returned = 0
        status = f"answers for rows {block.start + 1} to {block.stop}"
        answers = len(block) * (candidate.variant.pack_size + 1)
        with progress.showing("Checking", answers, lambda: status):
            await self._close_unless_shared(self._reference)
            packs = (
                [row._replace(key=self._key(row.key)) for row in drawn.pack]
                for drawn in self._sample.rows(block)
            )
            runs = chain([self._padding(block)], packs, [self._padding(block)])
            await candidate.label(map(self._noting_new_keys, runs))
            given = candidate.labels_of(
                [self._key(drawn.key) for drawn in self._sample.rows(block)]
            )
            self._given |= {str(turn): [labels] for turn, labels in zip(block, given, strict=True)}
            await self._close_unless_shared(candidate)
            await self._ask_the_reference(block, repeat=0)

    async def repeat(self, rows: list[str]) -> None:
        before = self._reference.newly_valid
        await self._ask_the_reference(list(map(int, rows)), repeat=1)
        self._reference.newly_valid = before  # these label no row

    async def aclose(self) -> None:
        """Let go of the reference's server, if it is not the candidate's."""
        await self._close_unless_shared(self._reference)

    def _key(self, key: bytes) -> bytes:
        """Return the key under which the candidate's answer to a sampled row is stored."""
        if not self._is_at_another_load:
            return key
        return key_of(key.hex(), self._candidate.server.condition.concurrency)

    def _padding(self, block: range) -> Iterator[Row]:
        """Yield a request's worth of unanswered rows for each slot, if the loads differ."""
        candidate = self._candidate
        slots = candidate.server.condition.concurrency
        if slots > self._reference.server.condition.concurrency:
            sampled = {row.position for drawn in self._sample.rows(block) for row in drawn.pack}
            others = (row for row in self._other_rows if row.position not in sampled)
            new = (row for row in others if not candidate.answers.get([row.key]))
            yield from islice(new, slots * candidate.variant.pack_size)

    def _noting_new_keys(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows unchanged, and record the keys of those that have no answer yet."""
        for row in rows:
            if not self._candidate.answers.get([row.key]):
                self.new_keys.append(row.key)
            yield row

    async def _close_unless_shared(self, labeller: ModelLabeller) -> None:
        if self._candidate.session is not self._reference.session:
            await labeller.session.aclose()  # two servers that evalkit starts may share a GPU

    async def _ask_the_reference(self, turns: Sequence[int], repeat: int) -> None:
        """Get the reference's first or second answer to each of these rows."""
        began = clock.now()
        reference = self._reference
        is_random = bool(reference.variant.task.temperature)
        keys = []

        def rows() -> Iterator[Row]:
            texts = ((drawn.position, drawn.texts) for drawn in self._sample.rows(turns))
            for drawn, row in zip(self._sample.rows(turns), reference.rows(texts), strict=True):
                key = key_of(row.prompt, (2 * row.position if is_random else 0) + repeat)
                if self._keeps_reference:
                    key = drawn.key + repeat * b"again"  # no row has a key of that length
                keys.append(key)
                yield row._replace(key=key)

        await reference.label([rows()])
        for turn, key in zip(turns, keys, strict=True):
            self._expected.setdefault(str(turn), []).extend(reference.labels_of([key]))
        if repeat or not self._keeps_reference:
            self._context.header.checking_s += clock.now() - began


async def verify(
    candidate: ModelLabeller,
    reference: ModelLabeller,
    plan: CheckPlan,
    pack_around: PackAround | None = None,
) -> Comparison:
    """Compare the candidate with the reference on the queue. Changed labels are not kept.

    A cascade gives `pack_around`, as it does not pack rows with their neighbours.
    """
    queue = candidate.context.queue
    size = min(queue.rows_with_text, most_rows(plan.tolerance))
    with closing(QueueSample(queue, candidate, size, pack_around)) as sample:
        answers = JobAnswers(
            sample,
            candidate,
            reference,
            candidate.all_rows(),
            is_at_another_load=plan.is_at_another_load,
        )
        async with aclosing(answers):
            found = await check_in_blocks(
                answers,
                queue.rows_with_text,
                plan.tolerance,
                is_shared=bool(pack_around),
                alpha=SHARED_RISK if pack_around else ALPHA,
            )
    if found.verdict == "fail":
        candidate.answers.delete(answers.new_keys)
    return found
