"""What evalkit costs away from a server: starting, and reporting on large runs."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pandas as pd

import evalkit
from benchmarks.process import watch
from benchmarks.simulator import EVALKIT
from tests.support import stored
from tests.support.helpers import labelled

_BACKENDS, _LEVELS, _REPEATS = "ab", [1, 2, 4, 8, 16], 5


def seconds_to_run(command: list[str]) -> float:
    times = []
    for _ in range(21):
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return median(times)


def write_run(folder: Path, responses: int) -> Path:
    """A made-up run in which no two answers have the same text, so none is judged from memory."""
    count = responses // (len(_BACKENDS) * len(_LEVELS) * _REPEATS)
    rows = [{"text": f"item {n} " + "word " * 100, "label": "xyz"[n % 3]} for n in range(count)]
    frozen = evalkit.freeze(
        pd.DataFrame(rows), folder / "panel", text="text", label="label", size="all"
    )
    chance = random.Random(0).random

    def script(asked: stored.Asked) -> dict:
        text = labelled(asked.reference if chance() > 0.01 else "x", f"{chance()} " + "why " * 70)
        tokens = {"prompt_tokens": 150, "output_tokens": 88, "cached_tokens": 20}
        return stored.answer(text=text, seconds=1 + chance(), **tokens)

    backends = dict.fromkeys(_BACKENDS, stored.Scripted(script, identity={"simulated": True}))
    return stored.write_run(
        folder / "run", backends, panel=frozen, concurrency=_LEVELS, repeats=_REPEATS
    )


def main() -> None:
    floor_s = seconds_to_run([sys.executable, "-c", "import click"])
    help_s = seconds_to_run([str(Path(sys.executable).with_name("evalkit")), "--help"])
    print(f"evalkit --help: {help_s * 1000:.0f} ms, {help_s / floor_s:.1f} times `import click`")
    for responses in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            usage = watch([*EVALKIT, "report", write_run(Path(scratch), responses)], Path(scratch))
        print(f"reporting {responses:,} responses: {usage.wall_s:.1f} s, {usage.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
