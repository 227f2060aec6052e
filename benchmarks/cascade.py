"""Cascades: the share of stored labels that a student asks for, and its memory and speed.

Usage: python -m benchmarks.cascade [DRAWS [ROWS [DELAY_S]]]. BARGAIN is compared, if installed.
"""

import importlib.util
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd

from benchmarks.process import Usage, watch
from benchmarks.replay import Replay, replaying
from evalkit.store.journal import key_of, open_journal
from evalkit.verbs.label.cascade.classifier import Classifier
from evalkit.verbs.label.cascade.stage import CascadeState, load_cascade
from tests.support.helpers import DATA, EVALKIT

SETS = {"banking77-gpt4": "teacher", "media-bias": "teacher", "clinc150": "domain"}
TOLERANCE, CONCURRENCY = 0.05, 16


def stored(name: str, draw: int = 0) -> tuple[list[str], dict[str, str]]:
    """Return a set's texts, and the label of each. Each draw lacks another row, for a new seed."""
    rows = pd.read_csv(DATA / "cascade" / f"{name}.csv", keep_default_na=False)
    texts = [text.strip() for text in rows["text"]]
    labels = dict(zip(texts, rows[SETS[name]], strict=True))
    return [text for n, text in enumerate(texts, 1) if n != draw], labels


def label(
    folder: Path, texts: list[str], labels: dict[str, str], delay_s: float
) -> tuple[Replay, Usage, float]:
    """Label with a student. Return the server, the command's usage, and the share that changed."""
    pd.DataFrame({"text": texts}).to_csv(folder / "queue.csv", index=False)
    with replaying(labels.get, delay_s) as server:
        task = ["--labels", ",".join(sorted({*labels.values()})), "--cascade", "student"]
        job = [folder / "queue.csv", "--backend", server.url, "-c", CONCURRENCY, *task, "--json"]
        usage = watch([*EVALKIT, "label", *job, "-o", folder / "out.csv"], folder, limit_s=3000)
    given = pd.read_csv(folder / "out.csv", keep_default_na=False)["predicted_label"]
    return server, usage, fmean(labels[t] != ours for t, ours in zip(texts, given, strict=True))


def bargain(folder: Path, texts: list[str], labels: dict[str, str]) -> tuple[float, float]:
    """Give BARGAIN the student's frozen ranking, and return the shares asked and changed."""
    from BARGAIN import BARGAIN_A, Oracle, Proxy

    with open_journal(folder / "out.csv.journal") as journal:
        (identity,) = journal.database.execute(
            "SELECT identity FROM cascades ORDER BY rowid"
        ).fetchone()
        ranking = load_cascade(journal, identity, CascadeState).ranking
    distinct, weights = sorted({*texts}, key=key_of), pd.Series(texts).value_counts().to_dict()
    guesses = {
        distinct[prompt]: (ranking.values[guess][0], -rank)
        for rank, (prompt, guess) in enumerate(zip(ranking.prompts, ranking.classes, strict=True))
    }
    rows, asked = [text for text in guesses for _ in range(weights[text])], set()

    class Student(Proxy):
        def proxy_func(self, row: int) -> tuple[str, float]:
            return guesses[rows[row]]

    class Model(Oracle):
        def oracle_func(self, row: int, guess: str) -> tuple[bool, str]:
            asked.add(rows[row])
            return labels[rows[row]] == guess, labels[rows[row]]

    target, quiet = 1 - int(TOLERANCE * len(texts)) / len(rows), {"verbose": False}
    BARGAIN_A(Student(**quiet), Model(**quiet), target, 0.05, **quiet).process(range(len(rows)))
    changed = sum(guesses[text][0] != labels[text] for text in rows if text not in asked)
    return (len(distinct) - len(guesses) + len(asked)) / len(texts), changed / len(texts)


def on_stored_labels(draws: int, delay_s: float) -> None:
    print("| set | asked | changed | own rows differ | server idle | BARGAIN asked | changed |")
    for name in SETS:
        figures = []
        for draw in range(draws):
            with tempfile.TemporaryDirectory() as scratch:
                texts, labels = stored(name, draw)
                server, usage, changed = label(Path(scratch), texts, labels, delay_s)
                result = json.loads(usage.output)
                found = [len(server.texts) / len(texts), changed]
                found += [result["cascade"]["first_stage_differs"] or 0.0]
                found += [result["cascade"]["first_stage_s"] / result["spent_s"]]
                if importlib.util.find_spec("BARGAIN") and result["cascade"]["sample"]:
                    found += bargain(Path(scratch), texts, labels)
                figures.append(found)
        cells = [
            f"{fmean(c):.1%} ({min(c):.1%} to {max(c):.1%})" for c in zip(*figures, strict=False)
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def at_scale(rows: int, delay_s: float) -> None:
    """Label clinc150's requests again and again, each time with another order number."""
    (texts, labels), draw = stored("clinc150"), random.Random(0)
    many = {
        f"{text} (order {n})": labels[text] for n, text in enumerate(draw.choices(texts, k=rows))
    }
    with tempfile.TemporaryDirectory() as scratch:
        server, usage, changed = label(Path(scratch), [*many], many, delay_s)
    print(
        f"{rows:,} rows: {len(server.texts) / rows:.1%} asked, {changed:.1%} changed, "
        f"{usage.wall_s:.0f} s, {usage.cpu_s:.0f} s of CPU in all ({rows / usage.cpu_s:,.0f} rows "
        f"a second), {max(mb for _, mb in usage.tree_mb):.0f} MB in both processes"
    )
    classifier, some = Classifier(), [*many][:50_000]
    classifier.load(some[:10_000])
    classes, names = pd.factorize(np.array([*many.values()][:10_000]))
    classifier.fit(np.arange(10_000), classes, list(names))
    began = time.process_time()
    classifier.guess(some)
    print(f"The student alone: {len(some) / (time.process_time() - began):,.0f} rows a second")


def main(draws: int = 5, rows: int = 1_000_000, delay_s: float = 0.02) -> None:
    if draws:
        on_stored_labels(draws, delay_s)
    if rows:
        at_scale(rows, delay_s)


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
