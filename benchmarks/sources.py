"""`label` from a CSV, a Parquet file and a DataFrame, against a race and a plain script.

Usage: python -m benchmarks.sources [ROWS...]. Two million rows take a quarter of an hour each.
"""

import json
import sys
import tempfile
from pathlib import Path

import evalkit
from benchmarks.label import short_rows, write_queue
from benchmarks.process import Usage, watch
from benchmarks.simulator import EVALKIT, light_server

CONCURRENCY, MAX_SCRIPT_ROWS = 128, 10_000
SOURCES = ("csv", "parquet", "frame")
# The time to import pandas and to read the frame is the user's own, and is left out.
FROM_A_FRAME = """
import sys, time, pandas
frame, began = pandas.read_parquet(sys.argv[1]), time.perf_counter()
import evalkit
job = dict(panel=sys.argv[2], backends=sys.argv[3], concurrency=int(sys.argv[4]), quiet=True)
assert (evalkit.label(frame, **job).to_pandas()["outcome"] == "valid").all()
print(time.perf_counter() - began)
"""


def label(folder: Path, rows: int, source: str) -> Usage:
    (own := folder / f"{source}{rows}").mkdir()
    queue = folder / f"{rows}.{'csv' if source == 'csv' else 'parquet'}"
    with light_server("delayed") as url:
        if source == "frame":
            job = [sys.executable, "-c", FROM_A_FRAME, queue, folder / "panel", url, CONCURRENCY]
            usage = watch(job, own, limit_s=3000)
            usage.wall_s = float(usage.output)
            return usage
        flags = ["--panel", folder / "panel", "--backend", url, "-c", CONCURRENCY, "--json"]
        job = [*EVALKIT, "label", queue, *flags, "-o", own / f"out.{source}"]
        usage = watch(job, own, limit_s=3000)
    assert json.loads(usage.output)["outcomes"] == {"valid": rows}
    return usage


def script_s(folder: Path, rows: int) -> float:
    with light_server("delayed") as url:
        script = [sys.executable, Path(__file__).with_name("plain_script.py"), url]
        files = [folder / "panel", folder / f"{rows}.csv", folder / "labels.json"]
        return watch([*script, *files, CONCURRENCY], folder).wall_s


def main(*sizes: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        items = write_queue(folder / "items.csv", short_rows(5000, with_a_slow_row=False))
        panel = evalkit.freeze(items, folder / "panel", text="text", labels=[*"abc"], size="all")
        with light_server("delayed") as url:
            race = {"backends": url, "concurrency": CONCURRENCY, "output": folder / "race"}
            report = evalkit.run(panel=panel, quiet=True, **race).report().to_dict()
        raced = report["conditions"][0]["valid_per_s"]
        print(f"The race measures {raced:,.0f} rows a second.\n")
        print("| rows | from | seconds | script | of the raced rate | peak MB |")
        for rows in sizes or (20, 10_000, 200_000, 2_000_000):
            for suffix in ("csv", "parquet"):
                write_queue(folder / f"{rows}.{suffix}", short_rows(rows, with_a_slow_row=False))
            theirs = f"{script_s(folder, rows):.2f}" if rows <= MAX_SCRIPT_ROWS else ""
            for source in SOURCES:
                usage = label(folder, rows, source)
                share = f"{rows / usage.wall_s / raced:.1%}"
                cells = [f"{rows:,}", source, f"{usage.wall_s:.2f}", theirs, share]
                peak_mb = max(mb for _, mb in usage.tree_mb)
                print(f"| {' | '.join(cells)} | {peak_mb:.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
