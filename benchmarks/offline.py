"""What evalkit costs away from a server: starting, and reporting on large runs."""

import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import pandas as pd

import evalkit
from benchmarks.process import watch
from benchmarks.simulator import EVALKIT
from tests.support import stored
from tests.support.helpers import labelled

_REPEATS = 5
# Responses, backends, levels and labels.
_RUNS = [(100_000, 2, 5, 3), (1_000_000, 2, 5, 3), (96_000, 20, 8, 3), (96_000, 20, 8, 1000)]


def seconds_to_run(command: list[str]) -> float:
    times = []
    for _ in range(21):
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return median(times)


def write_run(folder: Path, responses: int, setups: int, levels: int, labels: int) -> Path:
    """A made-up run in which no two answers have the same text, so none is judged from memory."""
    count = responses // (setups * levels * _REPEATS)
    rows = [
        {"text": f"item {n} " + "word " * 100, "label": f"x{n % labels}"}
        for n in range(max(count, labels))
    ]
    with warnings.catch_warnings(action="ignore"):  # that most of 1,000 labels have no item
        frozen = evalkit.freeze(
            pd.DataFrame(rows), folder / "panel", text="text", label="label", size=count
        )
    chance = random.Random(0).random

    def script(asked: stored.Asked) -> dict:
        label = asked.reference if chance() > 0.01 else f"x{int(chance() * labels)}"
        text = labelled(label, f"{chance()} " + "why " * 70)
        tokens = {"prompt_tokens": 150, "output_tokens": 88, "cached_tokens": 20}
        return stored.answer(text=text, seconds=1 + chance(), **tokens)

    backends = {
        f"b{n}": stored.Scripted(script, identity={"simulated": True}) for n in range(setups)
    }
    return stored.write_run(
        folder / "run",
        backends,
        panel=frozen,
        concurrency=[2**n for n in range(levels)],
        repeats=_REPEATS,
    )


def main() -> None:
    floor_s = seconds_to_run([sys.executable, "-c", "import click"])
    help_s = seconds_to_run([str(Path(sys.executable).with_name("evalkit")), "--help"])
    print(f"evalkit --help: {help_s * 1000:.0f} ms, {help_s / floor_s:.1f} times `import click`")
    print("| responses | conditions | labels | text | page |")
    for responses, setups, levels, labels in _RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            run = write_run(folder := Path(scratch), responses, setups, levels, labels)
            formats = [
                watch([*EVALKIT, "report", run, "--format", format_name], folder)
                for format_name in ("text", "html")
            ]
        costs = " | ".join(f"{usage.wall_s:.1f} s, {usage.peak_mb:.0f} MB" for usage in formats)
        print(f"| {responses:,} | {setups * levels} | {labels:,} | {costs} |", flush=True)


if __name__ == "__main__":
    main()
