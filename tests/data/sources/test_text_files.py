"""Text files as people save them give the right rows, or an error that names the cause."""

import json

import pytest

from evalkit.data.freeze.steps import freeze_panel
from evalkit.errors import InputError

ROWS = [("Never again", "bad"), ('Said "fine",\nand left', "good"), ("café", "good")]
QUOTED = '"Said ""fine"",\nand left"'
CSV = f"text,label\nNever again,bad\n{QUOTED},good\ncafé,good\n"
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        options = {"text": "text", "label": "label", "size": "all"} | options
        return freeze_panel(path, tmp_path / "panel", **options)

    return read


def rows_of(frozen):
    return sorted((*item.fields.values(), item.label) for item in frozen.panel.items)


def separated(separator):
    rows = [("text", "label"), ROWS[0], (QUOTED, "good"), ROWS[2]]
    return "".join(separator.join(row) + "\n" for row in rows)


SAVED_CSV = {
    "byte-order mark": "\ufeff" + CSV,
    "windows line ends": CSV.replace("\n", "\r\n"),
    "old mac line ends": CSV.replace("\n", "\r"),
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "bars": separated("|"),
    "padded": separated(", "),
    "declared separator": "sep=~\n" + separated("~"),
    "title": "Reviews, spring\n\n" + CSV,
    "title that is a column name": "Text\n" + CSV,
    "blank rows": CSV.replace("bad\n", "bad\n\n  \n,\n") + ",\n",
    "header in capitals": CSV.replace("text,label", " TEXT ,Label"),
    "separator ends each row": CSV.replace("bad", "bad,").replace("good", "good,"),
    "separator ends the header": CSV.replace("label", "label,"),
    "files joined": CSV.replace("bad\n", "bad\ntext,label\n"),
    "accents apart": CSV.replace("é", "e\u0301"),
    "list from pandas": CSV.replace("bad", "['bad']"),
}
SAVED_JSON = {
    "lines": "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n"),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "wrapped array": json.dumps({"version": 1, "data": RECORDS}),
    "lists by column": json.dumps({key: [row[key] for row in RECORDS] for key in RECORDS[0]}),
    "key in another case": JSONL.replace('"label": "bad"', '"Label": ["bad"]'),
}


@pytest.mark.parametrize("form", SAVED_CSV)
def test_the_way_a_csv_was_saved_changes_no_row(read, form):
    assert rows_of(read(SAVED_CSV[form])) == ROWS


@pytest.mark.parametrize("form", SAVED_JSON)
def test_the_shape_of_a_json_file_changes_no_row(read, form):
    assert rows_of(read(SAVED_JSON[form], "in.json")) == ROWS


def test_text_that_looks_like_a_value_is_not_converted(read):
    texts = ["007", "1.0", "1/2/24", "1e5", "NA", "None", "TRUE", "null"]
    frozen = read("text,label\n" + "".join(f"{text},NA\n" for text in texts))
    assert rows_of(frozen) == [(text, "NA") for text in texts]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(("name", "content"), [("in.csv", CSV), ("in.jsonl", JSONL)])
def test_another_encoding_is_refused_until_it_is_named(read, encoding, name, content):
    encoded = content.replace("\\u00e9", "é").encode(encoding)
    with pytest.raises(InputError, match="--encoding"):
        read(encoded, name)
    assert rows_of(read(encoded, name, encoding=encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", CSV + "well, no,bad\n", "line 6 has 3 cells"),
        ("in.csv", CSV + "well, no,\n", "line 6 has 3 cells"),
        ("in.csv", CSV + "first half\nsecond half,bad\n", "line 6 has 1 cell"),
        ("in.csv", CSV + '"open,bad\nnext,good\n', "line 6: a quote is not closed"),
        ("in.csv", '"text","label"\n"a","b"\n"So" he said,bad\n', "line 3: a quote is not closed"),
        ("in.csv", "text,label,label\na,b,c\n", "2 columns named 'label', at positions 1, 2"),
        ("in.csv", "texts;label\na;b\n", "its columns are texts, label; did you mean 'texts'"),
        ("in.csv", "text,label\n", "no row with text"),
        ("in.csv", "text,label\na,\n", "column label is empty"),
        ("in.csv", "\n\n", "is empty"),
        ("in.csv", f"text,label\n{'a' * 1_000_001},b\n", "line 2: .* limit of 1,000,000"),
        ("in.jsonl", JSONL + '{"text": "cut', "line 4, column 10 is not valid JSON"),
        ("in.jsonl", JSONL + '{"text": "a", "text": "b"}', "line 4: the key 'text' appears twice"),
        ("in.jsonl", JSONL + '{"text": "\\ud83d"}', "line 4 holds text that is not valid"),
        ("in.jsonl", JSONL + "[1]", "line 4 is not a JSON object"),
        ("in.xlsx", CSV, "cannot be read as a workbook"),
        ("in.parquet", CSV, "cannot be read as Parquet"),
        ("in.docx", CSV, "cannot tell the format"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_broken_file_is_refused_and_nothing_is_written(read, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)
    assert not (tmp_path / "panel").exists()


def test_quotes_in_an_unquoted_tsv_swallow_no_rows(read):
    frozen = read('text\tlabel\n"Big\ta\nmiddle\tb\n12"\ta\n', "in.tsv")
    assert rows_of(frozen) == [('"Big', "a"), ('12"', "a"), ("middle", "b")]


def test_stray_quotes_that_pair_up_in_a_csv_do_not_pass_unnoticed(read):
    assert "line 2: a quoted cell" in read('text,label\n"Big,a\nmiddle,b\n12",a\n').warnings[0]
    assert read(CSV).warnings == []


def test_a_totals_row_does_not_pass_unnoticed(read):
    assert "if it is a total" in read("text,label\na,1\nb,1\nTotal,2\n").warnings[0]


def test_commas_do_not_cut_the_text_of_a_one_column_file(read):
    frozen = read('text\nwell, no\n"yes, then"\n', label=None)
    assert rows_of(frozen) == [("well, no", None), ("yes, then", None)]


@pytest.mark.parametrize("top", ["", "review,verdict\n", "Title\n,verdict\n"])
def test_columns_by_position_lose_no_row_and_gain_no_header(read, top):
    frozen = read(top + "a,1\nb,0\nc,1\n", text=0, label=1)
    assert rows_of(frozen) == [("a", "1"), ("b", "0"), ("c", "1")]


def test_no_header_keeps_a_first_row_whose_label_is_its_own(read):
    assert rows_of(read("a,x\nb,y\n", text=0, label=1, header=False)) == [("a", "x"), ("b", "y")]


def test_a_name_wins_over_a_position(read):
    frozen = read("1,0\nx,a\ny,b\n", text="0", label="1")
    assert rows_of(frozen) == [("a", "x"), ("b", "y")]
    assert "was taken as the name" in frozen.warnings[0]


def test_a_nested_label_that_the_first_record_lacks_is_found(read):
    tasks = [
        {"data": {"text": "a"}, "annotations": []},
        {"data": {"text": "b"}, "annotations": [{"choices": ["yes"]}]},
    ]
    columns = {"text": "data.text", "label": "annotations.0.choices"}
    frozen = read(json.dumps(tasks), "in.json", **columns, labels="yes,no")
    assert rows_of(frozen) == [("a", None), ("b", "yes")]
    assert sorted(frozen.panel.variant.prompts.values()) == ["a", "b"]
