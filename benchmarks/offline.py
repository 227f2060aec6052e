"""What evalkit costs away from a server: starting, and reporting on large runs."""

import json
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
from evalkit.measure.plan import make_plan
from evalkit.measure.runner import Runner
from evalkit.panel.panel import read_panel
from evalkit.record.facts import ClientFacts, PassStart, Response
from evalkit.record.manifest import Identity
from evalkit.record.writer import open_run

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
    backends = dict.fromkeys(_BACKENDS, "http://127.0.0.1:1")
    settings = {"panel": frozen, "backends": backends, "concurrency": _LEVELS, "repeats": _REPEATS}
    manifest = Runner(make_plan(None, settings), decode=False, quiet=True).manifest
    for server in manifest.servers.values():
        server.identity = Identity(engine="openai", model="none", simulated=True)
        server.ready, server.levels = True, _LEVELS
    panel, chance = read_panel(frozen.path), random.Random(0).random
    healthy = dict.fromkeys(["cpu_share", "cpu_per_request_s", "loop_lag_s", "loop_lag_max_s"], 0.0)
    starts = [
        PassStart(backend=name, concurrency=level, round=number + 1, started="")
        for name in _BACKENDS
        for level in _LEVELS
        for number in range(_REPEATS)
    ]
    with open_run(folder / "run", manifest, panel, resume=False) as writer:
        for start in starts:
            with writer.new_pass(start) as output:
                for item in panel.items:
                    label = item.label if chance() > 0.01 else "x"
                    text = json.dumps({"label": label, "rationale": f"{chance()} " + "why " * 70})
                    output.add_response(_answer(item.id, text, 1 + chance()))
                slots = start.concurrency
                client = ClientFacts(
                    slots=slots, peak_in_flight=slots, mean_in_flight=slots, **healthy
                )
                output.finish([client], {})
    return folder / "run"


def _answer(item_id: str, text: str, took_s: float) -> Response:
    times = {"slot_s": took_s, "latency_s": took_s, "first_token_s": 0.2, "last_token_s": took_s}
    tokens = {"prompt_tokens": 150, "output_tokens": 88, "cached_tokens": 20}
    return Response(id=item_id, text=text, status=200, finish_reason="stop", **times, **tokens)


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
