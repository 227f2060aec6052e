"""The time of `report --history` on 100 made-up runs."""

import random
import tempfile
from pathlib import Path

from benchmarks.process import watch
from benchmarks.simulator import EVALKIT
from tests.support import stored
from tests.support.helpers import LABELS, labelled

_RUNS, _NEW_VERSION_AT, _NEW_WEIGHTS_AT = 100, 40, 70


def write_runs(folder: Path, items: int) -> list[Path]:
    """Weekly runs with 1% noise. A new version is faster, and new weights change labels."""
    chance = random.Random(0)

    def backend(week: int) -> stored.Scripted:
        is_new, is_small = week >= _NEW_VERSION_AT, week >= _NEW_WEIGHTS_AT
        seconds = chance.uniform(0.97, 1.03) * (0.75 if is_new else 1)

        def script(asked: stored.Asked) -> dict:
            is_other = chance.random() < 0.01 or (is_small and asked.number % 12 == 0)
            label = LABELS[(asked.number + 1) % 3] if is_other else asked.reference
            text = labelled(label, f"{chance.random()} " + "why " * 30)
            return stored.answer(text=text, seconds=seconds * chance.uniform(0.5, 1.5))

        identity = {"version": "2" if is_new else "1", "quantization": "Q4" if is_small else "Q8"}
        return stored.Scripted(script, identity=identity | {"simulated": True})

    return stored.weekly(stored.FakeRuns(folder), [backend(n + 1) for n in range(_RUNS)], items)


def main() -> None:
    print("| runs | items | text | page |")
    for items in (200, 1000):
        with tempfile.TemporaryDirectory() as scratch:
            command = [*EVALKIT, "report", *write_runs(Path(scratch), items), "--history"]
            costs = [
                watch([*command, "--format", name], Path(scratch)) for name in ("text", "html")
            ]
        cells = " | ".join(f"{usage.wall_s:.1f} s, {usage.peak_mb:.0f} MB" for usage in costs)
        print(f"| {_RUNS} | {items:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
