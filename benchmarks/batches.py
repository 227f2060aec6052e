"""`label --batch` on a long queue, against a mock provider: its time and its memory.

Usage: python -m benchmarks.batches [ROWS]
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.label import write_queue
from benchmarks.process import watch
from tests.support.helpers import EVALKIT, LABELS
from tests.support.provider import Provider, in_a_thread


def main(rows: int = 1_000_000) -> None:
    provider = Provider()
    provider.text_for = lambda _: '{"label": "neutral"}'
    with tempfile.TemporaryDirectory() as scratch, in_a_thread(provider, 3000) as url:
        folder = Path(scratch)
        queue = write_queue(folder / "queue.csv", ({"text": f"item {n}"} for n in range(rows)))
        flags = ["--labels", ",".join(LABELS), "--backend", url, "--batch", "--price", "2,8"]
        job = [*EVALKIT, "label", queue, *flags, "--json", "-o", folder / "out.csv"]
        usage = watch(job, folder, limit_s=3000)
    summary = json.loads(usage.output)
    assert summary["outcomes"] == {"valid": rows} and set(provider.paid.values()) == {1}
    print("| rows | batches | CPU seconds | peak MB | estimate, against the bill |")
    share = summary["estimated_cost"] / provider.bill
    used = f"{usage.cpu_s:.0f} | {usage.peak_mb:.0f}"
    print(f"| {rows:,} | {len(provider.sizes)} | {used} | {share:.1%} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
