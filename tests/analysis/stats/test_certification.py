"""The cut of a cascade's ranking."""

from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from benchmarks.cascade_bound import CASES, draws_of
from evalkit.verbs.label.cascade.certification import Certifier, SampledRow


def changes(certifier, differs, ranks):
    cut = certifier.certify([SampledRow(rank, differs[rank]) for rank in ranks], {}).cut
    return sum(differs[:cut]) - sum(differs[rank] for rank in ranks if rank < cut)


@pytest.mark.parametrize(("rows", "budget"), [(14, 4), (16, 6), (12, 3), (9, 8), (15, 1)])
def test_over_all_samples_of_a_few_rows_the_risk_holds_for_any_disagreements(rows, budget):
    certifier, random = Certifier(rows, budget, 0.2), np.random.default_rng(0)
    samples = list(combinations(range(rows), certifier.sample_size))
    for share in (1, 0.9, 0.7, 0.5):
        differs = [rank > 3 and random.random() < share for rank in range(rows)]
        assert fmean(changes(certifier, differs, ranks) > budget for ranks in samples) <= 0.2


@pytest.mark.parametrize("risk", [0.05, 0.025])
def test_the_worst_ranking_uses_most_of_the_risk_and_no_more(risk):
    certifier, random = Certifier(3000, 200, risk), np.random.default_rng(1)
    draws = (certifier.draw(random).tolist() for _ in range(2000))
    assert (
        risk / 3
        < fmean(changes(certifier, [False] * 2000 + [True] * 1000, ranks) > 200 for ranks in draws)
        < risk
    )


def test_the_cut_moves_up_for_a_label_that_loses_a_fifth_of_its_rows():
    certifier = Certifier(1000, 200, 0.05)
    ranks = range(0, 1000, 10)
    sample = [SampledRow(r, r % 100 == 50, ["x"], ["x"] * (r % 100 == 50)) for r in ranks]
    assert certifier.certify(sample, {}).cut == 1000
    rare = [row._replace(labels=["y"], lost=["y"]) if row.differs else row for row in sample]
    assert certifier.certify(rare, {}).cut == 250
    assert certifier.certify(rare, {"y": 900}).cut == 1000


@pytest.mark.parametrize("case", CASES)
def test_a_whole_cascade_keeps_its_bound_and_most_of_a_rare_label(case):
    changed, asked, rare_lost = zip(*draws_of(case, 30), strict=True)
    assert sum(share > 0.05 for share in changed) <= 3
    assert max(asked) <= 1
    assert fmean(rare_lost) < 1 / 3


def test_a_row_with_many_copies_stands_for_none_of_the_first_stages_own():
    common = [SampledRow(rank, False, ["x"], copies=900) for rank in range(0, 9000, 100)]
    single = [SampledRow(9000 + 100 * n, n < 2, ["x"], ["x"] * (n < 2)) for n in range(10)]
    certifier = Certifier(10_000, 500, 0.05)
    assert certifier.certify(common + single, {}).differs == pytest.approx(0.2, abs=0.001)
    assert certifier.certify([row._replace(copies=5000) for row in common], {}).differs is None
