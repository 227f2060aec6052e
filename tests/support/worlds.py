"""Made-up servers for a tune, as arithmetic: no request is sent, and no time passes."""

import asyncio
import contextlib
import random
from dataclasses import dataclass, field

from evalkit.analysis.tuning.evidence import Evidence, Trial
from evalkit.analysis.tuning.verdict import outcome_of
from evalkit.store.conditions import Setup
from evalkit.store.tuning import TuneFacts, TuneGoal
from evalkit.task.fields import Field
from evalkit.workflows.tune.loop import search_and_confirm
from evalkit.workflows.tune.search import Space


@dataclass
class World:
    space: Space
    variants: list
    rate: object  # of a condition
    change: object  # the share of a setup's labels
    noise: float = 0.0  # of a trial's rate
    flips: float = 0.0  # of any answer
    start_s: float = 0.0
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
            aim, Setup(next(iter(world.space.levels)), "default"), [Field("label")]
        )
        self._random, self._running, self._stored = random.Random(seed), None, {}

    def start_s(self, condition):
        return self.world.start_s * (self._running != condition.backend)

    def items_per_request(self, setup):
        return 1

    def can_repeat_rows(self, backend):
        return True

    async def variants_of(self, backend):
        return self.world.variants

    async def run(self, condition, stage, number, rows):
        if (key := (condition, stage, number)) not in self._stored:
            world, draw, rate = self.world, self._random, self.world.rate(condition)
            # With a lead-in and filler for each slot, and a warm-up.
            padding = 2 * condition.concurrency * (condition.concurrency > 1) + 1
            self.left_s -= self.start_s(condition) + (len(rows) + padding) / rate
            self._running = condition.backend
            if self.left_s < 0:
                self.left_s = 0
                raise Spent
            odd = world.change(condition.setup) + world.flips
            answers = {
                row: {"label": draw.choice("bc") if draw.random() < odd else "a"} for row in rows
            }
            seen = rate * draw.lognormvariate(0, world.noise)
            packs, times = [(row,) for row in rows], [condition.concurrency / rate]
            self._stored[key] = Trial(condition, stage, number, seen, answers, packs, times)
            self.evidence.add(self._stored[key])
        return self._stored[key]


def tuned(world, budget_s, seed=0, runner=ModelledTrialRunner, **aim):
    """The outcome, and the time that it took. An interrupted tune is resumed."""
    runner = runner(world, budget_s, seed, TuneGoal(**aim))
    saved = [TuneFacts(aim=runner.evidence.aim, search_rows=500, budget_s=budget_s)]
    with contextlib.suppress(Spent):
        while True:
            with contextlib.suppress(Interrupted):
                course = search_and_confirm(
                    runner, world.space, world.rows, saved[-1], save=saved.append
                )
                asyncio.run(course)
                break
    return outcome_of(runner.evidence, saved[-1], len(world.rows) - 500), budget_s - runner.left_s
