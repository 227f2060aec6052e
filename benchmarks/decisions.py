"""A decision route against the shortest chat answers, on the embedded server."""

import tempfile
from pathlib import Path

import pandas as pd

import evalkit
from tests.support.helpers import DATA

ITEMS, CONCURRENCY, REPEATS = 100, 4, 2


def main() -> None:
    sentences = pd.read_csv(DATA / "sentiment" / "sentences.csv")
    with tempfile.TemporaryDirectory() as scratch:
        task = {"text": "text", "label": "human", "labels": ["positive", "negative"]}
        panel = evalkit.freeze(sentences, Path(scratch, "panel"), size=ITEMS, **task)
        run = evalkit.run(
            panel=panel,
            backends="embedded",
            variants=["prefilled", "letter", "decision"],
            concurrency=CONCURRENCY,
            repeats=REPEATS,
            output=Path(scratch, "run"),
            quiet=True,
        )
        print("| shape | items a second | times the default | same labels | right |")
        for one in run.conditions.itertuples():
            speed = f"{one.valid_per_s:.1f} | {one.speedup:.1f}"
            labels = f"{one.agreement_same / ITEMS:.0%} | {one.accuracy:.0%}"
            print(f"| {one.variant} | {speed} | {labels} |")


if __name__ == "__main__":
    main()
