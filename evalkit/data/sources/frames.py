"""Reading a pandas DataFrame. Its whole rows are carried as Arrow, with its index."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import pandas
import pyarrow

from evalkit.data.limits import BATCH_BYTES
from evalkit.data.sources.cells import cell_text
from evalkit.data.sources.columnar import BATCH_ROWS
from evalkit.data.sources.table import NumberedRow, Table, Wanted
from evalkit.data.values import text_cells, unique_keys
from evalkit.text import listed


def read_frame(frame: pandas.DataFrame, wanted: Wanted) -> Table:
    """Read a DataFrame as a table, with its rows numbered from 0, as `iloc` counts."""
    table = Table("DataFrame", "row")
    positions = table.choose([cell_text(name) for name in frame.columns], wanted)
    columns = [frame.iloc[:, position].astype(object) for position in positions]
    rows = enumerate(zip(*(column.mask(column.isna(), "") for column in columns), strict=True))
    if not wanted.whole:
        table.rows = rows
        return table
    whole = _as_arrow(frame, table)

    def with_their_rows() -> Iterator[tuple[list[NumberedRow], Any]]:
        fitting = BATCH_BYTES * whole.num_rows // (whole.nbytes or 1)
        for batch in whole.to_batches(max(min(fitting, BATCH_ROWS), 1)):
            yield list(islice(rows, batch.num_rows)), batch

    table.arrow_schema = whole.schema
    table.arrow_batches = with_their_rows()
    return table


def _as_arrow(frame: pandas.DataFrame, table: Table) -> Any:
    """Convert a frame, with its index first. A column that Arrow cannot hold becomes text."""
    index = frame.index
    has_index = index.names != [None] or not index.equals(pandas.RangeIndex(len(frame)))
    levels = range(index.nlevels if has_index else 0)
    given = [name if isinstance(name, str) else cell_text(name) for name in frame.columns]
    given += [
        f"__index_level_{n}__" if index.names[n] is None else str(index.names[n]) for n in levels
    ]
    names = unique_keys(given, table.warnings.append)
    columns = [frame.iloc[:, position] for position in range(frame.shape[1])]
    columns += [index.get_level_values(n).to_series() for n in levels]
    carried = {}
    as_text = []
    for name, column in zip(names, columns, strict=True):
        dtype = column.dtype.subtype if isinstance(column.dtype, pandas.SparseDtype) else None
        carried[name] = (column if dtype is None else column.astype(dtype)).reset_index(drop=True)
        if not _fits_arrow(carried[name]):
            texts = text_cells(column.tolist(), lambda _: None)
            present = (
                None if gone else text for text, gone in zip(texts, column.isna(), strict=True)
            )
            carried[name] = pandas.Series(list(present), dtype=object)
            as_text.append(name)
    if as_text:
        named = listed(as_text, len(as_text))
        table.warnings.append(f"the values of {named} have no single type, and are written as text")
    index_names = names[frame.shape[1] :]
    plain = pandas.DataFrame(carried)
    if has_index:
        plain = plain.set_index(index_names)
        plain.index.names = [
            None if old is None else new for old, new in zip(index.names, index_names, strict=True)
        ]
    whole = pyarrow.Table.from_pandas(plain, preserve_index=has_index, nthreads=1)
    width = frame.shape[1]
    return whole.select([*range(width, whole.num_columns), *range(width)])


def _fits_arrow(column: pandas.Series) -> bool:
    """Return whether Arrow holds each of a column's values as it is."""
    try:
        array = pyarrow.array(column, from_pandas=True)
        if column.dtype != object or array.type == pyarrow.string():
            return True
        pairs = zip(column, column.isna(), array.to_pylist(), strict=True)
        return all(is_missing or _is_same(old, new) for old, is_missing, new in pairs)
    except (pyarrow.ArrowException, ValueError, TypeError, OverflowError):
        return False


def _is_same(old: Any, new: Any) -> bool:
    """Return whether a value came back from Arrow equal. An array or tuple may be a list."""
    old = old.tolist() if hasattr(old, "tolist") else old
    if isinstance(old, list | tuple):
        return isinstance(new, list) and len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in old)
    return isinstance(old, bool) == isinstance(new, bool) and bool(old == new)
