"""Choosing the reader for a source. A reader's library loads only when it is needed."""

import os
import re
import sys
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from evalkit.data.sources.archives import COMPRESSIONS, source_file, unpacked
from evalkit.data.sources.delimited import read_delimited
from evalkit.data.sources.fasttext import is_fasttext, read_fasttext
from evalkit.data.sources.folders import read_folder
from evalkit.data.sources.formats import FILE_KINDS, SourceFile, kind_of_suffix
from evalkit.data.sources.records import read_records
from evalkit.data.sources.table import Table, Wanted
from evalkit.errors import InputError


def open_table(
    source: object,
    wanted: Wanted,
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    split: str | None = None,
    revision: str | None = None,
) -> Table:
    """Open a file, folder, hub name, DataFrame or data set as a table of the wanted columns."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is None:
        kind = _kind_of_object(source)
        _check_options(kind, wanted, sheet, split)
        return _read_object(source, kind, split, wanted)
    if (kind := _kind_of_path(path, source)) == "file":
        return _read_file(source_file(path), wanted, encoding, sheet, split)
    _check_options(kind, wanted, sheet, split)
    if kind == "folder":
        return read_folder(path, encoding, split, wanted)
    from evalkit.data.sources.hub import read_hub, read_saved

    if kind == "saved":
        return read_saved(path, split, wanted)
    return read_hub(str(source), split, revision, wanted)


def _check_options(kind: str, wanted: Wanted, sheet: str | None, split: str | None) -> None:
    if sheet is not None and kind != "workbook":
        raise InputError("--sheet applies only to a workbook")
    if split is not None and kind not in ("hub", "saved", "Dataset", "folder", "json"):
        raise InputError("--split applies only to a data set, a folder or a JSON file")
    if not wanted.header and kind not in ("delimited", "workbook", "fasttext", "json"):
        raise InputError("--no-header applies only to text files and workbooks")


def _read_file(
    file: SourceFile, wanted: Wanted, encoding: str | None, sheet: str | None, split: str | None
) -> Table:
    kind = _kind_of_file(file, encoding, wanted)
    _check_options(kind, wanted, sheet, split)
    match kind:
        case "delimited":
            return read_delimited(file, encoding, wanted)
        case "fasttext":
            return read_fasttext(file, encoding, wanted)
        case "json":
            return read_records(file, encoding, split, wanted)
        case "parquet":
            from evalkit.data.sources.parquet import read_parquet

            return read_parquet(unpacked(file), wanted)
    from evalkit.data.sources.spreadsheet import read_spreadsheet

    return read_spreadsheet(unpacked(file), sheet, wanted)


def _read_object(source: Any, kind: str, split: str | None, wanted: Wanted) -> Table:
    if kind == "DataFrame":
        from evalkit.data.sources.frames import read_frame

        return read_frame(source, wanted)
    from evalkit.data.sources.hub import read_dataset

    return read_dataset(source, kind, split, wanted)


def _kind_of_object(source: object) -> str:
    # Whoever made the object has loaded its library.
    pandas = sys.modules.get("pandas")
    datasets = sys.modules.get("datasets")
    if pandas and isinstance(source, pandas.DataFrame):
        return "DataFrame"
    if datasets and isinstance(source, datasets.Dataset | datasets.DatasetDict):
        return "Dataset"
    raise InputError(
        "the source must be a path, a hub name, a pandas DataFrame or a datasets.Dataset, "
        f"not {type(source).__name__}"
    )


def _kind_of_path(path: Path, typed: object) -> str:
    if path.is_dir():
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return "saved"
        return "folder"
    if not path.exists():
        if isinstance(typed, str) and _is_hub_name(typed):
            return "hub"
        raise InputError(f"{path} does not exist{_missing_file_hint(path)}")
    if not path.is_file():
        raise InputError(
            f"{path} is a pipe or a device, and evalkit reads its input more than once: "
            "save it as a file"
        )
    if not path.stat().st_size:
        raise InputError(f"{path.name} is empty")
    return "file"


def _kind_of_file(file: SourceFile, encoding: str | None, wanted: Wanted) -> str:
    if kind := kind_of_suffix(file.suffix):
        return "fasttext" if kind == "delimited" and is_fasttext(file, encoding, wanted) else kind
    with suppress(InputError):  # under an unknown ending it may not be text at all
        if is_fasttext(file, encoding, wanted):
            return "fasttext"
    known = " ".join(suffix for suffixes in FILE_KINDS.values() for suffix in suffixes)
    raise InputError(
        f"cannot tell the format of {file.name}: its name must end in one of {known}, "
        f"which one of {' '.join(COMPRESSIONS)} .zip may follow; fastText lines may have any name"
    )


def _is_hub_name(name: str) -> bool:
    """Return whether the name has the form `owner/name` and does not look like a local path."""
    match = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)(:[\w.-]+)?", name, re.ASCII)
    return bool(
        match and not Path(match[1]).exists() and not re.search(r"\.([a-zA-Z]+|bz2)$", match[2])
    )


def _missing_file_hint(path: Path) -> str:
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    if nearest := get_close_matches(path.name, neighbours, n=1, cutoff=0.7):
        return f"; did you mean {path.with_name(nearest[0])}?"
    return "" if path.suffix else "; a hub data set is named owner/name"
