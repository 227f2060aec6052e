"""Whole jobs on a real server: a plain script against `label --tolerance`, and a short tune.

Usage: python -m benchmarks.whole_job [FOLDER [ROWS [URL]]]. It takes an hour on a CPU. It keeps
each step's result in FOLDER, and runs only the steps that are missing. Given a URL, it runs the
task with a rationale on that server, and otherwise both tasks on llama-server.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

import evalkit
from benchmarks.process import watch
from evalkit.data.queue import GivenTask
from evalkit.servers.embedded import DEFAULT_MODEL, model_file
from evalkit.task.task import write_task
from tests.support.helpers import DATA, EVALKIT, free_port, serving, tool

LABELS = "positive,negative"
TOLERANCES = {"rationale": ("0", "5%", "10%"), "labels": ("5%", "10%")}
SCRIPT_ROWS = {"rationale": 200, "labels": 500}
SCRIPT_LEVELS, LEVEL_ROWS = (4, 8), 32


def prepare(folder: Path, rows: int | None) -> None:
    """Write the queue, and each task as a folder that the script can read."""
    sentences = pd.read_csv(DATA / "sentiment" / "sentences.csv")
    queue = sentences.sample(rows, random_state=1) if rows else sentences
    queue[["text"]].to_csv(folder / "queue.csv", index=False)
    evalkit.freeze(sentences, folder / "rationale", text="text", label="human", size=60)
    given = GivenTask.of_labels({"label": dict.fromkeys(LABELS.split(","), "")}, None, ["text"])
    (folder / "labels").mkdir()
    write_task(folder / "labels", given.task)
    (folder / "labels" / "schema.json").write_text(json.dumps(given.schema.document))


@contextmanager
def server(url: str | None) -> Iterator[str]:
    """Yield the given server, or else a llama-server that has just started, with its defaults."""
    if url:
        yield url
        return
    port, threads = free_port(), str(len(os.sched_getaffinity(0)))
    llama = [tool("llama-server"), "-m", model_file(DEFAULT_MODEL, Path()), "--offline"]
    with serving([*llama, "--port", str(port), "-t", threads], port, ready="/health") as url:
        yield url


def step(folder: Path, name: str, url: str | None, command: list[object]) -> dict:
    """Run a command once, with {url} filled in. Return its seconds and its output."""
    if not (kept := folder / f"{name}.result").exists():
        with server(url) as address:
            filled = [str(word).replace("{url}", address) for word in command]
            usage = watch(filled, folder, limit_s=3600, exit_codes=(0, 1, 3))
        progress = (folder / "stderr").read_text()
        kept.write_text(json.dumps({"s": usage.wall_s, "out": usage.output, "err": progress}))
    return json.loads(kept.read_text())


def script(folder: Path, task: str, url: str | None, rows: pd.DataFrame, level: int) -> pd.Series:
    """Return the script's labels for some rows, with the seconds for a row as their name."""
    name = f"{task}-script-{len(rows)}-c{level}"
    rows.to_csv(queue := folder / f"{name}.csv", index=False)
    program = [sys.executable, Path(__file__).with_name("plain_script.py"), "{url}"]
    result = step(folder, name, url, [*program, folder / task, queue, folder / name, level])
    labels = json.loads((folder / name).read_text())
    return pd.Series(labels, rows.index, name=result["s"] / len(rows))


def compare(folder: Path, task: str, url: str | None) -> None:
    queue = pd.read_csv(folder / "queue.csv")
    rows = queue.sample(min(SCRIPT_ROWS[task], len(queue) // 5), random_state=0)
    others = queue.drop(rows.index).sample(LEVEL_ROWS, random_state=0)
    level = min(SCRIPT_LEVELS, key=lambda n: script(folder, task, url, others, n).name)
    theirs = script(folder, task, url, rows, level).dropna()
    script_s = theirs.name * len(queue)
    print(f"| {task} | script at {level}, by {len(rows)} rows | {script_s / 60:.1f} | 1 | | | |")
    for tolerance in TOLERANCES[task]:
        name = f"{task}-{tolerance}"
        asking = ["--panel", folder / task] if task == "rationale" else ["--labels", LABELS]
        flags = [
            "--backend={url}",
            "--tolerance",
            tolerance,
            "--json",
            "-o",
            folder / f"{name}.csv",
        ]
        result = step(folder, name, url, [*EVALKIT, "label", folder / "queue.csv", *asking, *flags])
        summary = json.loads(result["out"])
        ours = pd.read_csv(folder / f"{name}.csv")["predicted_label"]
        differ = f"{(ours[theirs.index] != theirs).mean():.1%}"
        if task == "rationale" and tolerance != "0":
            exact = pd.read_csv(folder / "rationale-0.csv")["predicted_label"]
            differ += f" ({(ours != exact).mean():.1%} of all)"
        way = summary["variant"] + (" and a student" if summary["cascade"] else "")
        cells = [task, tolerance, f"{result['s'] / 60:.1f}", f"{script_s / result['s']:.1f}", way]
        print(f"| {' | '.join(cells)} | {summary['changed_at_most']:.1%} | {differ} |", flush=True)


def main(folder: str | None = None, rows: str = "0", url: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(folder or scratch)
        if not (home / "queue.csv").exists():
            home.mkdir(exist_ok=True)
            prepare(home, int(rows))
        print(
            "| task | tolerance | minutes | times the script | way | bound | labels that differ |"
        )
        for task in ["rationale"] if url else reversed(TOLERANCES):
            compare(home, task, url)
        if not url:
            flags = ["--rows", home / "queue.csv", "--budget", "3m", "--json", "-o", home / "tune"]
            tune = [*EVALKIT, "tune", "--panel", home / "rationale", "--backend={url}", *flags]
            result = step(home, "tune", url, tune)
            summary = json.loads(result["out"])
            winner = f"{summary['winner']['variant']}, {summary['winner']['speedup']:.1f} times"
            print(f"\nA tune of {result['s']:.0f} s: {summary['verdict']}, {winner}")


if __name__ == "__main__":
    main(*sys.argv[1:])
