"""An .xlsx output keeps values as they are, and text as text."""

from datetime import UTC, date, datetime

import openpyxl
import pandas as pd
import pytest

from evalkit import InputError


def cells(path):
    return list(openpyxl.load_workbook(path).active.iter_rows(min_row=2))


def test_text_is_never_a_formula_a_number_or_a_link(carry):
    texts = ["=1+1", "007", "{=A1}", "http://127.0.0.1/", "2024-01-02"]
    path, warnings = carry(("q.csv", "\n".join(["text", *texts])), "xlsx", answer="=2+2")
    assert [(text.value, added.value) for text, added in cells(path)] == [
        (t, "=2+2") for t in texts
    ]
    kinds = {(cell.data_type, cell.hyperlink) for row in cells(path) for cell in row}
    assert (kinds, warnings) == ({("s", None)}, "")


def test_typed_values_stay_typed_or_are_named_in_a_warning(carry):
    kept = {"text": "a", "n": 3, "x": 0.5, "ok": True, "at": datetime(2024, 1, 2, 3, 4, 5)}
    as_text = {"id": 2**60, "old": date(1800, 1, 1), "utc": datetime(2024, 1, 2, tzinfo=UTC)}
    path, warnings = carry(pd.DataFrame([kept | as_text]), "xlsx")
    values = [cell.value for cell in cells(path)[0]]
    assert values[:7] == [*kept.values(), str(2**60), "1800-01-01"]
    assert values[7].startswith("2024-01-02")
    assert all(name in warnings for name in as_text)


def test_a_cell_that_a_workbook_would_cut_is_refused(carry):
    with pytest.raises(InputError, match="a cell of over 32,767 characters"):
        carry(("q.csv", "text\n" + "x" * 40_000), "xlsx")
