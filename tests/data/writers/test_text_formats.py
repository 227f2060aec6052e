"""CSV and JSON sources come out as they went in."""

import json

import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest

from evalkit import InputError

QUALTRICS = [
    "ResponseId,text",
    "Response ID,How was it?",
    '"{""ImportId"":""_recordId""}","{""ImportId"":""QID1_TEXT""}"',
    "R_1,fine",
]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("q.csv", '\ufeff id ;Text\r\n007;"a;b"\r\n', '\ufeff id ;Text;added\r\n007;"a;b";yes\r\n'),
        ("q.csv", '"id","text"\n"1","a\rb"', '"id","text",added\n"1","a\rb",yes\n'),
        ("q.csv", "sep=;\nid;text\n1;a,b\n", "sep=;\nid;text;added\n1;a,b;yes\n"),
        ("q.csv", "'id';'text'\n1;'a;b, c'\n", "'id';'text';added\n1;'a;b, c';yes\n"),
        ("q.csv", "id;text\n1;'it''s;b'\n2;c\n", "id;text;added\n1;'it''s;b';yes\n2;c;yes\n"),
        ("q.csv", "id,text\n1,a,\n2,b,\n", "id,text,added\n1,a,yes\n2,b,yes\n"),
        ("q.csv", "text,n,m\na,1\nb,2\nc,3,4\n", "text,n,m,added\na,1,,yes\nb,2,,yes\nc,3,4,yes\n"),
        ("q.csv", "text\na, b\nc\n", 'text,added\n"a, b",yes\nc,yes\n'),
        ("q.tsv", "id\ttext\n1\ta,b\n", 'id,text,added\n1,"a,b",yes\n'),
    ],
)
def test_a_csv_keeps_its_dialect_and_each_rows_text(carry, name, before, after):
    path, _ = carry((name, before), "csv")
    assert path.read_bytes().decode() == after


def test_a_tsv_without_quoting_stays_one(carry):
    path, _ = carry(("q.tsv", 'id\ttext\n1\t"Hi," he said\n'), "tsv", answer='a "b"\nc')
    assert path.read_text() == 'id\ttext\tadded\n1\t"Hi," he said\ta "b"\\nc\n'


def test_another_encoding_becomes_utf8_that_a_spreadsheet_recognises(carry):
    path, _ = carry(
        ("q.csv", "id;text\n1;café\n".encode("cp1252")), "csv", "はい", encoding="cp1252"
    )
    assert path.read_bytes().decode() == "\ufeffid;text;added\n1;café;はい\n"


def test_single_quotes_far_down_a_file_are_named(carry):
    rows = "id;text\n" + "1;plain\n" * 600 + "2;'a;b'\n"
    with pytest.raises(InputError, match=r"line 602 .* single quotes"):
        carry(("q.csv", rows), "csv")


def test_the_further_rows_of_a_qualtrics_export_stay_in_its_header(carry, tmp_path):
    path, _ = carry(("q.csv", "\n".join(QUALTRICS)), "csv")
    endings = [",added", ",added", ',"{""ImportId"": ""added""}"', ",yes"]
    assert path.read_text().splitlines() == list(map(str.__add__, QUALTRICS, endings))
    workbook = openpyxl.Workbook()
    for line in (*QUALTRICS[:2], QUALTRICS[3]):
        workbook.active.append(line.split(","))
    workbook.save(tmp_path / "q.xlsx")
    for source in (tmp_path / "q.csv", tmp_path / "q.xlsx"):
        path, _ = carry(source, "jsonl")
        assert json.loads(path.read_text()) == {"ResponseId": "R_1", "text": "fine", "added": "yes"}


@pytest.mark.parametrize(
    ("header", "second", "rows"),
    [
        ("Respondent ID,Why?,,text", ",Response,Other,Open-Ended Response", 1),
        ("Why?,How?,,text", "Response,Response,Other,Open-Ended Response", 1),
        ("respondent_id,Why?,,text", ",Response,Other,Other (please specify)", 1),
        ("Respondent ID,Why?,,text", "7,Response,Other,a reply", 2),
    ],
)
def test_the_second_row_of_a_surveymonkey_export_is_no_data(carry, header, second, rows):
    path, _ = carry(("q.csv", f"{header}\n{second}\n8,Good,,fine\n"), "csv")
    assert (path.read_text().count(",yes"), path.read_text().count("\n")) == (rows, 3)


@pytest.mark.parametrize("lines", [1, 2])
def test_json_lines_keep_each_lines_text(carry, lines):
    line = '{"text":"caf\\u00e9",  "n": 1.10, "low": -Infinity, "big": 1e999, "at": {"x": [1]} '
    path, warnings = carry(("q.jsonl", f"{line}}}\n" * lines), "jsonl")
    assert (path.read_text(), warnings) == (f'{line}, "added": "yes"}}\n' * lines, "")


def test_json_values_get_their_own_parquet_types_or_their_column_is_named(carry):
    records = [
        {
            "text": "a",
            "low": float("-inf"),
            "at": {"x": 1},
            "tags": [1],
            "mixed": 1,
            "ragged": {"a": 1},
        },
        {"text": "b", "low": 2, "at": {"x": 2}, "tags": [], "mixed": "1", "ragged": {"b": 1}},
    ]
    path, warnings = carry(("q.jsonl", "\n".join(map(json.dumps, records))), "parquet")
    written = pyarrow.parquet.read_table(path).to_pydict()
    for key in ("low", "at", "tags"):
        assert written[key] == [record[key] for record in records]
    assert written["ragged"] == ['{"a": 1}', '{"b": 1}']
    assert warnings.startswith("in the columns mixed, ragged, values that have no single")


def test_a_number_that_no_float_holds_keeps_its_digits(carry):
    source = ("q.json", '[{"text": "a", "n": 0.12345678901234567890123}]')
    for suffix in ("csv", "jsonl"):
        assert "0.12345678901234567890123" in carry(source, suffix)[0].read_text()


@pytest.mark.parametrize("orient", ["columns", "split", "index"])
def test_the_index_that_pandas_wrote_into_json_is_kept(carry, orient):
    frame = pd.DataFrame({"text": ["a", "b"]}, index=["t-9", "t-4"])
    path, _ = carry(("q.json", frame.to_json(orient=orient)), "csv")
    assert pd.read_csv(path).to_dict("list") == {
        "text": ["a", "b"],
        "index": ["t-9", "t-4"],
        "added": ["yes", "yes"],
    }
    plain = frame.reset_index(drop=True).to_json(orient=orient)
    assert list(pd.read_csv(carry(("q.json", plain), "csv")[0])) == ["text", "added"]


def test_records_that_each_have_a_new_key_stay_records(carry):
    lines = "".join(f'{{"text": "a", "key{n}": 1}}\n' for n in range(20_000))
    path, _ = carry(("q.jsonl", lines), "jsonl")
    assert path.read_text() == lines.replace("}", ', "added": "yes"}')
    for suffix in ("csv", "parquet"):
        with pytest.raises(InputError, match=r"write \.jsonl instead"):
            carry(("q.jsonl", lines), suffix)


def test_a_workbooks_empty_cells_leave_a_column_its_type(carry, tmp_path):
    pd.DataFrame({"text": ["a", "b"], "n": [None, 3]}).to_excel(tmp_path / "q.xlsx", index=False)
    path, warnings = carry(tmp_path / "q.xlsx", "parquet")
    assert (pyarrow.parquet.read_table(path)["n"].to_pylist(), warnings) == ([None, 3], "")
