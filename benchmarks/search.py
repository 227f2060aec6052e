"""The search of `tune` itself, on made-up servers and a virtual clock."""

import random
from functools import cache
from itertools import product
from statistics import fmean

from evalkit.store.race import Condition, Load, Setting
from evalkit.store.study import read_study
from evalkit.verbs.tune.search import Space
from tests.support.worlds import World, tuned

LEVELS = [1, 2, 4, 8, 16]


def decoys(seed: int, *, one_is_true: bool) -> World:
    """Up to 20 faster variants that each change 6% of labels."""
    draw = random.Random(seed)
    names = [f"v{n}" for n in range(draw.randint(1, 20))] + ["true"] * one_is_true
    speeds = {"default": 1.0} | {name: draw.uniform(1.5, 5) for name in names}
    return World(
        space=Space({"a": [1]}, {}),
        variants=list(speeds),
        rate=lambda condition: 10 * speeds[condition.variant],
        change=lambda setup: 0.06 * setup.variant.startswith("v"),
        noise=0.05,
    )


def grid(seed: int) -> tuple[World, float]:
    """Two backends by 4 settings, 5 variants and 5 levels; and the best rate that keeps labels."""
    draw = random.Random(seed)
    settings = {
        f"{name}{x}{y}": Setting(name, {"x": x, "y": y})
        for name, x, y in product("ab", (0, 1), (0, 1))
    }
    variants = {"default": 1.0} | {f"v{n}": draw.uniform(1.5, 5) for n in range(4)}
    harmful = {name for name in [*list(variants)[1:], "ax", "bx"] if draw.random() < 0.4}
    slots = {name: draw.choice([1, 2, 4, 8, 16]) for name in "ab"}

    @cache
    def effect(*part: object) -> float:
        """Each setting has its own, and so does each pairing with a variant."""
        return random.Random(f"{seed}{part}").lognormvariate(0, 0.05 if len(part) > 3 else 0.3)

    def rate(condition: Condition) -> float:
        family, values = settings[condition.backend].backend, settings[condition.backend].values
        settings_effect = effect(family, "x", values["x"]) * effect(family, "y", values["y"])
        batch = min(condition.concurrency, slots[family]) ** 0.8
        return (
            settings_effect
            * effect(condition.backend, condition.variant, 0, 0)
            * variants[condition.variant]
            * batch
        )

    def change(setup: object) -> float:
        setting = settings[setup.backend]
        return 0.3 * (
            setup.variant in harmful or (setting.values["x"] and f"{setting.backend}x" in harmful)
        )

    every = [Condition(*parts[:2], Load(parts[2])) for parts in product(settings, variants, LEVELS)]
    space = Space(dict.fromkeys(settings, LEVELS), settings)
    world = World(space, list(variants), rate, change, noise=0.05, start_s=20)
    return world, max(rate(condition) for condition in every if not change(condition.setup))


def first_study() -> tuple[World, float]:
    """With starts of three minutes; and the time of the default race of 60 items."""
    rates = {
        (row.backend, row.concurrency): row.requests_per_s
        for row in read_study("dgx-spark-classification").rows
    }
    levels = {
        name: sorted(level for backend, level in rates if backend == name) for name, _ in rates
    }
    passes_s = sum(
        (60 + (2 * level if level > 1 else 0)) / rate for (_, level), rate in rates.items()
    )
    warm_s = sum(3 / rates[name, 1] for name in levels)
    world = World(
        Space(levels, {}),
        ["default"],
        lambda condition: rates[condition.backend, condition.concurrency],
        lambda _: 0,
        noise=0.03,
        start_s=180,
    )
    return world, 3 * (passes_s + warm_s) + 4 * 180 * len(levels)


def main() -> None:
    for one_is_true, count in ((False, 1000), (True, 200)):
        worlds = ((decoys(n, one_is_true=one_is_true), n) for n in range(count))
        chosen = [tuned(world, 3600, seed)[0].winner.condition.variant for world, seed in worlds]
        wrong, true = (
            fmean(variant.startswith("v") for variant in chosen),
            chosen.count("true") / count,
        )
        print(f"with {one_is_true:d} true setup: a wrong one wins {wrong:.1%}, the true {true:.1%}")
    near, errors = [], []
    for seed in range(200):
        world, best = grid(seed)
        winner = tuned(world, 3600, seed)[0].winner
        rate = world.rate(winner.condition)
        near.append(not world.change(winner.condition.setup) and rate >= 0.9 * best)
        errors.append(winner.valid_per_s / rate - 1)
    print(f"the winner has 90% of the best rate: {fmean(near):.1%}; bias {fmean(errors):+.2%}")
    world, race_s = first_study()
    print(f"the first study's race takes {race_s / 60:.0f} min")
    for share in (6, 8, 10):
        found, spent_s = tuned(world, race_s / share)
        print(f"1/{share}: {found.verdict}, {found.winner.condition}, in {spent_s / 60:.0f} min")


if __name__ == "__main__":
    main()
