"""The comparison of a candidate's labels with a reference's, on either kind of sample."""

import pytest

from evalkit.analysis.compare import compare
from evalkit.analysis.fixed_sample import FixedSample
from evalkit.analysis.growing_sample import GrowingSample
from evalkit.task.answers import Field
from tests.support.tables import table

LABEL = Field("label", ("a", "b", "rare", "unseen"))


def compared(reference, candidate, sample, field=LABEL, truth=()):
    sides = (table(side, fields=[field], truth=truth) for side in (reference, candidate))
    return compare(*sides, sample, "accuracy" if truth else "labels")


@pytest.fixture(params=["fixed", "growing"])
def sample(request):
    if request.param == "fixed":
        return FixedSample(0.05)
    return GrowingSample(0.05, 0.05)


@pytest.mark.parametrize(
    ("rows", "changed", "verdict"), [(200, 0, "pass"), (30, 0, "inconclusive"), (200, 40, "fail")]
)
def test_the_three_verdicts(sample, rows, changed, verdict):
    after = ["b"] * changed + ["a"] * (rows - changed)
    assert compared(["a"] * rows, after, sample).verdict == verdict


@pytest.mark.parametrize(
    ("had", "lost", "is_lost"), [(4, 4, True), (5, 3, True), (6, 3, False), (2, 2, False)]
)
def test_a_label_is_lost_with_3_rows_and_over_half(sample, had, lost, is_lost):
    before, after = ["a"] * 400 + ["rare"] * had, ["a"] * (400 + lost) + ["rare"] * (had - lost)
    comparison = compared(before, after, sample)
    assert comparison.verdict == ("fail" if is_lost else "pass")
    assert [(label.label, label.lost) for label in comparison.lost_labels] == [
        ("rare", lost)
    ] * is_lost
    assert comparison.unchecked_labels == ["b", *["rare"] * (had < 3), "unseen"]


def test_a_label_that_the_reference_itself_wavers_on_is_not_lost(sample):
    before = [("a", "a")] * 400 + [("rare", "a")] * 4
    assert not compared(before, ["a"] * 404, sample).lost_labels


def test_a_label_that_the_reference_gives_in_most_passes_can_be_lost(sample):
    before = [("a",) * 3] * 400 + [("rare", "rare", "a")] * 4
    assert compared(before, [("a",) * 3] * 404, sample).verdict == "fail"


def test_a_label_that_is_only_noise_on_both_sides_is_not_lost(sample):
    steady, noisy = ("a",) * 3, ("rare", "rare", "a")
    before, after = [noisy] * 3 + [steady] * 400, [steady] * 400 + [noisy] * 3
    assert not compared(before, after, sample).lost_labels


def test_a_member_of_a_set_can_be_lost(sample):
    before = ['["a"]'] * 400 + ['["a","rare"]', '["b","rare"]', '["rare"]']
    after = ['["a"]'] * 401 + ['["b"]', "[]"]
    comparison = compared(before, after, sample, Field("tags", is_set=True))
    assert [label.label for label in comparison.lost_labels] == ["rare"]


def test_a_row_that_the_reference_fails_is_left_out_and_one_that_only_it_answers_changed(sample):
    before, after = [None] * 30 + ["a"] * 170, [None] * 20 + ["a"] * 180
    comparison = compared(before, after, sample)
    assert (comparison.verdict, comparison.rows, comparison.reference_failed) == ("pass", 170, 30)
    assert compared(["a"] * 200, after, sample).share == pytest.approx(0.1)


def test_fields_that_each_change_little_can_together_change_too_much(sample):
    fields = [Field(str(number)) for number in range(10, 14)]
    before = table(*[["a"] * 1000] * 4, fields=fields)
    columns = (["ab"[row % 50 == number] for row in range(1000)] for number in range(10, 14))
    after = table(*columns, fields=fields)
    assert {compare(before, after, sample, fields=[f.path]).verdict for f in fields} == {"pass"}
    assert compare(before, after, sample).verdict == "fail"


def test_fields_and_rows_are_matched_by_name(sample):
    label, topic, extra = LABEL, Field("topic"), Field("extra")
    before = table(["a"] * 200, ["x"] * 200, fields=[label, topic])
    after = table(["x"] * 150, ["y"] * 150, ["a"] * 150, fields=[topic, extra, label])
    found = compare(before, after, sample)
    assert (found.verdict, found.rows, found.differing) == ("pass", 150, [])
    assert compare(after, before, sample).missing_fields == ["extra"]


def test_equal_accuracy_is_not_kept_at_the_cost_of_a_whole_label(sample):
    truth = ["a"] * 400 + ["rare"] * 4
    before, after = ["b"] * 4 + truth[4:], ["a"] * 404
    comparison = compared(before, after, sample, truth=truth)
    assert (comparison.share, comparison.verdict) == (0, "fail")


def test_a_balanced_panel_of_a_skewed_source_is_worth_few_rows():
    weights = [70.0] * 10 + [300 / 190] * 190
    same = table(["a"] * 200)
    change = compare(same, same, FixedSample(0.05, dict(zip(same.answers, weights, strict=True))))
    assert change.effective_rows == pytest.approx(10 / 0.7)
    assert (change.verdict, change.rows_needed) == ("inconclusive", 60)


def test_a_common_label_without_an_item_prevents_a_bound():
    same = table(["a"] * 200)
    assert (
        compare(same, same, FixedSample(0.05, dict.fromkeys(same.answers, 1), 50)).verdict
        == "inconclusive"
    )
