"""Open any source as a table: unpack it if it is compressed, and choose its reader.

This module also recognizes OpenAI batch files, and extracts the text of their requests.
"""

import bz2
import gzip
import json
import lzma
import os
import re
import shutil
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

from evalkit.data.sources.delimited import read_delimited
from evalkit.data.sources.records import read_records
from evalkit.data.sources.spreadsheet import read_spreadsheet
from evalkit.data.sources.table import (
    FILE_KINDS,
    NumberedRow,
    SourceFile,
    Table,
    Verbatim,
    Wanted,
    is_hidden,
    kind_of_suffix,
    plain_file,
    read_lines,
)
from evalkit.data.sources.text_files import is_fasttext, read_fasttext, read_folder
from evalkit.errors import InputError
from evalkit.task.written import Body, without_the_item
from evalkit.text import counted, one_line

COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# Any file may unpack to this size, and a larger one to this many times its own.
MAX_UNPACKED_BYTES = 100_000_000
MAX_UNPACKED_RATIO = 100

_DOCUMENTATION = re.compile(r"read_?me|licen[cs]e|copying|notice|citation|changelog", re.IGNORECASE)
# zipfile raises RuntimeError for a method that it lacks, and ValueError for a damaged offset.
_DAMAGE_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)

BODY = "body"
CUSTOM_ID = "custom_id"

_BODY_KEY = re.compile(r'"body"\s*:\s*\{')
_BATCH_FILE_PEEK_LINES = 10


def _source_file(path: Path) -> SourceFile:
    """Return the file at the path, or the file packed in it, after checking that it unpacks."""
    suffix = path.suffix.lower()
    inner = Path(path.stem).suffix.lower()
    if {suffix, inner} & {".tar", ".tgz"}:
        raise InputError(f"{path.name} is a tar archive: unpack it, and name the file or folder")
    if suffix != ".zip" and suffix not in COMPRESSIONS:
        return plain_file(path)
    try:
        if suffix == ".zip":
            file = _zipped_table(path, inner)
        else:
            file = SourceFile(path, path.name, inner, partial(COMPRESSIONS[suffix], path))
        _check_unpacks(file)
    except PermissionError as error:
        raise InputError(f"{path.name} cannot be read: {error.strerror}") from None
    except _DAMAGE_ERRORS as error:
        raise InputError(
            f"{path.name} is damaged, or is not a {suffix} file that can be unpacked: "
            f"{one_line(str(error), 200) or 'it ends too soon'}"
        ) from None
    return file


def _as_plain_file(file: SourceFile) -> SourceFile:
    """Return a plain file for formats that need random access, unpacking it if necessary.

    The temporary copy is deleted once the returned object is garbage-collected.
    """
    if file.unpack is None:
        return file
    folder = tempfile.mkdtemp(prefix="evalkit-")
    copy = plain_file(Path(folder, f"table{file.suffix}"), file.name)
    weakref.finalize(copy, shutil.rmtree, folder, ignore_errors=True)
    try:
        with file.open() as packed, copy.path.open("wb") as target:
            shutil.copyfileobj(packed, target)
    except OSError as error:
        raise InputError(f"{file.name} cannot be unpacked into {folder}: {error}") from None
    return copy


def _check_unpacks(file: SourceFile) -> None:
    """Read a packed file to its end, to check its size and its checksum.

    The checksum comes last, so without this pass damage would show as a fault in some row.
    """
    limit = max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * file.path.stat().st_size)
    size = 0
    with file.open() as stream:
        while chunk := stream.read(1 << 20):
            size += len(chunk)
            if size > limit:
                raise InputError(
                    f"{file.name} unpacks to over {MAX_UNPACKED_RATIO} times its size: "
                    "if you trust it, unpack it yourself"
                )
    if not size:
        raise InputError(f"{file.name} is empty")


def _zipped_table(path: Path, inner_suffix: str) -> SourceFile:
    """Return the one table in a zip archive, ignoring hidden files and documentation."""
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if _is_visible_file(entry)]
    data = [entry for entry in entries if not _DOCUMENTATION.fullmatch(_entry_path(entry).stem)]
    data = data or entries
    tables = [entry for entry in data if kind_of_suffix(_entry_path(entry).suffix)]
    if not data:
        raise InputError(f"{path.name} is empty")
    if len(candidates := tables or data) > 1:
        noun = "table" if tables else "file"
        listing = one_line(", ".join(sorted(entry.filename for entry in candidates)), 300)
        raise InputError(
            f"{path.name} holds {counted(len(candidates), noun)} "
            f"({listing}): unpack it, and name one of them or their folder"
        )
    entry = candidates[0]
    if entry.flag_bits & 1:
        raise InputError(f"{path.name} has a password: unpack it, and name the file in it")
    name = f"{path.name} ({one_line(entry.filename, 80)})"
    suffix = _entry_path(entry).suffix.lower() or inner_suffix
    return SourceFile(path, name, suffix, partial(_open_entry, path, entry))


def _entry_path(entry: zipfile.ZipInfo) -> PurePosixPath:
    return PurePosixPath(entry.filename.replace("\\", "/"))  # as some Windows programs write it


def _is_visible_file(entry: zipfile.ZipInfo) -> bool:
    return not entry.filename.endswith(("/", "\\")) and not any(
        map(is_hidden, _entry_path(entry).parts)
    )


def _open_entry(path: Path, entry: zipfile.ZipInfo) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # the entry keeps the file open until it is closed
        return archive.open(entry)


def open_table(
    source: object,
    wanted: Wanted,
    *,
    encoding: str | None = None,
    sheet: str | int | None = None,
    split: str | None = None,
    revision: str | None = None,
) -> Table:
    """Open a file, folder, hub name, DataFrame or data set as a table of the wanted columns."""
    sheet = None if sheet is None else str(sheet)
    if not isinstance(source, str | os.PathLike):
        return _read_object(source, wanted, sheet, split)
    path = Path(source).expanduser()
    if (kind := _kind_of_path(path, source)) == "file":
        return _read_file(_source_file(path), wanted, encoding, sheet, split)
    _check_options(kind, wanted, sheet, split)
    if kind == "folder":
        return read_folder(path, encoding, split, wanted)
    from evalkit.data.sources.frames import read_hub_dataset, read_saved_dataset

    if kind == "saved":
        return read_saved_dataset(path, split, wanted)
    return read_hub_dataset(str(source), split, revision, wanted)


def _check_options(kind: str, wanted: Wanted, sheet: str | None, split: str | None) -> None:
    """Raise InputError for an option that does not apply to this kind of source."""
    if sheet is not None and kind != "workbook":
        raise InputError("--sheet applies only to a workbook")
    if split is not None and kind not in ("hub", "saved", "Dataset", "folder", "json"):
        raise InputError("--split applies only to a data set, a folder or a JSON file")
    if not wanted.header and kind not in ("delimited", "workbook", "fasttext", "json"):
        raise InputError("--no-header applies only to text files and workbooks")


def _read_file(
    file: SourceFile, wanted: Wanted, encoding: str | None, sheet: str | None, split: str | None
) -> Table:
    """Read a file with the reader for its format."""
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

            return read_parquet(_as_plain_file(file), wanted)
    return read_spreadsheet(_as_plain_file(file), sheet, wanted)


def _read_object(source: Any, wanted: Wanted, sheet: str | None, split: str | None) -> Table:
    """Read a DataFrame or a data set that is already in memory."""
    # Whoever made the object has loaded its library.
    pandas = sys.modules.get("pandas")
    datasets = sys.modules.get("datasets")
    if pandas and isinstance(source, pandas.DataFrame):
        from evalkit.data.sources.frames import read_frame

        _check_options("DataFrame", wanted, sheet, split)
        return read_frame(source, wanted)
    if datasets and isinstance(source, datasets.Dataset | datasets.DatasetDict):
        from evalkit.data.sources.frames import read_dataset

        _check_options("Dataset", wanted, sheet, split)
        return read_dataset(source, "Dataset", split, wanted)
    if is_arrow_stream(source):
        from evalkit.data.sources.parquet import read_arrow_stream

        _check_options("DataFrame", wanted, sheet, split)
        return read_arrow_stream(source, wanted)
    kind = type(source)
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
    if kind.__name__ == "LazyFrame":
        raise InputError(f"a {name} has no rows yet: give the result of its collect()")
    raise InputError(
        "the source must be a path, a hub name, a datasets.Dataset, or a frame of pandas, Polars "
        f"or another library that exports Arrow (__arrow_c_stream__), not {name}"
    )


def is_arrow_stream(source: object) -> bool:
    """Return whether a source is read through Arrow. Those of pandas have their own reader."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(source, pandas.DataFrame | pandas.Series):
        return False
    return hasattr(type(source), "__arrow_c_stream__")


def _kind_of_path(path: Path, given: object) -> str:
    """Return "saved", "folder", "hub" or "file". `given` is the path as the user passed it."""
    if path.is_dir():
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return "saved"
        return "folder"
    if not path.exists():
        if isinstance(given, str) and _is_hub_name(given):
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
    """Return a key of FILE_KINDS by the file's suffix, or "fasttext" by its content."""
    if kind := kind_of_suffix(file.suffix):
        if kind == "delimited" and is_fasttext(file, encoding, wanted):
            return "fasttext"
        return kind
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
    """Return the end of the message for a missing file, such as a similar name beside it."""
    if path.parent.is_dir():
        neighbours = [entry.name for entry in path.parent.iterdir()]
        if nearest := get_close_matches(path.name, neighbours, n=1, cutoff=0.7):
            return f"; did you mean {path.with_name(nearest[0])}?"
    if path.suffix:
        return ""
    return "; a hub data set is named owner/name"


def first_request(source: object, encoding: str | None) -> tuple[Body, str] | None:
    """Return a batch file's first request body and its place, or None for any other source."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if not path.is_file():
        return None
    file = _source_file(path)
    if kind_of_suffix(file.suffix) != "json":
        return None
    # Any other JSON is left unparsed, since reading it may need the user's columns or split.
    if not any(map(_BODY_KEY.search, islice(read_lines(file, encoding), _BATCH_FILE_PEEK_LINES))):
        return None
    table = open_table(source, Wanted(["0"], whole=True), encoding=encoding)
    for number, values in table.rows:
        record = values[-1]
        if not isinstance(record, dict) or not isinstance(record.get(BODY), dict):
            return None
        if "messages" not in record[BODY] and not record.keys() >= {CUSTOM_ID, "url"}:
            return None
        _split_request(record[BODY], table, number)
        return record[BODY], table.place(number)
    return None


def with_request_texts(table: Table) -> Table:
    """Replace a table's first column, of bodies, with the text of each one's last user message."""
    table.columns[0] = "text"
    table.rows = _request_rows(table.rows, table)
    table.arrow_batches = (
        (list(_request_rows(rows, table)), arrow) for rows, arrow in table.arrow_batches
    )
    return table


def _request_rows(rows: Iterable[NumberedRow], table: Table) -> Iterator[NumberedRow]:
    """Yield the rows with each body replaced by its text.

    Raises InputError at a request that differs from the first in more than that text.
    """
    first: tuple[int, Body] | None = None
    for number, (body, *others) in rows:
        rest, text = _split_request(body, table, number)
        first = first or (number, rest)
        if key := _first_difference(first[1], rest):
            raise InputError(
                f"{table.place(number)} differs from {table.unit} {first[0]} in "
                f"{one_line(key, 80)}, and only the last user message may differ: give each kind "
                "of request its own file"
            )
        yield number, [Verbatim(text), *others]


def _split_request(body: Any, table: Table, number: int) -> tuple[Body, str]:
    """Return a request body without its last user message's text, and that text."""
    try:
        # In a CSV file or a workbook that a job wrote, the body is JSON text.
        return without_the_item(json.loads(body) if isinstance(body, str) else body)
    except ValueError as error:
        raise InputError(f"{table.place(number)}: {error}") from None


def _first_difference(first: Body, other: Body) -> str | None:
    """Name the first part in which two bodies differ. The order of a schema's properties counts."""
    for key in first | other:
        old = first.get(key)
        new = other.get(key)
        if key == "messages" and old != new and len(old or ()) == len(new or ()):
            return next(
                f"messages[{at}]"
                for at in range(len(old or ()))
                if first[key][at] != other[key][at]
            )
        if old != new or (
            key == "response_format" and _schema_property_names(old) != _schema_property_names(new)
        ):
            return key
    return None


def _schema_property_names(response_format: Any) -> list[str]:
    with suppress(LookupError, TypeError):
        return list(response_format["json_schema"]["schema"]["properties"])
    return []
