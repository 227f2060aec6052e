"""JSON whose rows are lists, or are kept in splits."""

import json

import pytest

from evalkit.errors import InputError
from tests.data.sources.reading import cells_of, table_of

ROWS = [("set a timer", "timer"), ("who won", "oos")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
COLUMNS = {key: [record[key] for record in RECORDS] for key in RECORDS[0]}
SWAPPED = [row[::-1] for row in ROWS]
SPLITS = json.dumps({"version": 1, "train": [("x", "y")], "test": ROWS})
SAVED = {
    "list": json.dumps(ROWS),
    "indented list": json.dumps(ROWS, indent=1),
    "list with leading commas": json.dumps(ROWS).replace("], ", "]\n, "),
    "lines": "\r\n\r\n".join(map(json.dumps, ROWS)),
    "only split": json.dumps({"labels": ["timer", "oos"], "train": ROWS}),
    "header": json.dumps([("Text", "Label"), *ROWS]),
}


@pytest.mark.parametrize("columns", ["0 1", "text LABEL"])
@pytest.mark.parametrize("form", SAVED)
def test_pairs_are_read_by_position_or_by_name(write, form, columns):
    assert cells_of(write("in.json", SAVED[form]), columns) == ROWS


@pytest.mark.parametrize("rows", [ROWS, RECORDS, COLUMNS])
def test_a_split_is_chosen_by_name(write, rows):
    path = write("in.json", json.dumps({"train": [("x", "y")], "test": rows}))
    assert cells_of(path, split="test") == ROWS
    assert table_of(path, split="test").name == "in.json (split test)"


def test_no_header_is_accepted_for_pairs(write):
    assert cells_of(write("in.json", SPLITS), "0 1", header=False, split="test") == ROWS


def test_one_line_of_json_lines_is_one_pair(write):
    assert cells_of(write("in.jsonl", json.dumps(ROWS[0]))) == ROWS[:1]


@pytest.mark.parametrize(
    "document",
    [
        [("label", "text"), *SWAPPED],
        {"columns": ["label", "text"], "index": [0, 1], "data": SWAPPED},
        {"data": RECORDS, "classes": [("timer", 0), ("oos", 1)]},
    ],
)
def test_names_in_the_file_win_over_the_order_of_a_pair(write, document):
    assert cells_of(write("in.json", json.dumps(document))) == ROWS


@pytest.mark.parametrize(
    ("content", "split", "message"),
    [
        (SPLITS, None, "splits train, test: choose one with --split"),
        (json.dumps({"a": RECORDS, "b": RECORDS}), None, "splits a, b: choose one with --split"),
        (SPLITS, "val", "no split 'val'; its splits are train, test"),
        (SAVED["list"], "test", "has no splits"),
        (SAVED["lines"], "test", "has no splits"),
        ('[["a", "b"], ["c"]]', None, "record 2 is not a list of 2 values"),
        ('["a", "b"]\n"cd"', None, "line 2 is not a list of 2 values"),
        ('[["a", "b", "c"]]', None, "give each column by its position"),
        ('["a text", "another"]', None, "record 1 is not a JSON object"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_unclear_is_refused(write, content, split, message):
    with pytest.raises(InputError, match=message):
        table_of(write("in.json", content), split=split)
