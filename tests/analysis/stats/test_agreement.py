"""Agreement between two sets of labels."""

import json

import pytest

from evalkit.analysis.stats.agreement import kappa
from tests.support.helpers import shared_data


def test_kappa_matches_the_published_examples():
    for case in json.loads(shared_data("reference-statistics.json").read_text())["cohen_kappa"]:
        rows = enumerate(case["table"])
        table = {(str(i), str(j)): n for i, row in rows for j, n in enumerate(row) if n}
        assert kappa(table) == pytest.approx(case["computed"])


def test_kappa_is_absent_where_only_one_label_was_ever_given():
    assert kappa({("a", "a"): 60}) is None
