"""Corrections stay with their rows, in the output and in every later call of the job."""

import json
import random

import pandas as pd
import pytest

import evalkit
from evalkit.errors import InputError
from evalkit.store.corrections import Reviews
from evalkit.verbs.label.corrections import LabelledFile
from evalkit.verbs.review.checked import read_checked
from evalkit.verbs.review.steps import ReviewedJob, _described_output
from tests.review.conftest import read, truth, write
from tests.support.helpers import LABELS
from tests.support.model import Model


def queue_of(jobs, rows):
    return write(jobs.folder / "queue.csv", [{"n": n, "text": text} for n, text in rows])


def by_n(sheet):
    return {str(int(row["row"]) - 1): row["checked_label"] for row in sheet}


def test_checked_rows_get_the_reviewers_label_and_no_other_row_changes(jobs):
    jobs.run()
    before = jobs.rows()
    sheet = jobs.filled()
    jobs.check(sheet)
    assert jobs.reviewed() == by_n(sheet)
    for old, new in zip(before, jobs.rows(), strict=True):
        if new["labelled_by"] != "reviewer":
            assert new == old | {"labelled_by": "a"}
        else:
            is_same = old["predicted_label"] == new["predicted_label"]
            assert bool(new["predicted_rationale"]) == is_same


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_a_resumed_job_keeps_them_in_every_format(jobs, suffix):
    jobs.output = jobs.folder / f"out.{suffix}"
    jobs.run()
    sheet = jobs.filled()
    reviewed = jobs.check(sheet).to_pandas()
    resumed = jobs.run(80, resume=True)
    frame = resumed.to_pandas()
    assert resumed.to_dict()["reviewed"] == 20
    pd.testing.assert_frame_equal(frame[:60], reviewed, check_like=True)
    kept = frame[frame["labelled_by"] == "reviewer"]
    assert dict(zip(map(str, kept["n"]), kept["predicted_label"], strict=True)) == by_n(sheet)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_read_first", [True, False])
def test_they_follow_their_rows_through_a_shuffled_and_grown_file(jobs, seed, is_read_first):
    seeded = random.Random(seed)
    rows = [(n, f"item {100 + seeded.randrange(25)}") for n in range(90)]  # with many equal texts
    jobs.run(queue_of(jobs, rows[:60]))
    sheet = [row | {"checked_label": seeded.choice(LABELS)} for row in jobs.draw()]
    if is_read_first:
        jobs.check(sheet)
    seeded.shuffle(rows)
    jobs.run(queue_of(jobs, rows), resume=True)
    if not is_read_first:
        assert "no longer those that the sheet" in jobs.check(sheet).to_dict()["warnings"][0]
    assert jobs.reviewed() == by_n(sheet)


def test_a_correction_does_not_move_to_an_equal_text_when_its_row_is_gone(jobs):
    rows = [(0, "item 100"), (1, "item 100"), (2, "item 101")]
    jobs.run(queue_of(jobs, rows))
    jobs.check([row for row in jobs.filled() if row["row"] == "1"])
    jobs.run(queue_of(jobs, rows[1:]), resume=True)
    assert jobs.reviewed() == {}
    jobs.run(queue_of(jobs, rows[::-1]), resume=True)
    assert jobs.reviewed() == {"0": "negative"}


@pytest.mark.parametrize(
    "texts",
    [
        ("item {} :)", "item {} :("),
        ("item {} 好?", "item {} 坏?"),
        ("item {} " + "the same opening " * 200 + "yes", "item {} " + "the same opening " * 200),
    ],
)
def test_a_sheet_from_another_job_is_refused_however_alike_its_texts(jobs, texts):
    jobs.run([texts[0].format(n) for n in range(100, 130)])
    sheet = jobs.filled()
    jobs.output = jobs.folder / "other.csv"
    jobs.run([texts[1].format(n) for n in range(100, 130)])
    jobs.draw()  # the same row numbers
    with pytest.raises(InputError, match="the sheet is not of"):
        jobs.check(sheet)
    assert jobs.reviewed() == {}


def test_a_row_whose_number_and_text_disagree_corrects_no_other_row(jobs):
    jobs.run()
    sheet = jobs.filled()
    sheet[0]["text"] += " and more"
    assert f"({sheet[0]['row']})" in jobs.check(sheet).to_dict()["warnings"][0]
    assert jobs.reviewed() == by_n(sheet[1:])


@pytest.mark.parametrize("is_sorted", [False, True])
def test_labels_edited_in_the_output_become_corrections(jobs, is_sorted):
    jobs.run()
    rows = jobs.rows()
    rows[3]["predicted_label"] = "Neutral "
    rows[4]["predicted_label"] = ""
    rows[5]["predicted_rationale"] = "my note"
    edited = write(jobs.output, rows[::-1] if is_sorted else rows, delimiter=";").read_bytes()
    jobs.run(70, resume=True)
    assert jobs.reviewed() == {"3": "neutral"}
    assert (jobs.folder / "out.edited-1.csv").read_bytes() == edited
    jobs.run(80, resume=True)
    assert jobs.reviewed() == {"3": "neutral"} and not (jobs.folder / "out.edited-2.csv").exists()


def test_an_edit_may_follow_or_undo_the_correction_of_an_equal_text(jobs):
    texts = ["item 100"] * 3
    jobs.run(texts)
    jobs.check([row for row in jobs.filled() if row["row"] == "1"])
    rows = jobs.rows()
    rows[0]["predicted_label"], rows[1]["predicted_label"] = "neutral", "negative"
    write(jobs.output, rows)
    jobs.run(texts, resume=True)
    assert jobs.reviewed() == {"0": "neutral", "1": "negative"}


def test_a_misspelt_edit_names_its_line_and_the_file_stays(jobs):
    jobs.run()
    rows = jobs.rows()
    rows[3]["predicted_label"] = "nuetral"
    edited = write(jobs.output, rows).read_bytes()
    with pytest.raises(InputError, match="line 5: 'nuetral' is no label"):
        jobs.run(resume=True)
    assert jobs.output.read_bytes() == edited


def test_an_edited_output_is_reviewed_against_the_models_own_labels(jobs):
    jobs.run(30)
    write(jobs.output, [row | {"predicted_label": truth(row["text"])} for row in jobs.rows()])
    assert jobs.check(jobs.filled(30)).to_dict()["accuracy"] == 0.8


def test_they_outlast_a_new_prompt_but_not_the_loss_of_their_label(jobs):
    jobs.run(panel=None, labels=LABELS)
    sheet = jobs.filled()
    jobs.check(sheet)
    jobs.run(panel=None, labels=LABELS, prompt="Look again.", resume=True)
    assert jobs.reviewed() == by_n(sheet)
    jobs.run(panel=None, labels=LABELS[:2], resume=True)
    assert jobs.reviewed() == {n: label for n, label in by_n(sheet).items() if label != "neutral"}


def test_a_frame_keeps_its_index_and_its_corrections_for_the_next_call(jobs):
    frame = pd.DataFrame({"body": [f"item {n}" for n in range(100, 160)]}, index=range(60, 0, -1))
    labelled = jobs.run(frame[:40], text="body", output=None)
    sheet = evalkit.review(labelled, random=20).to_pandas()
    sheet["checked_label"] = sheet["body"].map(truth)
    reviewed = evalkit.review(labelled, checked=sheet)
    corrected = reviewed.to_pandas()
    assert list(corrected.index) == list(frame.index[:40])
    assert list(corrected["predicted_label"].iloc[sheet["row"] - 1]) == list(sheet["checked_label"])
    assert set(reviewed.shares["label"]) == set(LABELS)
    later = jobs.run(frame, text="body", output=None).to_pandas()
    pd.testing.assert_frame_equal(later[:40], corrected, check_like=True, check_dtype=False)


def test_a_file_without_its_journal_is_measured_and_left_as_it_is(jobs):
    jobs.run()
    sheet = jobs.filled()
    copy = write(jobs.folder / "copy.csv", jobs.rows())
    found = evalkit.review(copy, checked=pd.DataFrame(sheet)).to_dict()
    assert read(copy) == jobs.rows() and not found["is_kept"]
    assert found["shares"] == jobs.check(sheet).to_dict()["shares"]


def test_two_models_frames_share_corrections_but_each_has_its_own_accuracy(harness, jobs):
    frame = pd.DataFrame({"text": [f"item {100 + n}" for n in range(60)]})
    models = jobs.model, Model(harness, lambda asked: LABELS[asked.number % 3], seconds=0.001)
    task = {"panel": harness.panel(task="seed = 71"), "quiet": True}
    results = [evalkit.label(frame, backends=model.url, **task) for model in models]
    sheet = evalkit.review(results[0], random=60).to_pandas()
    sheet["checked_label"] = sheet.text.map(truth)

    def accuracies():
        return [evalkit.review(one, checked=sheet).to_dict()["accuracy"] for one in results]

    assert accuracies() == [0.8, 1]
    results += [evalkit.label(frame, backends=model.url, **task) for model in models]
    assert accuracies() == [0.8, 1, 0.8, 1]


def edit_label(jobs, n, label):
    column = list(jobs.rows()[0]).index("predicted_label")
    lines = jobs.output.read_bytes().decode().splitlines(keepends=True)
    cells = lines[n + 1].split(",")
    lines[n + 1] = ",".join([*cells[:column], label, *cells[column + 1 :]])
    jobs.output.write_bytes("".join(lines).encode())


def test_a_later_hand_edit_outlasts_the_sheet_and_can_itself_be_undone(jobs):
    jobs.run()
    sheet = jobs.filled(60)
    jobs.check(sheet)
    jobs.run(resume=True)
    first = jobs.reviewed()["1"]
    other = LABELS[LABELS.index(first) - 1]
    edit_label(jobs, 1, other)
    jobs.check(sheet)
    assert jobs.reviewed()["1"] == other
    edit_label(jobs, 1, first)
    jobs.run(resume=True)
    assert jobs.reviewed()["1"] == first


def test_a_correction_whose_row_is_in_doubt_is_counted_in_a_warning(jobs):
    jobs.run(queue_of(jobs, [(1, "item 100")]))
    jobs.check(jobs.filled(1))
    job = jobs.run(queue_of(jobs, [(7, "item 100"), (8, "item 100")]), resume=True)
    assert "1 correction went unused, as their rows cannot be told" in job.to_dict()["warnings"][0]


def test_a_valid_null_is_a_label(tmp_path):
    (file := tmp_path / "out.csv").write_text("text,predicted_label,outcome\na,,valid\nb,x,valid\n")
    sheet = pd.DataFrame({"row": [1, 2], "text": ["a", "b"], "checked_label": ["null", "x"]})
    written = _described_output(file, ["text"], ["x", "y"])
    written.schema["properties"]["label"] = {"enum": ["x", None]}
    job = ReviewedJob(file, LabelledFile(file, written), None, Reviews())
    assert read_checked(job, sheet, None, None)[0].fields["label"].accuracy == 1


def test_any_table_of_predictions_comes_back_corrected(tmp_path):
    (file := tmp_path / "theirs.csv").write_text("text,predicted_label\na,x\nb,y\n")
    sheet = pd.DataFrame({"row": [1], "text": ["a"], "checked_label": ["y"]})
    assert evalkit.review(file, checked=sheet).to_pandas().predicted_label.tolist() == ["y", "y"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "jsonl"])
def test_the_output_of_a_file_of_requests_is_reviewed_and_resumed(jobs, suffix):
    def line(n):
        messages = [{"role": "system", "content": "Answer in JSON."}]
        messages.append({"role": "user", "content": f"item {n}"})
        schema = {"type": "object", "properties": {"label": {"enum": list(LABELS)}}}
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        body = {"model": "m", "messages": messages, "response_format": form}
        return json.dumps({"custom_id": f"r{n}", "body": body}) + "\n"

    (queue := jobs.folder / "requests.jsonl").write_text("".join(map(line, range(100, 130))))
    output = jobs.folder / f"answers.{suffix}"
    job = {"backends": jobs.model.url, "output": output, "quiet": True}
    evalkit.label(queue, **job)
    sheet = evalkit.review(output, random=30).to_pandas()
    sheet["checked_label"] = sheet.iloc[:, 1].map(truth)
    assert evalkit.review(output, checked=sheet).to_dict()["accuracy"] == 0.8
    labels = evalkit.label(queue, resume=True, **job).to_pandas()["predicted_label"]
    assert list(labels) == [LABELS[n % 3] for n in range(100, 130)]


def test_sets_of_tags_without_a_journal_ask_for_it():
    frame = pd.DataFrame({"text": ["one", "two"], "predicted_label": ['["x", "y"]', '["x"]']})
    with pytest.raises(InputError, match="only with the job's journal"):
        evalkit.review(frame, random=2)


def test_a_row_without_a_label_is_labelled_by_nobody_in_a_frame(jobs):
    frame = pd.DataFrame({"text": ["", *(f"item {100 + n}" for n in range(20))]})
    job = evalkit.label(frame, backends={"a": jobs.model.url}, panel=jobs.panel, quiet=True)
    sheet = evalkit.review(job, random=1).to_pandas()
    sheet["checked_label"] = sheet.text.map(truth)
    by = evalkit.review(job, checked=sheet).to_pandas()["labelled_by"]
    assert pd.isna(by[0]) and by.value_counts().to_dict() == {"a": 19, "reviewer": 1}


def test_a_report_in_a_format_that_a_review_lacks_is_refused_before_any_change(jobs, cli):
    jobs.run()
    sheet, before = write(jobs.folder / "sheet.csv", jobs.filled()), jobs.rows()
    done = cli("review", jobs.output, "--checked", sheet, "--report", "report.csv")
    assert (done.code, ".html, .md" in done.err, jobs.rows()) == (2, True, before)
