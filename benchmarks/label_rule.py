"""The error rates and the power of the rule for "labels kept", in seeded simulations.

Each world has a source, a balanced panel of it, a baseline and a candidate. The panel's answers go
through the code that `report` and `gate` use.
"""

import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.comparison.rule import PairedField
from evalkit.analysis.decide.reference import RaceLabels
from evalkit.analysis.gate.checks import check_labels
from evalkit.analysis.scoring.columns import Column
from evalkit.record.conditions import Condition, Load
from evalkit.task.fields import Field

EVEN = (1 / 3,) * 3
SKEWED = (0.7, 0.15, 0.08, 0.05, 0.02)
MANY_LABELS = (1 / 77,) * 77
BASELINE, CANDIDATE = (Condition(name, "default", Load(1)) for name in "ab")


@dataclass(frozen=True)
class World:
    """The truth about a pair of setups. Shares are of the source's rows."""

    items: int = 60
    source: tuple[float, ...] = EVEN  # each label's share
    changed: float = 0.0  # rows that the candidate gives another label
    in_commonest: bool = False  # all of those have the commonest label
    accuracies: tuple[float, float] | None = None  # with independent errors, and reference labels
    noise: float = 0.0  # the chance that any one answer is another label
    passes: int = 1


class Rates(NamedTuple):
    """The share of simulations with each result."""

    confirmed: float
    provisional: float
    gate_passes: float
    gate_fails: float


def _flipped(
    draw: np.random.Generator, labels: np.ndarray, chance: object, kinds: int
) -> np.ndarray:
    steps = (draw.random(labels.shape) < chance) * draw.integers(1, kinds, labels.shape)
    return (labels + steps) % kinds


def _columns(world: World, truth: np.ndarray, draw: np.random.Generator) -> list[Column]:
    kinds = len(world.source)
    if world.accuracies:
        usual = [_flipped(draw, truth, 1 - accuracy, kinds) for accuracy in world.accuracies]
    elif world.in_commonest:
        usual = [
            truth,
            _flipped(draw, truth, (truth == 0) * world.changed / world.source[0], kinds),
        ]
    else:
        usual = [truth, _flipped(draw, truth, world.changed, kinds)]
    references = truth.astype(str).tolist() if world.accuracies else [None] * world.items
    passes = (
        _flipped(draw, np.tile(side, (world.passes, 1)), world.noise, kinds) for side in usual
    )
    return [Column(Field("label"), side.astype(str).tolist(), references) for side in passes]


def simulate(world: World, runs: int, seed: int = 0) -> Rates:
    """Race and gate `runs` panels of the world."""
    draw, truth = np.random.default_rng(seed), np.arange(world.items) % len(world.source)
    weights = np.array(world.source)[truth] / np.bincount(truth)[truth]
    absent = max(world.source[world.items :], default=0)
    sample, results = FixedSample(0.05, weights.tolist(), absent), []
    for _ in range(runs):
        before, after = _columns(world, truth, draw)
        race = RaceLabels({BASELINE: [before], CANDIDATE: [after]}, BASELINE, sample)
        evidence, violations = race.judge([BASELINE, CANDIDATE])[CANDIDATE]
        is_confirmed = evidence.confirmed_by is not None
        verdict = check_labels([PairedField(after.field, before.rows, after.rows)], sample).verdict
        is_provisional = not is_confirmed and not violations
        results.append((is_confirmed, is_provisional, verdict == "pass", verdict == "fail"))
    return Rates(*np.mean(results, axis=0).tolist())


NOISY = {"noise": 0.01, "passes": 3}
CASES = {
    "6% change": World(changed=0.06),
    "6% change, in the commonest label": World(changed=0.06, in_commonest=True),
    "6% change, 1% noise": World(changed=0.06, **NOISY),
    "90% against 80% right": World(accuracies=(0.9, 0.8)),
    "no change": World(),
    "no change, 1% noise": World(**NOISY),
    "no change, 5% noise": World(noise=0.05, passes=3),
    "1% change": World(changed=0.01),
    "2% change": World(changed=0.02),
    "10% change, 1% noise": World(changed=0.1, **NOISY),
    "both 90% right": World(accuracies=(0.9, 0.9)),
}


def main() -> None:
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print(f"| truth | source | items | {' | '.join(Rates._fields).replace('_', ' ')} |")
    for name, case in CASES.items():
        sources = {"even": EVEN, "skewed": SKEWED}
        sources |= {"77 labels": MANY_LABELS} if name.startswith("no change") else {}
        for kind, source in sources.items():
            for items in (60, 200, 308) if source is MANY_LABELS else (60, 200):
                rates = simulate(replace(case, items=items, source=source), runs)
                shown = " | ".join(f"{rate:.1%}" for rate in rates)
                print(f"| {name} | {kind} | {items} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
