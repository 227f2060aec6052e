"""The comparison of a candidate's labels with a reference's, on either kind of sample."""

import pytest

from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.comparison.growing_sample import GrowingSample
from evalkit.analysis.comparison.rule import PairedField, compare_accuracy, compare_labels
from evalkit.task.fields import Field

LABEL = Field("label", ("a", "b", "rare", "unseen"))


def paired(reference, candidate, field=LABEL, truth=()):
    sides = (
        [row if isinstance(row, tuple) else (row,) for row in s] for s in (reference, candidate)
    )
    return PairedField(field, *sides, truth)


@pytest.fixture(params=["fixed", "growing"])
def sample(request):
    if request.param == "fixed":
        return FixedSample(0.05)
    return GrowingSample(0.05, 0.05, [[row] for row in range(1000)])


@pytest.mark.parametrize(
    ("rows", "changed", "verdict"), [(200, 0, "kept"), (30, 0, "undecided"), (200, 40, "changed")]
)
def test_the_three_verdicts(sample, rows, changed, verdict):
    after = ["b"] * changed + ["a"] * (rows - changed)
    assert compare_labels([paired(["a"] * rows, after)], sample).verdict == verdict


@pytest.mark.parametrize(
    ("had", "lost", "is_lost"), [(4, 4, True), (5, 3, True), (6, 3, False), (2, 2, False)]
)
def test_a_label_is_lost_with_3_rows_and_over_half(sample, had, lost, is_lost):
    before, after = ["a"] * 400 + ["rare"] * had, ["a"] * (400 + lost) + ["rare"] * (had - lost)
    comparison = compare_labels([paired(before, after)], sample)
    assert comparison.verdict == ("changed" if is_lost else "kept")
    assert [(label.label, label.lost) for label in comparison.lost_labels] == [
        ("rare", lost)
    ] * is_lost
    assert comparison.unchecked_labels == ["b", *["rare"] * (had < 3), "unseen"]


def test_a_label_that_the_reference_itself_wavers_on_is_not_lost(sample):
    before = [("a", "a")] * 400 + [("rare", "a")] * 4
    assert not compare_labels([paired(before, ["a"] * 404)], sample).lost_labels


def test_a_label_that_the_reference_gives_in_most_passes_can_be_lost(sample):
    before = [("a",) * 3] * 400 + [("rare", "rare", "a")] * 4
    assert compare_labels([paired(before, [("a",) * 3] * 404)], sample).verdict == "changed"


def test_a_label_that_is_only_noise_on_both_sides_is_not_lost(sample):
    steady, noisy = ("a",) * 3, ("rare", "rare", "a")
    before, after = [noisy] * 3 + [steady] * 400, [steady] * 400 + [noisy] * 3
    assert not compare_labels([paired(before, after)], sample).lost_labels


def test_a_member_of_a_set_can_be_lost(sample):
    before = ['["a"]'] * 400 + ['["a","rare"]', '["b","rare"]', '["rare"]']
    after = ['["a"]'] * 401 + ['["b"]', "[]"]
    comparison = compare_labels([paired(before, after, Field("tags", is_set=True))], sample)
    assert [label.label for label in comparison.lost_labels] == ["rare"]


def test_a_row_that_the_reference_fails_is_left_out_and_one_that_only_it_answers_changed(sample):
    before, after = [None] * 30 + ["a"] * 170, [None] * 20 + ["a"] * 180
    comparison = compare_labels([paired(before, after)], sample)
    assert (comparison.verdict, comparison.rows, comparison.reference_failed) == ("kept", 170, 30)
    assert compare_labels([paired(["a"] * 200, after)], sample).share == pytest.approx(0.1)


def test_fields_that_each_change_little_can_together_change_too_much(sample):
    fields = [
        paired(["a"] * 1000, ["ab"[row % 50 == number] for row in range(1000)], Field(str(number)))
        for number in range(10, 14)
    ]
    assert {compare_labels([field], sample).verdict for field in fields} == {"kept"}
    assert compare_labels(fields, sample).verdict == "changed"


def test_equal_accuracy_is_not_kept_at_the_cost_of_a_whole_label(sample):
    truth = ["a"] * 400 + ["rare"] * 4
    before, after = ["b"] * 4 + truth[4:], ["a"] * 404
    comparison = compare_accuracy(paired(before, after, truth=truth), sample)
    assert (comparison.share, comparison.verdict) == (0, "changed")


def test_a_balanced_panel_of_a_skewed_source_is_worth_few_rows():
    weights = [70.0] * 10 + [300 / 190] * 190
    same = [paired(["a"] * 200, ["a"] * 200)]
    change = compare_labels(same, FixedSample(0.05, weights)).overall
    assert change.effective_rows == pytest.approx(10 / 0.7)
    assert (change.verdict, change.rows_needed) == ("undecided", 60)


def test_a_common_label_without_an_item_prevents_a_bound():
    same = [paired(["a"] * 200, ["a"] * 200)]
    assert compare_labels(same, FixedSample(0.05, [1.0] * 200, 50)).verdict == "undecided"
