import csv
from itertools import count

import pytest

import evalkit
from tests.support.helpers import LABELS


class LabelJobs:
    """Labels queues whose row n is "item n" of the mock's, and whose right label follows from n."""

    def __init__(self, harness):
        self.folder, self.panel = harness.folder, harness.panel()
        self.output, self._names = harness.folder / "out.csv", count()

    def queue(self, rows=20):
        path = self.folder / f"queue{next(self._names)}.csv"
        texts = [f"item {100 + n} waits" for n in range(rows)] if isinstance(rows, int) else rows
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("n", "text"), *enumerate(texts)])
        return path

    def label(self, server, source=20, **settings):
        source = self.queue(source) if isinstance(source, int | list) else source
        backend = server if isinstance(server, dict) else server.backend
        usual = {"backends": {"a": backend}, "output": self.output, "quiet": True}
        usual |= {} if "use" in settings else {"panel": self.panel, "concurrency": 4}
        return evalkit.label(source, **usual | settings)

    def rows(self):
        with self.output.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def column(self, name):
        return [row[name] for row in self.rows()]

    def is_right(self, rows=20):
        return self.column("predicted_label") == [LABELS[(100 + n) % 3] for n in range(rows)]


@pytest.fixture
def label_jobs(harness):
    return LabelJobs(harness)
