"""Made-up servers for a tune, as arithmetic: no request is sent, and no time passes."""

import asyncio
import contextlib
import random
from dataclasses import dataclass, field

from msgspec.structs import replace

from evalkit.store.manifest import TuneFacts, TuneGoal
from evalkit.store.race import Load, Setup
from evalkit.task.answers import Field
from evalkit.verbs.tune.evidence import Evidence, Trial, rows_of
from evalkit.verbs.tune.loop import TuningLoop
from evalkit.verbs.tune.result import outcome_of
from evalkit.verbs.tune.search import Space


@dataclass
class World:
    space: Space
    variants: list
    rate: object  # of a condition
    change: object  # the share of a setup's labels
    noise: float = 0.0  # of a trial's rate
    flips: float = 0.0  # of any answer
    start_s: float = 0.0
    caches: bool = False
    queue_rows: int | None = None
    change_by_load: object = lambda concurrency: 0
    label_of: object = None  # of a setup, a row and a random generator, in place of `change`
    labels: tuple = ("a", "b", "c")
    rows: list = field(default_factory=lambda: [str(n) for n in range(3000)])


class Spent(Exception):
    pass


class Interrupted(Exception):
    pass


class ModelledTrialRunner:
    missed_any = False

    def __init__(self, world, budget_s, seed, aim):
        self.world, self.left_s, self.seed = world, budget_s, seed
        self.evidence = Evidence(
            aim, Setup(next(iter(world.space.levels)), "default"), [Field("label", world.labels)]
        )
        self.facts = TuneFacts(
            aim=aim,
            queue_rows=world.queue_rows,
            search_rows=500,
            drawn_rows=len(world.rows),
            budget_s=budget_s,
        )
        self._random, self._running, self._warm = random.Random(seed), None, set()

    def save(self, **changes):
        self.facts = replace(self.facts, **changes)

    def begin(self, step, needs_s=None):
        pass

    def start_s(self, condition):
        return self.world.start_s * (self._running != condition.backend)

    def latency_s(self, setup):
        return 1 / self.world.rate(setup.under(Load(self.world.space.levels[setup.backend][0])))

    def rows_per_request(self, setup):
        return 1

    def unseen(self, setup, rows):
        there = (t for t in self.evidence.trials if t.condition.backend == setup.backend)
        seen = rows_of(there) if self.world.caches else ()
        return [row for row in rows if row not in seen]

    async def variants_of(self, backend):
        return self.world.variants

    async def run(self, condition, stage, rows, *, timed=True):
        world, draw, rate, slots = (
            self.world,
            self._random,
            self.world.rate(condition),
            condition.concurrency,
        )
        if self.start_s(condition):
            self._warm.clear()
        # Both ends of a pass run at a lower load, unless it has too few rows and gets padding.
        lost = slots * max(1 - 1 / self.latency_s(condition.setup) / rate, 0)
        lost = 2 * slots if timed and slots > 1 and len(rows) < 3 * slots else lost
        lost += 0 if condition.setup in self._warm else 1
        self._warm.add(condition.setup)
        self.left_s -= self.start_s(condition) + (len(rows) + lost) / rate
        self._running = condition.backend
        if self.left_s < 0:
            self.left_s = 0
            raise Spent
        odd = (
            world.change(condition.setup)
            + world.flips
            + world.change_by_load(condition.concurrency)
        )
        answers = {
            row: {"label": draw.choice("bc") if draw.random() < odd else "a"} for row in rows
        }
        if world.label_of:
            answers = {row: {"label": world.label_of(condition.setup, row, draw)} for row in rows}
        seen = rate * draw.lognormvariate(0, world.noise) if timed else None
        number, packs = len(self.evidence.of(condition, stage)) + 1, [(row,) for row in rows]
        self.evidence.add(
            trial := Trial(condition, stage, number, seen, answers, packs, [slots / rate])
        )
        return trial


def tuned(world, budget_s, seed=0, runner=ModelledTrialRunner, more_s=(), **aim):
    """The outcome, and the time that it took. It is resumed if stopped, and with `more_s`."""
    runner, panel = runner(world, budget_s, seed, TuneGoal(**aim)), [f"p{n}" for n in range(24)]
    for added_s in (0, *more_s):
        runner.left_s += added_s
        runner.save(budget_s=runner.facts.budget_s + added_s)
        with contextlib.suppress(Spent):
            while True:
                with contextlib.suppress(Interrupted):
                    asyncio.run(TuningLoop(runner, world.space, world.rows, lambda _: panel).run())
                    break
    return outcome_of(runner.evidence, runner.facts), runner.facts.budget_s - runner.left_s
