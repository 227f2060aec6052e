"""A cascade's bound: how often over 5% of labels change, with first stages good and bad.

The cascade is the real one. Its model looks labels up, and its first stage is drawn at random.
"""

import asyncio
import json
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import product
from statistics import fmean
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from evalkit.store.journal import key_of
from evalkit.task.answers import Field
from evalkit.verbs.label.backlog import Row
from evalkit.verbs.label.cascade.first_stage import FirstStage, StageContext, Student, ranking_of
from evalkit.verbs.label.cascade.stage import Prompts, Ranking, WrittenRows
from evalkit.verbs.label.cascade.steps import Cascade
from tests.label.cascade.queues import texts as made_up_texts
from tests.label.cascade.queues import truth as label_of
from tests.support.helpers import LABELS

TOLERANCE, RISK, RARE = 0.05, 0.05, 3
CASES = ("good", "useless", "inverted", "sorted", "duplicates", "rare label")


class StoredModel:
    """Stands in for a `ModelLabeller` and its answers."""

    def __init__(self, labels: dict[str, object]) -> None:
        self._labels, self._given, self.requests = labels, {}, 0
        self.answers, self.scope, self.valid = self, 0, 0
        self.journal = SimpleNamespace(database=sqlite3.connect(":memory:"))
        self.journal.database.execute("CREATE TABLE cascades (identity PRIMARY KEY, state, digest)")
        self.server = SimpleNamespace(condition=SimpleNamespace(backend="model"))
        self.variant = SimpleNamespace(
            fields=[Field("label", tuple(dict.fromkeys(labels.values())))],
            answer_paths=["label"],
            gives_confidence=False,
            task=SimpleNamespace(max_tokens=1),
        )

    async def label(self, runs: Iterable[Iterable[Row]]) -> None:
        for row in (row for run in runs for row in run):
            self._given[row.key] = "valid", json.dumps([self._labels[row.prompt]])
            self.requests += 1

    def get(self, keys: list[bytes]) -> dict[bytes, tuple[str, str]]:
        return {key: self._given[key] for key in keys if key in self._given}


class DrawnStage(Student):
    """A first stage with given labels and scores, by text."""

    def __init__(self, guesses: dict[str, tuple[int, float]]) -> None:
        self._guesses = guesses

    async def rank(self, work: StageContext) -> Ranking:
        model = work.model
        texts = (model.prompts.row(number).prompt for number in range(len(model.prompts)))
        labels, scores = zip(*map(self._guesses.get, texts), strict=True)
        numbers = {label: model.classes.number_of([label]) for label in set(labels)}
        return ranking_of(model, np.array([*map(numbers.get, labels)]), np.array(scores))


def cascaded(texts: list[str], labels: dict[str, object], first: FirstStage) -> tuple[list, int]:
    """Return each row's label from a cascade, and the number of requests to its model."""
    model, keys = StoredModel(labels), {text: key_of(text) for text in labels}
    rows = ((Row(n, keys[text], text), [text]) for n, text in enumerate(texts))
    with closing(Prompts(rows)) as prompts, closing(model.journal.database):
        cascade = Cascade(
            first, model, prompts, WrittenRows(model, "written", prompts, TOLERANCE), 0
        )
        quiet = {"say": lambda _: None, "showing": lambda *_: nullcontext(), "waiting": nullcontext}
        asyncio.run(cascade.label(TOLERANCE, RISK, **quiet))
        found = model.get(list(keys.values()))
        found |= {key: entry for batch in cascade.first_stage_entries() for key, *entry in batch}
    parsed = {content: json.loads(content)[0] for _, content in found.values()}
    return [parsed[found[keys[text]][1]] for text in texts], model.requests


class Draw(NamedTuple):
    changed: float
    asked: float  # of the distinct texts
    rare_lost: float


def simulated(case: str, seed: int, rows: int = 4000) -> Draw:
    """The first stage is wrong on a fifth of the texts, and more often the harder they are."""
    random = np.random.default_rng([CASES.index(case), seed])
    truth, hardness = random.integers(3, size=rows), random.random(rows)
    if case == "sorted":  # by label and hardness, with equal scores that the order would rank
        truth, hardness = np.sort(truth), np.sort(hardness)
    guess = np.where(random.random(rows) < 0.8 * hardness**3, (truth + 1) % 3, truth)
    if case == "rare label":
        truth[: round(0.03 * rows)] = RARE
    scores = {"useless": random.random(rows), "inverted": hardness, "sorted": np.zeros(rows)}
    numbers = np.arange(rows)
    if case == "duplicates":  # the commonest text is a seventh of the rows
        numbers = random.choice(rows, rows, p=(zipf := 1 / (numbers + 1) ** 1.05) / zipf.sum())
    guesses = zip(guess.tolist(), scores.get(case, -hardness), strict=True)
    first = DrawnStage({f"{seed} {n}": pair for n, pair in enumerate(guesses)})
    labels = {f"{seed} {n}": int(truth[n]) for n in set(numbers)}
    given, requests = cascaded([f"{seed} {n}" for n in numbers], labels, first)
    differs, is_rare = given != truth[numbers], truth[numbers] == RARE
    return Draw(
        differs.mean(), requests / len(labels), differs[is_rare].sum() / max(is_rare.sum(), 1)
    )


def hidden_label_lost(seed: int, rows: int, hides_in: int) -> Draw:
    """Have the real student label a file whose label of 1% has the words of some others."""
    made, draw = made_up_texts(rows, first=seed * rows), np.random.default_rng([seed, rows])
    labels = {text: label_of(text) for text in made}
    hosts = [text for text in made if labels[text] in LABELS[:hides_in]]
    rare = draw.choice(hosts, rows // 100, replace=False).tolist()
    labels |= dict.fromkeys(rare, "rare")
    given, requests = cascaded(made, labels, Student())
    differing = {text for text, label in zip(made, given, strict=True) if labels[text] != label}
    return Draw(
        len(differing) / rows, requests / rows, len(differing.intersection(rare)) / len(rare)
    )


def rare_labels(draws: int) -> None:
    print("| rows | it hides in | loses over half | lost | sent to the model |")
    for rows, hides_in in product((4000, 8000), (1, 3)):
        _, asked, lost = zip(
            *(hidden_label_lost(n, rows, hides_in) for n in range(draws)), strict=True
        )
        cells = fmean(share > 0.5 for share in lost), fmean(lost), fmean(asked)
        print(
            f"| {rows} | {hides_in} | {' | '.join(f'{cell:.1%}' for cell in cells)} |", flush=True
        )


def draws_of(case: str, draws: int, rows: int = 4000) -> Iterator[Draw]:
    return (simulated(case, seed, rows) for seed in range(draws))


def main(draws: int = 2000) -> None:
    print(
        "| first stage | over 5% changed | changed | sent to the model | of the rare label lost |"
    )
    for case in CASES:
        changed, asked, lost = zip(*draws_of(case, draws), strict=True)
        cells = [fmean(share > TOLERANCE for share in changed), fmean(changed), fmean(asked)]
        cells += [fmean(lost)] if case == "rare label" else []
        print(f"| {case} | {' | '.join(f'{cell:.1%}' for cell in cells)} |", flush=True)
    rare_labels(draws // 10)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
