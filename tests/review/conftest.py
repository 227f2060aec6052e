import csv
from pathlib import Path

import pytest

import evalkit
from evalkit.api.labelling import _scratch_folder
from tests.label.conftest import LabelJobs
from tests.support.helpers import LABELS
from tests.support.model import Model


def truth(text):
    return LABELS[int(text.split("item ")[1].split()[0]) % 3]


def every_fifth_is_wrong(asked):
    return LABELS[(asked.number + (asked.number % 5 == 0)) % 3]


def read(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write(path, rows, encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding, errors="replace") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


class ReviewJobs(LabelJobs):
    """A job whose model is wrong on every fifth item, and a reviewer who is always right."""

    def __init__(self, harness):
        super().__init__(harness)
        self.harness = harness
        self.model = Model(harness, every_fifth_is_wrong, seconds=0.001)

    def run(self, source=60, **settings):
        return self.label(self.model, source, **settings)

    def draw(self, rows=20, **settings):
        sheet = self.folder / f"sheet{next(self._names)}.csv"
        evalkit.review(self.output, sheet, random=rows, **settings)
        return read(sheet)

    def filled(self, rows=20, **settings):
        return [row | {"checked_label": truth(row["text"])} for row in self.draw(rows, **settings)]

    def check(self, sheet, **settings):
        path = write(self.folder / f"checked{next(self._names)}.csv", sheet)
        return evalkit.review(self.output, checked=path, **settings)

    def reviewed(self):
        """The label of each row that has a reviewer's, by its column `n`."""
        rows = [row for row in self.rows() if row.get("labelled_by") == "reviewer"]
        return {row["n"]: row["predicted_label"] for row in rows}


@pytest.fixture
def jobs(harness):
    _scratch_folder.cache_clear()  # or frames would keep an earlier test's corrections
    return ReviewJobs(harness)
