"""The error rates and the power of the rule for "labels kept", in seeded simulations.

Each world has a source, a panel of it, a baseline and a candidate. The panel's answers go
through the code that `report` and `gate` use.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from evalkit.analysis.answers import AnswerTable
from evalkit.analysis.fixed_sample import FixedSample
from evalkit.data.freeze.sampling import (
    DEFAULT_EFFECTIVE_SIZE,
    balanced_quotas,
    proportional_quotas,
    topped_up_quotas,
)
from evalkit.store.race import Condition, Load
from evalkit.verbs.gate.result import check_labels
from evalkit.verbs.race.recommendation import RaceLabels
from tests.support.tables import table

EVEN = (1 / 3,) * 3
SKEWED = (0.7, 0.15, 0.08, 0.05, 0.02)
MANY_LABELS = (1 / 77,) * 77
BASELINE, CANDIDATE = (Condition(name, "default", Load(1)) for name in "ab")


@dataclass(frozen=True)
class World:
    """The truth about a pair of setups. Shares are of the source's rows."""

    items: int = 60
    source: tuple[float, ...] = EVEN  # each label's share
    sampling: str = "balanced"  # or proportional, or default: balanced, and then topped up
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


def _tables(world: World, truth: np.ndarray, draw: np.random.Generator) -> list[AnswerTable]:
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
    references = truth.astype(str).tolist() if world.accuracies else ()
    passes = (
        _flipped(draw, np.tile(side, (world.passes, 1)), world.noise, kinds) for side in usual
    )
    return [
        table(list(map(tuple, side.astype(str).T.tolist())), truth=references, name=name)
        for name, side in zip("ab", passes, strict=True)
    ]


def _panel(world: World) -> np.ndarray:
    """Return the true label of each item, drawn as `freeze` draws them."""
    rows = {(str(label), ""): round(share * 10**6) for label, share in enumerate(world.source)}
    divide = proportional_quotas if world.sampling == "proportional" else balanced_quotas
    counts = divide(rows, world.items, 0)
    if world.sampling == "default":
        counts = topped_up_quotas(counts, rows, rows, DEFAULT_EFFECTIVE_SIZE)
    return np.repeat([int(label) for label, _ in counts], list(counts.values()))


def simulate(world: World, runs: int, seed: int = 0) -> Rates:
    """Race and gate `runs` panels of the world."""
    draw, truth = np.random.default_rng(seed), _panel(world)
    weights = np.array(world.source)[truth] / np.bincount(truth)[truth]
    absent = max(np.delete(world.source, truth), default=0)
    sample = FixedSample(0.05, {str(row): weight for row, weight in enumerate(weights)}, absent)
    results = []
    for _ in range(runs):
        before, after = _tables(world, truth, draw)
        race = RaceLabels({BASELINE: before, CANDIDATE: after}, BASELINE, sample)
        reference, _ = race.reference_among([BASELINE, CANDIDATE])
        judged = race.judge(reference, CANDIDATE)
        is_confirmed = judged.confirmed_by is not None
        verdict = check_labels(before, after, sample).verdict
        is_provisional = not is_confirmed and not judged.violations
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


PANELS = {
    "even": (EVEN, "balanced", (60, 200)),
    "skewed, balanced": (SKEWED, "balanced", (60, 200)),
    "skewed, proportional": (SKEWED, "proportional", (60, 200)),
    "skewed, default": (SKEWED, "default", (200,)),
    "77 labels": (MANY_LABELS, "balanced", (60, 200, 308)),
}


def main() -> None:
    print(f"| truth | panel | items | {' | '.join(Rates._fields).replace('_', ' ')} |")
    for name, case in CASES.items():
        for kind, (source, sampling, sizes) in PANELS.items():
            for items in sizes if source is not MANY_LABELS or "no change" in name else ():
                world = replace(case, items=items, source=source, sampling=sampling)
                shown = " | ".join(f"{rate:.1%}" for rate in simulate(world, 1000))
                print(f"| {name} | {kind} | {len(_panel(world))} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
