"""Rows that leave out their last cells, as Mechanical Turk writes them."""

import pytest

import evalkit
from evalkit.errors import InputError
from tests.data.sources.reading import cells_of, table_of

HEADER = '"HITId","Input.text","Answer.label","Approve","Reject"\r\n'
BATCH = HEADER + '"1","Well, ""no""","bad"\r\n"2","two\r\nlines","good"\r\n'
COLUMNS = "Input.text Answer.label"
ROWS = [('Well, "no"', "bad"), ("two\r\nlines", "good")]


@pytest.mark.parametrize("columns", [COLUMNS, "1 2"])
@pytest.mark.parametrize("separator", ",;\t")
def test_a_batch_is_read(write, columns, separator):
    assert cells_of(write("in.csv", BATCH.replace('","', f'"{separator}"')), columns) == ROWS


def test_a_batch_of_one_row_is_read(write):
    assert cells_of(write("in.csv", HEADER + "1,a,b\n"), COLUMNS) == [("a", "b")]


def test_a_partly_reviewed_batch_is_read_without_a_warning(write):
    table = table_of(write("in.csv", HEADER + "1,a,x\n2,b,y,x\n3,c,z,,careless\n"), COLUMNS)
    assert [cells for _, cells in table.rows] == [["a", "x"], ["b", "y"], ["c", "z"]]
    assert table.warnings == []


def test_batches_joined_end_to_end_are_read(write):
    assert cells_of(write("in.csv", BATCH + BATCH), COLUMNS) == ROWS + ROWS


def test_the_cells_taken_as_empty_are_named(write):
    assert "as empty: Approve, Reject" in table_of(write("in.csv", BATCH), COLUMNS).notes[0]


def test_any_file_may_leave_out_its_last_cells(write):
    path = write("in.csv", "text,label,note\na,x\nb,y,unsure\nc,x\n")
    assert cells_of(path) == [("a", "x"), ("b", "y"), ("c", "x")]


def test_a_comma_that_fills_a_short_row_does_not_pass_unnoticed(write):
    table = table_of(write("in.csv", "text,label,note\na,x\nwell, no,y\nc,x\n"))
    assert "line 3 has 3 cells and line 2 has 2" in table.warnings[0]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (BATCH + '"3","cut short"\n', COLUMNS, "line 5 has 2 cells"),
        (BATCH + '3,"stray,12"\n', "Input.text", "line 5 has 2 cells"),
        (BATCH + '"3","open,"bad"\n', COLUMNS, "line 5: a quote is not closed"),
        (BATCH + "3,first half\nsecond half,bad\n", COLUMNS, "line 5 .* ends before the column"),
        (BATCH + "3,a,b,c,d,e\n", COLUMNS, "line 5 has 6 cells"),
        (BATCH, "Input.text Approve", "line 2 has 3 cells and ends before the column 'Approve'"),
        ('text,size,label,note\na,1,x,\nb,2,y,\n"Big,12",x,\n', "text label", "line 4 has 3 cells"),
        ("text,label\na,x\nfirst\nsecond\nthird,y\n", "text", "line 3 has 1 cell"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_row_that_is_short_for_another_reason_is_refused(write, content, columns, message):
    with pytest.raises(InputError, match=message):
        table_of(write("in.csv", content), columns)


def test_a_panel_has_one_kind_of_line_end(write, tmp_path):
    source = write("in.csv", BATCH)
    panel = evalkit.freeze(source, tmp_path / "panel", text="Input.text", size="all")
    assert '"two\\nlines"' in (panel.path / "items.jsonl").read_text()
