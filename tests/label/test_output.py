"""Every input row comes out once, in order and unchanged."""

import json
from datetime import date

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

import evalkit
from tests.support.helpers import SCHEMA, labelled
from tests.support.shaped import answer_correctly

ODD = [" item 100 ", 'item 101, "quoted"\r\nand\ra\nbreak', "=item 102", "item 103 café 🎉", ""]


def test_cells_come_out_as_they_went_in(harness, label_jobs):
    label_jobs.label(harness.mock(answer_correctly), ODD)
    assert label_jobs.column("text") == ODD
    assert label_jobs.column("n") == list("01234")
    assert label_jobs.column("outcome") == ["valid"] * 4 + ["no_text"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
@pytest.mark.parametrize("kind", ["csv", "csv.gz", "jsonl", "parquet", "xlsx", "frame"])
def test_every_source_goes_into_every_format(harness, label_jobs, kind, suffix):
    frame = pd.DataFrame({"n": [7, 8, 9], "Text": ["item 0", "item 1, ok", "item 2"]})
    source, output = label_jobs.folder / f"in.{kind}", label_jobs.folder / f"out.{suffix}"
    match kind:
        case "jsonl":
            frame.to_json(source, orient="records", lines=True)
        case "frame":
            source = frame
        case _:
            name = {"xlsx": "excel", "csv.gz": "csv"}.get(kind, kind)
            getattr(frame, f"to_{name}")(source, index=False)
    label_jobs.label(harness.mock(answer_correctly), source, output=output, variants=["label-only"])
    read = {
        "parquet": pd.read_parquet,
        "jsonl": lambda path: pd.read_json(path, lines=True),
        "tsv": lambda path: pd.read_csv(path, sep="\t"),
    }.get(suffix, pd.read_csv)
    assert read(output).astype(str).to_dict("list") == frame.astype(str).to_dict("list") | {
        "predicted_label": ["positive", "negative", "neutral"],
        "outcome": ["valid"] * 3,
    }


def test_json_records_keep_their_own_keys_and_types(harness, label_jobs):
    records = [{"text": "item 0", "at": {"x": [1, None]}}, {"big": 2**70, "text": "item 1"}]
    source, output = label_jobs.folder / "in.jsonl", label_jobs.folder / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, records)))
    label_jobs.label(harness.mock(answer_correctly), source, output=output, variants=["label-only"])
    assert [json.loads(line) for line in output.read_text().splitlines()] == [
        record | {"predicted_label": label, "outcome": "valid"}
        for record, label in zip(records, ["positive", "negative"], strict=True)
    ]


def test_parquet_columns_keep_their_types(harness, label_jobs):
    table = pyarrow.table(
        {
            "text": ["item 0", None],
            "small": pyarrow.array([None, 3], pyarrow.int8()),
            "day": [date(2026, 1, 2), None],
            "at": pyarrow.array([1_000_000_001, None], pyarrow.timestamp("ns", "UTC")),
            "tags": [["a"], []],
            "raw": [b"\xff", None],
        }
    )
    source, output = label_jobs.folder / "in.parquet", label_jobs.folder / "out.parquet"
    pyarrow.parquet.write_table(table, source)
    label_jobs.label(harness.mock(answer_correctly), source, output=output)
    written = pyarrow.parquet.read_table(output)
    assert written.select(table.column_names).equals(table)
    assert written["predicted_label"].to_pylist() == ["positive", None]


def test_a_workbooks_whole_numbers_stay_whole(harness, label_jobs):
    workbook = openpyxl.Workbook()
    for row in (["id", "text"], [12345678901, "item 0"]):
        workbook.active.append(row)
    workbook.save(label_jobs.folder / "in.xlsx")
    label_jobs.label(harness.mock(answer_correctly), label_jobs.folder / "in.xlsx")
    assert label_jobs.column("id") == ["12345678901"]


def test_no_column_of_the_input_is_overwritten(harness, label_jobs):
    frame = pd.DataFrame({"text": ["item 0"], "Outcome": ["won"], "predicted_label": ["old"]})
    result = label_jobs.label(harness.mock(answer_correctly), frame, variants=["label-only"])
    assert label_jobs.rows() == [
        frame.iloc[0].to_dict() | {"predicted_label_2": "positive", "outcome_2": "valid"}
    ]
    assert "ours is outcome_2" in str(result)


@pytest.mark.parametrize("written", ["=1+1", "@cmd", "-2+3", "\t=1"])
def test_model_written_text_stays_text_in_a_spreadsheet_and_exact_elsewhere(
    harness, label_jobs, written
):
    server = harness.mock(lambda call: call.answer(labelled("neutral", written)))
    label_jobs.label(server, 1)
    label_jobs.label(server, 1, output=label_jobs.folder / "out.jsonl")
    assert label_jobs.column("predicted_rationale") == [f"'{written}"]
    assert (
        json.loads((label_jobs.folder / "out.jsonl").read_text())["predicted_rationale"] == written
    )


def test_each_property_of_the_answer_has_a_column_of_its_own_type(harness, label_jobs):
    more = {"urgent": {"type": "boolean"}, "score": {"type": "integer"}}
    more["tags"] = {"type": "array", "items": {"enum": ["a", "b"]}}
    properties = SCHEMA["properties"] | more
    panel = harness.panel(schema=SCHEMA | {"properties": properties, "required": list(properties)})
    answer = {"label": "neutral", "rationale": "r", "urgent": True, "score": -3, "tags": ["b", "a"]}
    server = harness.mock(lambda call: call.answer(json.dumps(answer)))
    label_jobs.label(server, 1, panel=panel, output=label_jobs.folder / "out.parquet")
    (row,) = pyarrow.parquet.read_table(label_jobs.folder / "out.parquet").to_pylist()
    assert {key: row[f"predicted_{key}"] for key in answer} == answer
    label_jobs.label(server, 1, panel=panel)
    assert list(label_jobs.rows()[0].values())[4:7] == ["true", "-3", '["b", "a"]']


def test_a_fault_late_in_the_input_is_found_before_anything_is_sent(harness, label_jobs):
    queue = label_jobs.queue(2000)
    queue.write_bytes(queue.read_bytes() + b"1,too,many\n")
    with pytest.raises(evalkit.InputError, match="line 2002"):
        label_jobs.label(server := harness.mock(answer_correctly), queue)
    assert server.hits == []
    assert list(label_jobs.folder.glob("out*")) == []


def test_the_summary_gives_shares_cost_and_whether_it_was_simulated(harness, label_jobs):
    result = label_jobs.label(harness.mock(answer_correctly).backend | {"price_per_hour": 3600}, 9)
    summary = result.to_dict()
    assert summary["labels"] == {"label": {"negative": 3, "neutral": 3, "positive": 3}}
    assert summary["cost"] == pytest.approx(summary["spent_s"])
    assert (summary["forecast_s"], summary["simulated"]) == (None, False)
    assert "33.3%" in str(result)
    assert "SIMULATED" in str(
        label_jobs.label(harness.simulator(), output=label_jobs.folder / "other.csv")
    )
