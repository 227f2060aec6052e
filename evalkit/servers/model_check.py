"""Tell whether a server still has the same model, by asking about rows that it answered before.

A name, a size or a path misses a model that was trained again. Only a digest of the weights spares
this check.

A row whose label differs is asked once more. It has *changed* if it repeats the new label, and
*varies* if it does not. Noise gives both about equally often, and another model gives changes.
"""

import asyncio
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, cycle, islice
from typing import NamedTuple

from evalkit.analysis.answers import Labels, by_row
from evalkit.execution.sender import Requester
from evalkit.servers.server import ServerChanged
from evalkit.store.passes import Pass
from evalkit.store.race import Condition, Setup
from evalkit.task.variant import TaskVariant
from evalkit.text import counted

ROWS = 20
MOST_REQUESTS = 25
_FIRST_ROWS = 12
_KEPT_FOR_EACH_LABEL = 40
_MOST_CHARS = 8_000_000  # of the rows that are kept
_FEWEST_CHANGES = 3
_RISK = 0.013  # of a false alarm at the first check; the kth has 1/k² of it
_DOUBT = 0.2
# Before any noise is seen, it is taken to change one row in so many.
_NOISE_AT_TEMPERATURE_0 = 20
_NOISE_WHEN_SAMPLING = 4


class KnownAnswer(NamedTuple):
    """A row's labels, and the request that gave them."""

    row: str
    labels: Labels
    pack: Mapping[str, str]  # the prompt of each row of the request, by its id


class Tally(NamedTuple):
    """How many rows were asked again, and on how many of them the labels changed or varied."""

    rows: int = 0
    changed: int = 0
    varied: int = 0

    def plus(self, other: "Tally") -> "Tally":
        """Return the sum of two tallies."""
        return Tally(*map(sum, zip(self, other, strict=True)))

    def __str__(self) -> str:
        return (
            f"{self.changed} of {counted(self.rows, 'row')} that it had answered get another label"
        )


class OtherAnswers(ServerChanged):
    """A model gives other labels than it did, though its server says that it is the same."""

    def __init__(self, found: Tally) -> None:
        super().__init__(f"the model has changed: {found}")
        self.found = found


class KnownAnswers:
    """The first few answers with each label, from which a check draws its rows."""

    def __init__(self, answers: Iterable[KnownAnswer] = (), noise: Tally | None = None) -> None:
        self.noise = noise or Tally()  # that was seen among them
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
        if self._chars > _MOST_CHARS:
            return False
        self._counts[label] += 1
        return self._counts[label] <= _KEPT_FOR_EACH_LABEL

    def keep(self, answer: KnownAnswer) -> None:
        """Keep an answer for which there is room."""
        self._by_label[next(iter(answer.labels.values()))].append(answer)
        self._chars += sum(map(len, answer.pack.values())) + _MOST_CHARS // 10_000

    def draw(self) -> list[KnownAnswer]:
        """Take each label's next answers, in proportion to how often it was given.

        More of a rare label would hold more noise, since noise is what gives many such labels.
        """
        size = min(ROWS, len(self))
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

    Its other loads, and the setups that are `alike`, show which those are.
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
    answers = by_row(given)
    repeated = [labels for labels in answers.values() if len(labels) > 1]
    noise = Tally(2 * len(repeated), varied=sum(labels[0] != labels[1] for labels in repeated))
    steady = [row for row in own if answers[row].count(answers[row][0]) == len(answers[row])]
    random.shuffle(steady)
    steady.sort(key=lambda row: len(answers[row]) == 1)
    return KnownAnswers(map(own.__getitem__, steady), noise)


async def ask_again(
    requester: Requester,
    variant: TaskVariant,
    known: Sequence[KnownAnswer],
    concurrency: int,
    is_alarming: Callable[[Tally], bool] = lambda _: False,
) -> Tally:
    """Ask about some known rows within 25 requests. A row without a valid answer is not counted.

    Nothing is asked where the rows are too few to show a change. So few requests are a lighter load
    than `concurrency`. If the result `is_alarming`, the changed rows are asked again under that.
    """
    if len(known) < _FEWEST_CHANGES:
        return Tally()
    slots = asyncio.Semaphore(concurrency)
    replicas = cycle(requester.replicas)
    changed: list[KnownAnswer] = []

    async def labels_now(answer: KnownAnswer, *, is_reversed: bool = False) -> Labels:
        # A label that depends on its place in the pack then varies, and has not changed.
        rows = list(answer.pack)[:: -1 if is_reversed else 1]
        (request,) = variant.shape.requests({row: answer.pack[row] for row in rows}, 0)
        async with slots:
            response = await requester.sender.send(request, "check", next(replicas))
        return variant.read(response)[rows.index(answer.row)].labels

    async def tally_of(some: Sequence[KnownAnswer], requests: int) -> Tally:
        first = await _together(map(labels_now, some))
        differing = [n for n, labels in enumerate(first) if labels and labels != some[n].labels]
        # Rows after the last that can be asked once more are left out.
        spare = requests - len(some)
        counted_rows = first[: differing[spare]] if len(differing) > spare else first
        second = await _together(labels_now(some[n], is_reversed=True) for n in differing[:spare])
        repeated = [n for n, labels in zip(differing, second, strict=False) if labels == first[n]]
        changed.extend(some[n] for n in repeated)
        return Tally(sum(map(bool, counted_rows)), len(repeated), len(second) - len(repeated))

    found = await tally_of(known[:_FIRST_ROWS], MOST_REQUESTS)
    left = MOST_REQUESTS - len(known[:_FIRST_ROWS]) - found.changed - found.varied
    found = found.plus(await tally_of(known[_FIRST_ROWS:][: max(left - 2, 0)], left))
    if concurrency <= _FIRST_ROWS or not changed or not is_alarming(found):
        return found
    before = list(islice(cycle(known), max(concurrency - len(changed), 0)))
    loaded = await _together(map(labels_now, [*before, *changed, *before]))
    as_they_were = sum(
        labels == answer.labels
        for answer, labels in zip(changed, loaded[len(before) :], strict=False)
    )
    return found.plus(Tally(0, -as_they_were, as_they_were))


async def _together(requests: Iterable[Coroutine[None, None, Labels]]) -> list[Labels]:
    """Await some requests together. If one raises, end the others and raise its error."""
    tasks = list(map(asyncio.ensure_future, requests))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@dataclass
class ModelEvidence:
    """What the checks of one server have shown. Changes that leave a doubt are carried over."""

    noise: Tally
    doubted: Tally = field(default_factory=Tally)
    checks: int = 0

    @classmethod
    def before_any_check(cls, variant: TaskVariant, seen: Tally | None = None) -> "ModelEvidence":
        """Begin with the noise that the task's temperature suggests, and any that was `seen`."""
        rows = _NOISE_WHEN_SAMPLING if variant.task.temperature else _NOISE_AT_TEMPERATURE_0
        return cls(Tally(rows, varied=1).plus(seen or Tally()))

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
    def has_changed(self) -> bool:
        """Whether more rows have changed than noise explains."""
        is_enough = self.doubted.changed >= _FEWEST_CHANGES
        return is_enough and self.chance <= _RISK / self.checks**2

    def is_alarming(self, found: Tally) -> bool:
        """Return whether a further check with this result would show a change."""
        return ModelEvidence(self.noise, self.doubted.plus(found), self.checks + 1).has_changed

    def require_no_change(self) -> None:
        """Raise OtherAnswers if the model has changed."""
        if self.has_changed:
            raise OtherAnswers(self.doubted)

    def add(self, found: Tally) -> bool:
        """Count a check, and return whether it leaves no doubt that the model is the same."""
        if not found.rows:
            return False
        self.checks += 1
        self.doubted = self.doubted.plus(found)
        if self.chance < _DOUBT:
            return False
        self._take_for_noise()
        return True

    def allow_for(self, control: Tally) -> None:
        """Count as noise what was found in answers that the present model has given itself."""
        if 2 * control.changed >= control.rows:
            return  # they are another model's too
        self.noise = self.noise.plus(control)
        if control.changed - control.varied >= _FEWEST_CHANGES:
            self._take_for_noise()

    def _take_for_noise(self) -> None:
        self.noise = self.noise.plus(self.doubted)
        self.doubted = Tally()
