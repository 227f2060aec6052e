"""fastText lines give a text that is free of labels."""

import bz2

import pytest

from evalkit.errors import InputError
from tests.data.sources.reading import cells_of, table_of

LINES = '__label__good Fine, "really"\n__label__bad Never  again\n'
ROWS = [('Fine, "really"', "good"), ("Never  again", "bad")]
SAVED = {
    "windows": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "files joined": LINES.replace("\n_", "\n\ufeff_"),
    "tabs": LINES.replace("good ", "good\t").replace("bad ", "bad\t"),
    "commas": LINES.replace("good ", "good, ").replace("bad ", "bad, "),
    "labels last": 'Fine, "really" __label__good\nNever  again __label__bad',
    "label repeated": LINES.replace("again", "again __label__bad"),
    "csv writer": '"__label__good Fine, ""really"""\n__label__bad Never  again\n',
}


@pytest.mark.parametrize("name", ["a.txt", "a.TRAIN", "a.valid", "a.ft", "a.csv", "a.x1", "train"])
def test_the_content_decides_and_not_the_name(write, name):
    assert cells_of(write(name, LINES)) == ROWS


def test_packed_lines_are_read(write):
    assert cells_of(write("train.ft.txt.bz2", bz2.compress(LINES.encode()))) == ROWS


@pytest.mark.parametrize("form", SAVED)
def test_the_way_the_lines_were_saved_changes_no_row(write, form):
    assert cells_of(write("in.txt", SAVED[form])) == ROWS


@pytest.mark.parametrize("form", SAVED)
def test_the_first_column_without_a_header_holds_no_label(write, form):
    assert cells_of(write("in.txt", SAVED[form]), "0", header=False) == [row[:1] for row in ROWS]


def test_several_labels_are_a_list(write):
    assert cells_of(write("in.txt", "__label__a __label__b Why?")) == [("Why?", ["a", "b"])]


def test_a_line_without_a_label_does_not_pass_unnoticed(write):
    assert "line 1 has no label" in table_of(write("in.txt", "Title\n" + LINES)).warnings[0]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("label\ttext\n__label__x\ta\n__label__x\tb\n", "text label"),
        ("__label__x\ta\n__label__x\tb\n", "1 0"),
        ("__label__x,a\n__label__x,b\n", "1 0"),
        ("a\t__label__x\nb\t__label__x\n", "0 1"),
    ],
)
def test_a_table_with_a_column_of_such_labels_stays_a_table(write, content, columns):
    assert cells_of(write("in.txt", content), columns) == [("a", "__label__x"), ("b", "__label__x")]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (LINES, "1 0", "give --text text --label label"),
        (LINES, "review", "its columns are text, label"),
        (LINES + "__label__ a b", "text", "line 3: each __label__ must start a word"),
        (LINES + "glued__label__a", "text", "line 3: each __label__ must start a word"),
        ("__label__a café".encode("cp1252"), "text", "--encoding"),
    ],
)
def test_what_cannot_be_read_is_refused(write, content, columns, message):
    with pytest.raises(InputError, match=message):
        table_of(write("in.train", content), columns)
