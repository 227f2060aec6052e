"""Read a pandas DataFrame, or a data set of the `datasets` library."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas
import pyarrow

from evalkit.data.sources.parquet import MAX_BATCH_ROWS, MAX_WHOLE_BATCH_ROWS, fill_from_arrow
from evalkit.data.sources.table import (
    BATCH_BYTES,
    NumberedRow,
    Table,
    Wanted,
    cell_text,
    choose_split,
    ignore_notice,
    text_cells,
    unique_keys,
)
from evalkit.errors import InputError
from evalkit.text import listed, one_line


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

    def batches_with_rows() -> Iterator[tuple[list[NumberedRow], Any]]:
        fitting = BATCH_BYTES * whole.num_rows // (whole.nbytes or 1)
        for batch in whole.to_batches(max(min(fitting, MAX_BATCH_ROWS), 1)):
            yield list(islice(rows, batch.num_rows)), batch

    table.arrow_schema = whole.schema
    table.arrow_batches = batches_with_rows()
    return table


def _as_arrow(frame: pandas.DataFrame, table: Table) -> Any:
    """Convert a frame, with its index first. A column that Arrow cannot hold becomes text."""
    index = frame.index
    width = frame.shape[1]
    has_index = index.names != [None] or not index.equals(pandas.RangeIndex(len(frame)))
    given = [name if isinstance(name, str) else cell_text(name) for name in frame.columns]
    columns = [frame.iloc[:, position] for position in range(width)]
    if has_index:
        for level, name in enumerate(index.names):
            given.append(f"__index_level_{level}__" if name is None else str(name))
            columns.append(index.get_level_values(level).to_series())
    names = unique_keys(given, table.warnings.append)
    converted = {}
    as_text = []
    for name, column in zip(names, columns, strict=True):
        dense = column
        if isinstance(column.dtype, pandas.SparseDtype):
            dense = column.astype(column.dtype.subtype)
        converted[name] = dense.reset_index(drop=True)
        if not _fits_arrow(converted[name]):
            converted[name] = _as_text_column(column)
            as_text.append(name)
    if as_text:
        named = listed(as_text, len(as_text))
        table.warnings.append(f"the values of {named} have no single type, and are written as text")
    index_names = names[width:]
    plain = pandas.DataFrame(converted)
    if has_index:
        plain = plain.set_index(index_names)
        plain.index.names = [
            None if old is None else new for old, new in zip(index.names, index_names, strict=True)
        ]
    whole = pyarrow.Table.from_pandas(plain, preserve_index=has_index, nthreads=1)
    return whole.select([*range(width, whole.num_columns), *range(width)])


def _as_text_column(column: pandas.Series) -> pandas.Series:
    """Return a column's values as text, with None for those that are missing."""
    pairs = zip(text_cells(column.tolist(), ignore_notice), column.isna(), strict=True)
    return pandas.Series([None if is_missing else text for text, is_missing in pairs], dtype=object)


def _fits_arrow(column: pandas.Series) -> bool:
    """Return whether every value of a column converts to Arrow unchanged."""
    try:
        array = pyarrow.array(column, from_pandas=True)
        if column.dtype != object or array.type == pyarrow.string():
            return True
        pairs = zip(column, column.isna(), array.to_pylist(), strict=True)
        return all(is_missing or _survives_arrow(old, new) for old, is_missing, new in pairs)
    except (pyarrow.ArrowException, ValueError, TypeError, OverflowError):
        return False


def _survives_arrow(old: Any, new: Any) -> bool:
    """Return whether a value came back from Arrow equal. An array or tuple may be a list."""
    if hasattr(old, "tolist"):
        old = old.tolist()
    if isinstance(old, list | tuple):
        return (
            isinstance(new, list) and len(old) == len(new) and all(map(_survives_arrow, old, new))
        )
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_survives_arrow(old[key], new[key]) for key in old)
    return isinstance(old, bool) == isinstance(new, bool) and bool(old == new)


def read_hub_dataset(source: str, split: str | None, revision: str | None, wanted: Wanted) -> Table:
    """Read `owner/name` or `owner/name:config` at one commit, which the table records."""
    import datasets
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    name, _, config = source.partition(":")
    try:
        # Asked first, because `datasets` falls back on any cached revision when it gets no answer.
        commit = huggingface_hub.dataset_info(name, revision=revision, timeout=30).sha
        splits = _download_split(name, config or None, commit, split)
    except InputError:
        raise
    except Exception as error:  # these libraries share no base error
        hint = f" (write {name}:CONFIG)" if "Config name is missing" in str(error) else ""
        raise InputError(
            f"{source} is not a file here, and cannot be loaded as a hub data set{hint}: "
            f"{one_line(str(error), 300)}"
        ) from None
    table = read_dataset(splits, source, split, wanted)
    table.revision = commit
    return table


def _download_split(name: str, config: str | None, commit: str | None, split: str | None) -> Any:
    """Download only the chosen split's files. Given `split=`, `datasets` would fetch them all."""
    import datasets

    files = datasets.load_dataset_builder(name, config, revision=commit).config.data_files
    if not files:
        return datasets.load_dataset(name, config, revision=commit)
    by_split = {str(key): list(paths) for key, paths in files.items()}
    chosen = choose_split(list(by_split), split, name)
    return datasets.load_dataset(
        name,
        config,
        revision=commit,
        data_files={chosen: by_split[chosen]},
        verification_mode="no_checks",
    )


def read_saved_dataset(folder: Path, split: str | None, wanted: Wanted) -> Table:
    """Read a folder that `save_to_disk` wrote as a table."""
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{folder} cannot be read as a saved data set: {error}") from None
    return read_dataset(saved, folder.resolve().name, split, wanted)


def read_dataset(dataset: Any, name: str, split: str | None, wanted: Wanted) -> Table:
    """Read a Dataset, or one split of a DatasetDict, as a table."""
    import datasets

    if isinstance(dataset, datasets.DatasetDict):
        split = choose_split([str(key) for key in dataset], split, name)
        dataset = dataset[split]
        name = f"{name} (split {split})"
    elif split is not None and split != str(dataset.split):
        raise InputError(f"{name} is a single split: leave out --split")
    table = Table(name, "row")
    names = [dataset.column_names[at] for at in table.choose(dataset.column_names, wanted)]
    if wanted.whole:
        chosen = dataset
        batch_rows = MAX_WHOLE_BATCH_ROWS
    else:
        chosen = dataset.select_columns(list(dict.fromkeys(names)))
        batch_rows = MAX_BATCH_ROWS
    pieces = chosen.with_format("arrow").iter(batch_rows)
    batches = (batch for piece in pieces for batch in piece.to_batches())
    return fill_from_arrow(table, dataset.features.arrow_schema, batches, chosen.features.to_dict())
