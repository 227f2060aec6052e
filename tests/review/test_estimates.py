"""What a checked sheet says of the labels."""

import random
from collections import Counter

import pandas as pd
import pytest
from sklearn.metrics import precision_recall_fscore_support

import evalkit
from benchmarks.shares import SETS, resample
from evalkit.analysis.errors import corrected_shares
from evalkit.errors import InputError
from tests.review.conftest import truth
from tests.support.helpers import LABELS, shared_data


def words(result):
    return " ".join(str(result).split())


def test_the_figures_are_those_of_the_checked_rows(jobs):
    jobs.run(200)
    said = jobs.column("predicted_label")
    sheet = jobs.filled(80)
    found = jobs.check(sheet).to_dict()
    right = [row["checked_label"] for row in sheet]
    given = [said[int(row["row"]) - 1] for row in sheet]
    assert found["accuracy"] == sum(map(str.__eq__, right, given)) / 80 < 1
    assert found["accuracy_ci"][0] < 0.8 < found["accuracy_ci"][1]
    scores = precision_recall_fscore_support(right, given, labels=LABELS)
    for label, precision, recall in zip(LABELS, *scores[:2], strict=True):
        assert found["per_label"][label]["precision"] == pytest.approx(precision)
        assert found["per_label"][label]["recall"] == pytest.approx(recall)
        assert found["shares"][label]["model"] == said.count(label) / 200
    wrong = {row["text"] for row in sheet if int(row["text"].split()[1]) % 5 == 0}
    assert {row["text"] for row in found["wrong"]} == wrong


def test_a_worked_example_of_a_label_that_the_model_overstates():
    checked = {("x", "x"): 4, ("y", "x"): 6, ("y", "y"): 89, ("x", "y"): 1}
    share = corrected_shares({"x": 1000, "y": 9000}, checked, [])["x"]
    assert (share.model, share.corrected) == pytest.approx((0.1, 0.1 * 4 / 10 + 0.9 / 90))
    # Wilson: 4 of 10 is 0.1682 to 0.6873, and 1 of 90 is 0.00196 to 0.0603.
    assert share.ci == pytest.approx((0.0254, 0.1028), abs=2e-4)


def test_checking_every_row_gives_the_true_shares_exactly(jobs):
    jobs.run(30)
    found = jobs.check(jobs.filled(200)).to_dict()
    assert (found["accuracy"], found["accuracy_ci"]) == (0.8, [0.8, 0.8])
    for share in found["shares"].values():
        assert [share["corrected"], *share["ci"]] == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(("name", "model"), SETS[:2])
def test_intervals_cover_the_true_shares_and_beat_the_checked_rows_alone(name, model):
    rows = pd.read_csv(shared_data(name), dtype=str, keep_default_na=False)
    coverage, width, plain = resample(list(zip(rows["human"], rows[model], strict=True)), 100, 200)
    assert coverage >= 0.92 and width < plain


def test_reading_a_sheet_again_still_measures_the_model(jobs):
    jobs.run()
    sheet = jobs.filled(40)
    first = jobs.check(sheet).to_dict()
    jobs.run(resume=True)
    assert jobs.check(sheet).to_dict() == first and first["accuracy"] < 1


def test_rows_that_were_corrected_without_a_record_are_in_no_estimate(jobs):
    frame = jobs.run().to_pandas()
    sheet = pd.DataFrame(jobs.filled(40))
    again = evalkit.review(evalkit.review(frame, checked=sheet).to_pandas(), checked=sheet)
    assert again.to_dict()["accuracy"] is None
    assert "leave out 40 rows on which a reviewer's labels" in words(again)


def test_a_sheet_that_is_half_done_works_and_says_so(jobs):
    jobs.run()
    sheet = jobs.filled()
    result = jobs.check([*sheet[:12], *(row | {"checked_label": " "} for row in sheet[12:])])
    assert (result.to_dict()["checked"], result.to_dict()["unchecked"]) == (12, 8)
    assert "not finished: 8 of its 20 random rows" in words(result)
    assert len(jobs.reviewed()) == 12


def test_a_sheet_whose_rows_were_filtered_out_counts_them_as_unchecked(jobs):
    jobs.run()
    result = jobs.check(jobs.filled()[:5])
    assert (result.to_dict()["checked"], result.to_dict()["unchecked"]) == (5, 15)


def test_an_empty_sheet_gives_no_figure_and_changes_nothing(jobs):
    jobs.run()
    before = jobs.output.read_bytes()
    found = jobs.check(jobs.draw()).to_dict()
    assert (found["accuracy"], found["shares"], jobs.output.read_bytes()) == (None, {}, before)


def test_unsure_rows_are_corrected_and_stay_out_of_the_estimates():
    seeded = random.Random(0)
    frame = pd.DataFrame({"text": [f"item {n}" for n in range(300)]})
    frame["confidence"] = [seeded.random() for _ in range(300)]
    frame["predicted_label"] = frame["text"].map(truth).where(frame["confidence"] > 0.2, "neutral")
    sheet = evalkit.review(frame, random=50, unsure=20).to_pandas()
    assert list(sheet["model_label"]) == [""] * 50 + ["neutral"] * 20
    others = frame.drop(sheet["row"][:50] - 1)
    assert set(sheet["row"][50:] - 1) == set(others.nsmallest(20, "confidence").index)
    sheet["checked_label"] = sheet["text"].map(truth)
    both = evalkit.review(frame, checked=sheet)
    alone = evalkit.review(frame, checked=sheet[:50]).to_dict()
    assert both.to_dict()["fields"] == alone["fields"]
    assert Counter(both.to_pandas()["labelled_by"])["reviewer"] == 70


def test_unsure_rows_need_a_confidence(jobs):
    jobs.run()
    with pytest.raises(InputError, match="label the file with --confidence"):
        jobs.draw(unsure=5)


def test_rows_added_since_the_draw_are_left_out_of_the_estimates(jobs):
    jobs.run()
    sheet = jobs.filled()
    before = jobs.check(sheet).to_dict()
    jobs.run(90, resume=True)
    after = jobs.check(sheet)
    assert after.to_dict()["fields"] == before["fields"]
    assert "has grown by 30 rows" in words(after)


def test_the_page_has_the_chart_and_keeps_a_rows_text_as_text(jobs):
    jobs.run([f"item {n} <script>alert(1)</script>" for n in range(100, 130)])
    jobs.check(jobs.filled(30)).save(page := jobs.folder / "review.html")
    html = page.read_text(encoding="utf-8")
    assert "<svg" in html and "&lt;script&gt;alert" in html and "<script>alert" not in html
