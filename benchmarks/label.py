"""Labelling a long queue: its memory, and its rate against the one that a race measured."""

import csv
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.process import watch
from benchmarks.simulator import EVALKIT, simulator

SIZES = (200_000, 2_000_000)
SLOW_WORDS, SLOW_S = 100_000, 60


def write_queue(path: Path, rows: int, *, with_a_slow_row: bool) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        for n in range(rows):
            is_slow = with_a_slow_row and n == 0
            writer.writerow([n, "so " * SLOW_WORDS if is_slow else f"Where is order {n}?", n % 3])


def main(sizes: tuple[int, ...] = SIZES) -> None:
    timings = {"first_token_s": 0.05, "per_word": SLOW_S / SLOW_WORDS, "tokens": 1}
    with simulator(slots=128, **timings) as url, tempfile.TemporaryDirectory() as scratch:
        folder, backend = Path(scratch), f"--backend=sim={url}"
        queue, panel, run = folder / "queue.csv", folder / "panel", folder / "run"
        write_queue(queue, 5000, with_a_slow_row=False)
        columns = ["--text", "text", "--label", "label", "--size", "all"]
        watch([*EVALKIT, "freeze", queue, *columns, "-o", panel], folder)
        watch([*EVALKIT, "run", "--panel", panel, "-c", 128, backend, "-o", run], folder)
        print("| rows | rows a second | of the measured rate | peak MB |")
        for rows in sizes:
            write_queue(queue, rows, with_a_slow_row=True)
            job = ["label", queue, "--use", run, backend, "-o", folder / f"{rows}.csv", "--json"]
            usage = watch([*EVALKIT, *job], folder, limit_s=3000)
            result = json.loads(usage.output)
            assert result["outcomes"] == {"valid": rows}
            share = result["forecast_s"] / usage.wall_s
            print(f"| {rows:,} | {rows / usage.wall_s:,.0f} | {share:.1%} | {usage.peak_mb:.0f} |")


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1:])) or SIZES)
