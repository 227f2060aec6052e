"""The sheet: how it is drawn and written, and the forms in which it comes back."""

import random
import subprocess

import openpyxl
import pandas as pd
import pytest

import evalkit
from evalkit.errors import InputError
from tests.review.conftest import read, truth, write
from tests.support.helpers import LABELS, tool

AWKWARD = [
    "=1+1 item 100",
    "+item 101",
    "@item 102",
    "-item 103 ;",
    '\'item 104 "x"',
    "item 105 \n2",
]
AWKWARD += [
    "item 106 é 好 🙂",
    "http://127.0.0.1/ item 107",
    "item 108 \x07 _x0041_",
    "{=A1 item 109 }",
]


def test_the_sheet_has_seeded_random_rows_and_hides_the_models_label(jobs):
    jobs.run([*(f"item {n}" for n in range(100, 160)), ""])
    sheet = jobs.draw()
    assert list(sheet[0]) == ["row", "text", "checked_label"]
    assert all(row["text"] == f"item {99 + int(row['row'])}" for row in sheet)
    assert sheet == jobs.draw() != jobs.draw(seed=1)
    assert jobs.draw(30)[:20] == sheet and len(jobs.draw(500)) == 60


def test_a_sheet_never_replaces_a_file(jobs):
    jobs.run()
    (sheet := jobs.folder / "sheet.csv").write_text("work")
    with pytest.raises(InputError, match="already exists"):
        evalkit.review(jobs.output, sheet)
    assert sheet.read_text() == "work"


def test_a_workbook_has_a_drop_down_and_descriptions_and_no_formula(jobs):
    jobs.run(AWKWARD, panel=None, labels=dict(zip(LABELS, ["glad", "sad", "=flat"], strict=True)))
    evalkit.review(jobs.output, path := jobs.folder / "sheet.xlsx")
    sheet, guide = openpyxl.load_workbook(path)
    assert {cell.data_type for cell in sheet["B"]} == {"s"} and sheet.freeze_panes == "A2"
    (rule,) = sheet.data_validations.dataValidation
    assert str(rule.sqref) == "C2:C11"
    listed = [cell for (cell,) in guide[rule.formula1.partition("!")[2].replace("$", "")]]
    described = {cell.value: cell.offset(0, 1).value for cell in listed}
    assert described == {"positive": "glad", "negative": "sad", "neutral": "=flat"}


@pytest.mark.parametrize(("drawn", "saved"), [("xlsx", "xlsx"), ("xlsx", "ods"), ("csv", "xlsx")])
def test_a_round_trip_through_libreoffice_keeps_every_row(jobs, drawn, saved):
    jobs.run(AWKWARD)
    evalkit.review(jobs.output, path := jobs.folder / f"sheet.{drawn}")
    if drawn == "csv":
        write(path, [row | {"checked_label": "neutral"} for row in read(path)], "utf-8-sig")
    else:
        workbook = openpyxl.load_workbook(path)
        for cell in workbook.active["C"][1:]:
            cell.value = "neutral"
        workbook.save(path)
    profile = f"-env:UserInstallation={(jobs.folder / 'profile').as_uri()}"
    command = [tool("soffice"), profile, "--headless", "--convert-to", saved, "--outdir", "saved"]
    command += ["--infilter=CSV:44,34,76"] * (drawn == "csv")  # UTF-8, as its dialog would offer
    subprocess.run([*command, path], cwd=jobs.folder, check=True, timeout=120)
    found = evalkit.review(jobs.output, checked=jobs.folder / "saved" / f"sheet.{saved}").to_dict()
    assert (found["checked"], found["warnings"]) == (len(AWKWARD), [])


def test_no_text_in_a_csv_sheet_is_a_formula(jobs):
    jobs.run(AWKWARD)
    sheet = jobs.filled()
    assert not any(row["text"].startswith(tuple("=+-@")) for row in sheet)
    assert jobs.check(sheet).to_dict()["checked"] == len(AWKWARD)


def test_a_sheet_reads_the_same_however_it_was_sorted_typed_or_saved(jobs):
    jobs.run([*AWKWARD, *(f"item {n}" for n in range(110, 140))])
    sheet = jobs.filled(40)
    clean = jobs.check(sheet).to_dict()
    random.Random(0).shuffle(sheet)
    retyped = [
        {"Notes": "hm", "Checked_Label": f" {row['checked_label'].upper()}", "Text": row["text"]}
        | {"Row": f"{row['row']}.0"}
        for row in sheet
    ]
    path = write(jobs.folder / "excel.csv", retyped, "cp1252", delimiter=";")
    assert evalkit.review(jobs.output, checked=path, encoding="cp1252").to_dict() == clean
    assert evalkit.review(jobs.output, checked=pd.DataFrame(retyped)).to_dict() == clean


def test_a_misspelt_label_names_its_row_and_changes_nothing(jobs):
    jobs.run()
    before = jobs.output.read_bytes()
    sheet = jobs.filled()
    sheet[7]["checked_label"] = "postive"
    with pytest.raises(InputError, match=f"line 9, for row {sheet[7]['row']}: 'postive'.*positive"):
        jobs.check(sheet)
    jobs.run(resume=True)
    assert jobs.output.read_bytes() == before


def test_one_row_with_two_labels_is_an_error(jobs):
    jobs.run()
    sheet = jobs.filled()
    other = next(label for label in LABELS if label != sheet[0]["checked_label"])
    with pytest.raises(InputError, match="give one row different labels"):
        jobs.check([*sheet, sheet[0] | {"checked_label": other}])


def test_the_command_draws_reads_and_makes_a_panel_with_the_jobs_task(jobs, cli):
    jobs.run(panel=None, labels=LABELS, prompt="How does it feel?")
    drawn = cli("review", "out.csv", "-o", "sheet.csv", "--random", 30)
    assert "evalkit review out.csv --checked sheet.csv" in drawn.out
    sheet = [row | {"checked_label": truth(row["text"])} for row in read("sheet.csv")]
    write("sheet.csv", sheet)
    found = cli("review", "out.csv", "--checked", "sheet.csv", "--panel", "gold", "--json").json()
    assert set(found["shares"]["neutral"]) == {"model", "corrected", "ci"}
    job_request = jobs.model.calls[-1].body
    raced = cli("run", "--panel", "gold", "--backend", jobs.model.url, "-c", 4, "-o", "r", "--json")
    assert raced.json()["conditions"][0]["accuracy"] == pytest.approx(found["accuracy"])
    assert jobs.model.calls[-1].body["messages"][0] == job_request["messages"][0]
    assert cli("review", "out.csv", "--checked", "sheet.csv", "--panel", "gold").code == 2


def test_several_fields_and_a_set_each_have_a_column(jobs):
    tags = {"type": "array", "items": {"enum": ["a", "b", "c"]}}
    schema = {"type": "object", "properties": {"label": {"enum": LABELS}, "tags": tags}}
    panel = jobs.harness.panel(schema=schema | {"required": ["label", "tags"]})
    server = jobs.harness.mock(lambda call: call.answer('{"label": "neutral", "tags": ["b", "a"]}'))
    job = jobs.label(server, 4, panel=panel)
    assert job.to_dict()["tags"] == {"tags": {"a": 4, "b": 4}} and "Tag counts" in str(job)
    sheet = sorted(jobs.draw(), key=lambda row: row["row"])
    for row, typed in zip(sheet, ["B; a", "c", "none", ""], strict=True):
        row |= {"checked_label": "neutral", "checked_tags": typed}
    fields = jobs.check(sheet).to_dict()["fields"]
    assert (fields["label"]["accuracy"], fields["tags"]["checked"]) == (1, 3)
    assert fields["tags"]["shares"]["a"]["corrected"] == pytest.approx(1 / 3)
    written = jobs.rows()
    assert [row["predicted_tags"] for row in written[1:3]] == ['["c"]', "[]"]
    jobs.label(server, 4, panel=panel, resume=True)
    assert jobs.rows() == written


def test_a_text_whose_quotes_autocorrect_has_curled_is_still_its_row(jobs):
    jobs.run([f'item {n} isn\'t "here"' for n in range(100, 130)])
    curled = str.maketrans("'\"", "\u2019\u201d")
    found = jobs.check([row | {"text": row["text"].translate(curled)} for row in jobs.filled(30)])
    assert (found.to_dict()["accuracy"], len(jobs.reviewed())) == (0.8, 30)
