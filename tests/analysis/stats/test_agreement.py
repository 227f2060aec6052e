"""Agreement between two sets of labels."""

import json

import pytest

from evalkit.analysis.statistics import agreement_between
from tests.support.helpers import shared_data


def test_kappa_matches_the_published_examples():
    for case in json.loads(shared_data("reference-statistics.json").read_text())["cohen_kappa"]:
        rows = enumerate(case["table"])
        pairs = [(str(i), str(j)) for i, row in rows for j, n in enumerate(row) for _ in range(n)]
        assert agreement_between(*zip(*pairs, strict=True)).kappa == pytest.approx(case["computed"])


def test_kappa_is_absent_where_only_one_label_was_ever_given():
    assert agreement_between(["a"] * 60, ["a"] * 60).kappa is None
