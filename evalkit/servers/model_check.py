"""Tell whether a server still has the same model, by asking about rows that it answered before.

A name, a size or a path misses a model that was trained again. Only a digest of the weights spares
this check.

A row whose label differs is asked once more. It has *changed* if it repeats the new label, and
*varies* if it does not. Noise gives both about equally often, and another model gives changes.
Another model may be so noisy that it gives both, so a jump in their sum counts as a change too.
"""

import asyncio
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, cycle, islice
from typing import NamedTuple

from evalkit.analysis.answers import Labels
from evalkit.analysis.statistics import group_by_key
from evalkit.execution.sender import Requester
from evalkit.servers.server import ServerChanged
from evalkit.store.passes import Pass
from evalkit.store.race import Condition, Setup
from evalkit.task.variant import TaskVariant
from evalkit.text import counted

CHECK_ROWS = 20
_MAX_REQUESTS = 25
_FIRST_BATCH_ROWS = 12
_MAX_KEPT_PER_LABEL = 40
_MAX_KEPT_CHARS = 8_000_000
_MIN_CHANGES = 3
_FALSE_ALARM_RISK = 0.013  # of a false alarm at the first check; the kth has 1/k² of it
_DOUBTFUL_CHANCE = 0.2  # changes that noise explains with less chance than this are carried over
_MIN_JUMP_SHARE = 0.4  # of the rows, that differ in a jump
_JUMP_RISK = 0.004
# Before any noise is seen, it is taken to change one row in so many.
_ROWS_PER_FLIP_GREEDY = 20
_ROWS_PER_FLIP_SAMPLING = 4


class KnownAnswer(NamedTuple):
    """A row's labels, and the request that gave them."""

    row: str
    labels: Labels
    pack: Mapping[str, str]  # the prompt of each row of the request, by its id


class RecheckCounts(NamedTuple):
    """How many rows were asked again, and on how many of them the labels changed or varied."""

    rows: int = 0
    changed: int = 0
    varied: int = 0

    def plus(self, other: "RecheckCounts") -> "RecheckCounts":
        """Return the sum of both counts."""
        return RecheckCounts(*map(sum, zip(self, other, strict=True)))

    def __str__(self) -> str:
        rows = counted(self.rows, "row")
        return f"{self.changed + self.varied} of {rows} that it had answered get another label"


class ModelChanged(ServerChanged):
    """A model's labels have changed, although its server reports the same identity."""

    def __init__(self, found: RecheckCounts) -> None:
        super().__init__(f"the model has changed: {found}")
        self.found = found


class KnownAnswers:
    """The first few answers with each label, from which a check draws its rows."""

    def __init__(
        self, answers: Iterable[KnownAnswer] = (), noise: RecheckCounts | None = None
    ) -> None:
        self.noise = noise or RecheckCounts()  # that was seen among them
        self._by_label: defaultdict[str | None, deque[KnownAnswer]] = defaultdict(deque)
        self._counts = Counter[str | None]()
        self._chars = 0
        for answer in answers:
            if self.has_room_for(next(iter(answer.labels.values()))):
                self.keep(answer)

    def __len__(self) -> int:
        return sum(map(len, self._by_label.values()))

    def has_room_for(self, label: str | None) -> bool:
        """Count an answer's label, and return whether to keep the answer."""
        if self._chars > _MAX_KEPT_CHARS:
            return False
        self._counts[label] += 1
        return self._counts[label] <= _MAX_KEPT_PER_LABEL

    def keep(self, answer: KnownAnswer) -> None:
        """Keep an answer for which there is room."""
        self._by_label[next(iter(answer.labels.values()))].append(answer)
        self._chars += sum(map(len, answer.pack.values())) + _MAX_KEPT_CHARS // 10_000

    def draw(self) -> list[KnownAnswer]:
        """Return the next sample of answers, stratified by how often each label was given.

        Oversampling a rare label would add noise, since many such labels come from noise.
        """
        size = min(CHECK_ROWS, len(self))
        offset = random.random()
        total = self._counts.total()
        drawn = []
        taken = 0
        for label, end in zip(self._counts, accumulate(self._counts.values()), strict=True):
            answers = self._by_label[label]
            wanted = int(offset + size * end / total) - taken
            drawn += list(answers)[:wanted]
            answers.rotate(-wanted)
            taken += wanted
        random.shuffle(drawn)
        return drawn


def answers_in(
    passes: Iterable[Pass],
    variants: Mapping[str, TaskVariant],
    condition: Condition,
    alike: Collection[Setup] = (),
) -> KnownAnswers:
    """Collect a condition's answers in a run, leaving out rows whose labels were seen to vary.

    Variation is judged across its setup's loads, and across the setups that are `alike`.
    """
    own: dict[str, KnownAnswer] = {}
    given = []
    for stored in passes:
        sent = stored.start.condition
        if stored.end.server_away or sent.setup not in (condition.setup, *alike):
            continue
        variant = variants[sent.variant]
        for response in stored.scored:
            pack = {row: variant.prompts.get(row, "") for row in response.items}
            for row, parsed in zip(response.items, variant.read(response), strict=True):
                if parsed.labels:
                    given.append((row, sorted(map(str, parsed.labels.values()))))
                if parsed.labels and sent == condition and all(pack.values()):
                    own.setdefault(row, KnownAnswer(row, parsed.labels, pack))
    answers = group_by_key(given)
    repeated = [labels for labels in answers.values() if len(labels) > 1]
    noise = RecheckCounts(
        2 * len(repeated), varied=sum(labels[0] != labels[1] for labels in repeated)
    )
    steady = [row for row in own if answers[row].count(answers[row][0]) == len(answers[row])]
    random.shuffle(steady)
    steady.sort(key=lambda row: len(answers[row]) == 1)
    return KnownAnswers(map(own.__getitem__, steady), noise)


async def ask_again(
    requester: Requester,
    variant: TaskVariant,
    known: Sequence[KnownAnswer],
    concurrency: int,
    is_alarming: Callable[[RecheckCounts], bool] = lambda _: False,
) -> RecheckCounts:
    """Ask about known rows again, in up to 25 requests, and count changed and varied labels.

    A row without a valid answer is not counted. Nothing is asked if the rows are too few to show a
    change. These few requests are a lighter load than `concurrency`, so if the result
    `is_alarming`, the changed rows are asked again under the full load.
    """
    if len(known) < _MIN_CHANGES:
        return RecheckCounts()
    slots = asyncio.Semaphore(concurrency)
    replicas = cycle(requester.replicas)
    changed: list[KnownAnswer] = []

    async def labels_now(answer: KnownAnswer, *, is_reversed: bool = False) -> Labels:
        """Send a known answer's request again, and return its row's labels."""
        # A label that depends on its place in the pack then varies, and has not changed.
        rows = list(answer.pack)
        if is_reversed:
            rows.reverse()
        (request,) = variant.shape.requests({row: answer.pack[row] for row in rows}, 0)
        async with slots:
            response, _ = await requester.sender.send_within_limits(
                request, "check", next(replicas)
            )
        return variant.read(response)[rows.index(answer.row)].labels

    async def recheck(some: Sequence[KnownAnswer], requests: int) -> RecheckCounts:
        """Ask about each row, and once more where it differs, in up to `requests` requests."""
        first = await _gather_or_cancel(map(labels_now, some))
        differing = [n for n, labels in enumerate(first) if labels and labels != some[n].labels]
        # Rows after the last that can be asked once more are left out.
        spare = requests - len(some)
        counted_rows = first
        if len(differing) > spare:
            counted_rows = first[: differing[spare]]
        second = await _gather_or_cancel(
            labels_now(some[n], is_reversed=True) for n in differing[:spare]
        )
        repeated = [n for n, labels in zip(differing, second, strict=False) if labels == first[n]]
        changed.extend(some[n] for n in repeated)
        return RecheckCounts(
            sum(map(bool, counted_rows)), len(repeated), len(second) - len(repeated)
        )

    found = await recheck(known[:_FIRST_BATCH_ROWS], _MAX_REQUESTS)
    left = _MAX_REQUESTS - len(known[:_FIRST_BATCH_ROWS]) - found.changed - found.varied
    found = found.plus(await recheck(known[_FIRST_BATCH_ROWS:][: max(left - 2, 0)], left))
    if concurrency <= _FIRST_BATCH_ROWS or not changed or not is_alarming(found):
        return found
    before = list(islice(cycle(known), max(concurrency - len(changed), 0)))
    loaded = await _gather_or_cancel(map(labels_now, [*before, *changed, *before]))
    reverted = sum(
        labels == answer.labels
        for answer, labels in zip(changed, loaded[len(before) :], strict=False)
    )
    # The load explains those. They count as noise only as far as they offset the other changes.
    return found.plus(RecheckCounts(0, -reverted, min(reverted, len(changed) - reverted)))


async def _gather_or_cancel(requests: Iterable[Coroutine[None, None, Labels]]) -> list[Labels]:
    """Await requests together. If one raises, cancel the others and raise its error."""
    tasks = list(map(asyncio.ensure_future, requests))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@dataclass
class ModelEvidence:
    """The combined result of one server's checks. Doubtful changes carry over to the next."""

    noise: RecheckCounts
    doubted: RecheckCounts = field(default_factory=RecheckCounts)
    checks: int = 0
    expects_no_jump: bool = False  # false in a first look at a server's noise

    @classmethod
    def before_any_check(
        cls, variant: TaskVariant, seen: RecheckCounts | None = None
    ) -> "ModelEvidence":
        """Begin with the noise that the task's temperature suggests, and any that was `seen`."""
        rows = _ROWS_PER_FLIP_SAMPLING if variant.task.temperature else _ROWS_PER_FLIP_GREEDY
        noise = RecheckCounts(rows, varied=1).plus(seen or RecheckCounts())
        return cls(noise, expects_no_jump=seen is not None)

    @property
    def chance(self) -> float:
        """The probability that noise alone changes as many rows.

        Changes and variations are taken for Poisson events of one rate, so that the changes'
        share of all of them is binomial (Przyborowski and Wilenski 1940).
        """
        rows, changed, varied = self.doubted
        share = rows / (2 * rows + self.noise.rows)
        events = changed + varied + self.noise.changed + self.noise.varied - 1
        return 1 - math.fsum(
            math.comb(events, count) * share**count * (1 - share) ** (events - count)
            for count in range(changed)
        )

    @property
    def has_jumped(self) -> bool:
        """Whether far more rows differ than the noise so far explains, by Fisher's exact test."""
        rows, changed, varied = self.doubted
        differing = changed + varied
        if not self.expects_no_jump or differing < max(_MIN_JUMP_SHARE * rows, _MIN_CHANGES):
            return False
        events = differing + self.noise.changed + self.noise.varied
        ways = sum(
            math.comb(rows, count) * math.comb(self.noise.rows, events - count)
            for count in range(differing, events + 1)
        )
        return ways <= _JUMP_RISK * math.comb(rows + self.noise.rows, events)

    @property
    def has_changed(self) -> bool:
        """Whether more rows have changed than noise explains."""
        if self.has_jumped:
            return True
        is_enough = self.doubted.changed >= _MIN_CHANGES
        return is_enough and self.chance <= _FALSE_ALARM_RISK / self.checks**2

    def is_alarming(self, found: RecheckCounts) -> bool:
        """Return whether a further check with this result would show a change."""
        return replace(self, doubted=self.doubted.plus(found), checks=self.checks + 1).has_changed

    def require_no_change(self) -> None:
        """Raise ModelChanged if the model has changed."""
        if self.has_changed:
            raise ModelChanged(self.doubted)

    def add(self, found: RecheckCounts) -> bool:
        """Count a check, and return whether it leaves no doubt that the model is the same."""
        if not found.rows:
            return False
        self.checks += 1
        self.doubted = self.doubted.plus(found)
        if self.chance < _DOUBTFUL_CHANCE or self.has_jumped:
            return False
        self._count_doubted_as_noise()
        return True

    def allow_for(self, control: RecheckCounts) -> None:
        """Add to the noise a control: a recheck of answers that the current model gave."""
        if 2 * control.changed >= control.rows or self.has_jumped:
            return  # they are another model's too
        self.noise = self.noise.plus(control)
        if control.changed - control.varied >= _MIN_CHANGES:
            self._count_doubted_as_noise()

    def _count_doubted_as_noise(self) -> None:
        self.noise = self.noise.plus(self.doubted)
        self.doubted = RecheckCounts()
        self.expects_no_jump = True
