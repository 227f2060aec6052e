"""Whether noise hides a shift in label shares, in a race, a gate, a tune and a job.

On 30% of the rows the baseline varies between two labels. The candidate gives the commoner of them
more often, so that the shares move by a known amount.
"""

import random
import sys
from statistics import fmean

from benchmarks.file_check import File, Labeller, noisy, simulated_check, usual
from evalkit.analysis.fixed_sample import FixedSample
from evalkit.task.answers import Field
from evalkit.verbs.gate.result import check_labels
from evalkit.verbs.race.recommendation import RaceLabels
from evalkit.verbs.tune.search import Space
from tests.support.tables import table
from tests.support.worlds import World, tuned

VARYING, COMMONER = 0.3, 0.6
Outcome = tuple[str, float | None]  # pass, fail or inconclusive; and any bound that is stated


def varying(commoner: float) -> Labeller:
    """Give the varying rows `a` with this chance, and otherwise `b`."""
    return lambda at, draw: "ab"[draw.random() >= commoner] if at < VARYING else usual(at, draw)


def shifted(shift: float) -> File:
    """A file whose label shares move by `shift`."""
    return File(100_000, varying(COMMONER), varying(COMMONER + shift / VARYING))


def _panel(file: File, seed: int, items: int) -> list:
    draw = random.Random(seed)
    places, fields = [draw.random() for _ in range(items)], [Field("label", file.labels)]
    return [
        table([tuple(side(at, draw) for _ in range(3)) for at in places], fields=fields, name=name)
        for name, side in (("a", file.reference), ("b", file.candidate))
    ]


def race(file: File, seed: int, items: int = 200) -> Outcome:
    before, after = _panel(file, seed, items)
    tables = {before.condition: before, after.condition: after}
    found = RaceLabels(tables, before.condition, FixedSample(0.05)).judge(*tables)
    verdict = "fail" if found.violations else "pass" if found.confirmed_by else "inconclusive"
    return verdict, found.labels.at_most


def gate(file: File, seed: int, items: int = 200) -> Outcome:
    found = check_labels(*_panel(file, seed, items), FixedSample(0.05))
    return found.verdict, found.at_most


def tune(file: File, seed: int) -> Outcome:
    def label_of(setup, row, draw):
        side = file.reference if setup.variant == "default" else file.candidate
        return side(random.Random(f"{seed} {row}").random(), draw)

    rates = {"default": 10, "short": 30}
    world = World(
        Space({"a": [1]}, {}),
        list(rates),
        lambda condition: rates[condition.variant],
        lambda _: 0,
        queue_rows=100_000,
        label_of=label_of,
        labels=file.labels,
    )
    _, short = tuned(world, 3600, seed)[0].tried
    verdict = {"confirmed": "pass", "labels": "fail"}.get(short.status, "inconclusive")
    return verdict, short.changed_at_most


def job(file: File, seed: int) -> Outcome:
    found, _ = simulated_check(file, seed)
    return found.verdict, found.at_most if found.verdict == "pass" else None


def understated(verb, shift: float, draws: int, **options) -> float:
    """Return how often a verb states a bound under the true shift."""
    outcomes = (verb(shifted(shift), seed, **options) for seed in range(draws))
    return fmean(bound is not None and bound < shift for _, bound in outcomes)


def main(draws: int = 1000) -> None:
    print("| verb | bound under a shift of 3% | 6% | 12% | 5% noise: passes | fails |")
    for verb, options in (
        (race, {"items": 60}),
        (race, {}),
        (gate, {"items": 60}),
        (gate, {}),
        (tune, {}),
        (job, {}),
    ):
        wrong = [understated(verb, shift, draws, **options) for shift in (0.03, 0.06, 0.12)]
        verdicts = [verb(noisy(0.05), seed, **options)[0] for seed in range(draws)]
        shares = [*wrong, *(verdicts.count(verdict) / draws for verdict in ("pass", "fail"))]
        print(
            f"| {verb.__name__} {options} | {' | '.join(f'{s:.1%}' for s in shares)} |", flush=True
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
