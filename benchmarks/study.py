"""Simulators fitted to the first study's timings, sped up, and run through `reproduce`.

This tests the instrument. It is no reproduction of the study.
"""

import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import evalkit
from benchmarks.simulator import simulator
from evalkit.store.study import read_study

STUDY = "dgx-spark-classification"
_TOKENS = 3


def fitted_behaviours(speed: float) -> dict[str, dict[str, Any]]:
    """For each backend, a server whose batches take as long as the published ones, over `speed`."""
    study = read_study(STUDY)
    behaviours = {}
    for name in dict.fromkeys(row.backend for row in study.rows):
        rows = [row for row in study.rows if row.backend == name]
        alone_s = 1 / rows[0].requests_per_s
        queues = rows[-1].ttft_p50_s > alone_s
        # A batch of 60 at concurrency c is ceil(60 / c) waves, each as long as one reply.
        reply_s = {
            row.concurrency: 60 / row.requests_per_s / math.ceil(60 / row.concurrency)
            for row in rows
        }
        behaviours[name] = {
            "slots": 1 if queues else 8,
            "tokens": _TOKENS,
            "first_token_s": rows[0].ttft_p50_s / speed,
            "gap_s": (alone_s - rows[0].ttft_p50_s) / (_TOKENS - 1) / speed,
            "slowdown": {} if queues else {c // 2 + 1: s / alone_s for c, s in reply_s.items()},
        }
    return behaviours


def main() -> None:
    with ExitStack() as stack, tempfile.TemporaryDirectory() as scratch:
        backends = {
            name: stack.enter_context(simulator(**behaviour))
            for name, behaviour in fitted_behaviours(speed=100).items()
        }
        result = evalkit.reproduce(
            STUDY, backends=backends, output=Path(scratch, "run"), quiet=True
        )
    claims = [claim for claim in result.to_dict()["claims"] if claim["kind"] == "speedup"]
    errors = [claim["measured"] / claim["published"] - 1 for claim in claims]
    print(f"SIMULATED: {len(claims)} speed-ups, {min(errors):+.1%} to {max(errors):+.1%} from the")
    print(f"published ones; exit code {result.exit_code}")


if __name__ == "__main__":
    main()
