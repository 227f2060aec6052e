"""One queue on real llama-server: a plain script, `tune` and `label`, and the same with a student.

It takes well over an hour on a CPU. Given a folder, it keeps each step's result there, and runs
only the steps that are missing: all of them, or the first few.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import pandas as pd

import evalkit
from benchmarks.process import watch
from evalkit.servers.embedded import DEFAULT_MODEL, model_file
from tests.support.helpers import DATA, EVALKIT, free_port, serving, tool

TOPICS = {"top": "top-up"} | {word: word for word in ("transfer", "cash", "exchange", "card")}
RATIONALE_CHARS, BUDGET = 60, "15m"


def prepare(folder: Path) -> None:
    """Write banking77's test questions as the queue, and freeze a panel of six topics."""
    rows = pd.read_csv(DATA / "banking77" / "test.csv")
    rows["label"] = [
        next((topic for word, topic in TOPICS.items() if word in intent), "other")
        for intent in rows["category"]
    ]
    rows[["text"]].to_csv(folder / "queue.csv", index=False)
    evalkit.freeze(rows, folder / "panel", text="text", label="label", size=60)
    schema = json.loads((path := folder / "panel" / "schema.json").read_text())
    schema["properties"]["rationale"]["maxLength"] = RATIONALE_CHARS
    path.write_text(json.dumps(schema))


def commands(folder: Path, url: str) -> dict[str, list[object]]:
    queue, panel, tune = folder / "queue.csv", folder / "panel", folder / "tune"
    backend = f"--backend=llama={url}"
    label = [*EVALKIT, "label", queue, "--use", tune, backend, "-o"]
    script = Path(__file__).with_name("plain_script.py")
    tuning = ["--panel", panel, "--rows", queue, backend, "--budget", BUDGET, "-o", tune]
    return {
        "script": [sys.executable, script, url, panel, queue, folder / "script.json"],
        "tune": [*EVALKIT, "tune", *tuning],
        "label": [*label, folder / "label.csv"],
        "student": [*label, folder / "student.csv", "--cascade", "student"],
    }


def run_step(folder: Path, step: str) -> None:
    """Run one step against a server that has just started, and keep its time and its output."""
    port, threads = free_port(), str(len(os.sched_getaffinity(0)))
    llama = [tool("llama-server"), "-m", model_file(DEFAULT_MODEL, Path()), "--offline"]
    with serving([*llama, "--port", str(port), "-t", threads], port, ready="/health") as url:
        usage = watch(commands(folder, url)[step], folder, limit_s=4 * 3600, exit_codes=(0, 3))
    (folder / f"{step}.txt").write_text(usage.output)
    (folder / f"{step}.seconds").write_text(str(usage.wall_s))


def main(folder: str | None = None, steps: str = "4") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        home, minutes = Path(folder or scratch), {}
        if not (home / "panel").exists():
            home.mkdir(exist_ok=True)
            prepare(home)
        for step in list(commands(home, ""))[: int(steps)]:
            if not (home / f"{step}.seconds").exists():
                run_step(home, step)
            minutes[step] = float((home / f"{step}.seconds").read_text()) / 60
        theirs = pd.Series(json.loads((home / "script.json").read_text()))
        print("| way | tuning, min | labelling, min | in all | labels unlike the script's |")
        print(f"| script | | {minutes['script']:.1f} | {minutes['script']:.1f} | |")
        for step in minutes.keys() & {"label", "student"}:
            ours = pd.read_csv(home / f"{step}.csv")["predicted_label"]
            times = (minutes["tune"], minutes[step], minutes["tune"] + minutes[step])
            cells = [step, *(f"{time:.1f}" for time in times), f"{(ours != theirs).mean():.1%}"]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
