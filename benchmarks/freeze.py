"""Time and peak memory of drawing 1,000 items from large files. Linux or macOS.

python benchmarks/freeze.py [--rows 100000 1000000] [--formats csv jsonl parquet xlsx]
"""

import argparse
import csv
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

COLUMNS = ["id", "text", "label"]
DRAWN = 1000


def made_up_rows(count: int) -> Iterator[list[str]]:
    """Distinct texts of 500 characters, with commas, quotes, line breaks and non-ASCII letters."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=2 + n % 8)) for n in range(2000)]
    words += ["well,", '"quite"', "so\nthen", "café", "it\u2019s"] * 10
    prose = " ".join(chance.choices(words, k=200_000))
    for number in range(count):
        start = chance.randrange(len(prose) - 500)
        text = f"{number} {prose[start : start + 500]}"[:500]
        yield [str(number), text, chance.choice(["positive", "neutral", "negative"])]


def write_source(path: Path, count: int) -> None:
    rows = made_up_rows(count)
    records = (dict(zip(COLUMNS, row, strict=True)) for row in rows)
    if path.suffix == ".parquet":
        import pyarrow.parquet

        schema = pyarrow.schema([(name, pyarrow.string()) for name in COLUMNS])
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            while batch := list(islice(records, 100_000)):
                writer.write_table(pyarrow.Table.from_pylist(batch))
    elif path.suffix == ".xlsx":
        import openpyxl

        workbook = openpyxl.Workbook(write_only=True)
        sheet = workbook.create_sheet()
        sheet.append(COLUMNS)
        for row in rows:
            sheet.append(row)
        workbook.save(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if path.suffix == ".jsonl":
                file.writelines(json.dumps(record) + "\n" for record in records)
            else:
                csv.writer(file).writerow(COLUMNS)
                csv.writer(file).writerows(rows)


def measure(source: Path) -> tuple[float, float, str]:
    """Seconds, peak resident megabytes and the digest of one whole `evalkit freeze` process."""
    command = [sys.executable, "-m", "evalkit", "freeze", str(source), "--json"]
    command += ["--text", "text", "--label", "label", "--id", "id", "--size", str(DRAWN)]
    command += ["-o", str(source.with_name("panel"))]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        result = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    assert result["items"] == DRAWN
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak_bytes / 1e6, result["digest"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    formats = ["csv", "jsonl", "parquet", "xlsx"]
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats[:3])
    arguments = parser.parse_args()
    print("| format | rows | seconds | peak MB | digest |\n| --- | ---: | ---: | ---: | --- |")
    for name in arguments.formats:
        for count in arguments.rows:
            with tempfile.TemporaryDirectory() as folder:
                source = Path(folder) / f"source.{name}"
                # In a process of its own: a child's peak memory starts from its parent's.
                with ProcessPoolExecutor(1) as writer:
                    writer.submit(write_source, source, count).result()
                seconds, peak_mb, digest = measure(source)
            row = f"| {name} | {count:,} | {seconds:.1f} | {peak_mb:,.0f} | {digest[:8]} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
