"""Read Parquet files, folders of them, and Arrow streams and batches.

This module also converts Arrow arrays to Python values and back, for the writers.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from itertools import chain, pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow
import pyarrow.parquet
from pyarrow import types

from evalkit.data.sources.table import (
    AS_TEXT,
    BATCH_BYTES,
    SPLIT_NAME,
    DateText,
    Notice,
    NumberedRow,
    SourceFile,
    Table,
    Wanted,
    choose_split,
    ignore_notice,
    plain_file,
    require_no_split,
    text_cells,
)
from evalkit.errors import InputError
from evalkit.text import one_line

# A batch's size in bytes is known only once it is read, so a whole source is read in small ones.
MAX_WHOLE_BATCH_ROWS = 64
MAX_BATCH_ROWS = 1024

_MISSING_PARTITION = "__HIVE_DEFAULT_PARTITION__"

SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"  # a key of the footer

_MIXED = "values that have no single Parquet type are written as text"
_OUT_OF_RANGE = "times beyond any calendar are written as text, with their stored number"
_MAX_NESTING_DEPTH = 30
_SCALAR_TYPES = {
    bool: pyarrow.bool_(),
    float: pyarrow.float64(),
    str: pyarrow.string(),
    date: pyarrow.date32(),
    datetime: pyarrow.timestamp("us"),
    time: pyarrow.time64("us"),
    timedelta: pyarrow.duration("us"),
}
_INTEGER_TYPES = {"small": pyarrow.int64(), "large": pyarrow.int64(), "unsigned": pyarrow.uint64()}


def fill_from_arrow(
    table: Table, schema: Any, batches: Iterable[Any], features: dict[str, Any]
) -> Table:
    """Give a table the rows of `batches`, numbered from 0. `features` describes a data set."""
    names = [schema.names[position] for position in table.positions]
    for name in names:
        if schema.names.count(name) > 1:
            raise InputError(f"{table.name} has several columns named {name!r}: rename them")
    classes = {name: _class_names(features.get(name)) for name in names}
    if named := [name for name in classes if classes[name]]:
        table.notes.append(f"Replaced the class numbers in {', '.join(named)} with their names.")

    def batches_with_rows() -> Iterator[tuple[list[NumberedRow], Any]]:
        first = 0
        for batch in batches:
            columns = [_column_values(batch, name, classes[name], table) for name in names]
            yield list(enumerate(zip(*columns, strict=True), first)), batch
            first += batch.num_rows

    if table.header is None:
        table.rows = chain.from_iterable(rows for rows, _ in batches_with_rows())
    else:
        table.arrow_schema = schema
        table.arrow_batches = batches_with_rows()
    return table


def as_arrow_table(source: Any) -> Any:
    """Take an Arrow stream into memory, since it may be readable only once.

    A stream of single values, such as a Polars Series, becomes a table of one column.
    """
    try:
        try:
            reader = pyarrow.RecordBatchReader.from_stream(source)
        except pyarrow.ArrowInvalid:
            return pyarrow.table(
                {getattr(source, "name", "") or "text": pyarrow.chunked_array(source)}
            )
        return reader.read_all()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"the Arrow stream cannot be read: {one_line(str(error), 300)}") from None


def read_arrow_stream(source: Any, wanted: Wanted) -> Table:
    """Read an object that has `__arrow_c_stream__` as a table."""
    whole = as_arrow_table(source)
    table = Table("Arrow table", "row")
    table.choose(whole.schema.names, wanted)
    schema = pyarrow.schema(map(_without_views, whole.schema), whole.schema.metadata)
    fitting = BATCH_BYTES * whole.num_rows // (whole.get_total_buffer_size() or 1)
    batches = whole.to_batches(max(min(fitting, MAX_BATCH_ROWS), 1))
    plain = (batch.cast(schema) for batch in batches if batch.num_rows)
    return fill_from_arrow(table, schema, plain, _hub_features(schema))


def _without_views(field: Any) -> Any:
    """Replace the view types that Polars uses for text and bytes, at any depth.

    Parquet's writer fails on nested ones, and each slice of one counts the bytes of the whole.
    """
    kind = field.type
    if types.is_string_view(kind):
        kind = pyarrow.large_string()
    elif types.is_binary_view(kind):
        kind = pyarrow.large_binary()
    elif types.is_dictionary(kind) and types.is_string_view(kind.value_type):
        kind = pyarrow.dictionary(kind.index_type, pyarrow.large_string(), kind.ordered)
    elif types.is_struct(kind):
        kind = pyarrow.struct(map(_without_views, kind))
    elif types.is_large_list(kind):
        kind = pyarrow.large_list(_without_views(kind.value_field))
    elif types.is_list(kind) or types.is_fixed_size_list(kind):
        kind = pyarrow.list_(_without_views(kind.value_field), getattr(kind, "list_size", -1))
    return field.with_type(kind)


def _hub_features(schema: Any) -> dict[str, Any]:
    """Return the features that a table from the hub carries, which name its classes."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return dict(metadata.get("info", {}).get("features", {}))


def _column_values(batch: Any, name: str, class_names: list[str], table: Table) -> list[Any]:
    """Return a column's values, with each `ClassLabel` integer replaced by its name."""
    try:
        values: list[Any] = batch.column(name).to_pylist()
    except (ValueError, OverflowError) as error:
        raise InputError(f"{table.name}: the column {name!r} cannot be read: {error}") from None
    if not class_names:
        return values
    return [_class_name(value, class_names) for value in values]


def _class_names(feature: Any) -> list[str]:
    """Return the class names of a data set's feature, or of its members; none if it has none."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") == "ClassLabel":
        return list(feature.get("names", ()))
    return _class_names(feature.get("feature"))


def _class_name(value: Any, names: list[str]) -> Any:
    """Replace a class number, or each in a list, with its name."""
    if isinstance(value, list):
        return [_class_name(member, names) for member in value]
    if not isinstance(value, int):
        return value
    if value >= len(names):
        raise InputError(f"the class number {value} has no name: the source names {len(names)}")
    return names[value] if value >= 0 else None  # -1 marks a row whose label is withheld


@dataclass(frozen=True)
class _Part:
    """One Parquet file, with the values that folders named key=value give to all its rows."""

    file: SourceFile
    partition: dict[str, str | None] = field(default_factory=dict)

    @contextmanager
    def open(self, int96_unit: str = "ns") -> Iterator[Any]:
        """Open the file. Any fault in it is raised as an InputError."""
        problem = "cannot be read as Parquet"
        try:
            with pyarrow.parquet.ParquetFile(
                self.file.path,
                pre_buffer=False,
                buffer_size=1 << 20,
                coerce_int96_timestamp_unit=int96_unit,
            ) as opened:
                problem = "is damaged"
                yield opened
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{self.file.name} {problem}: {error}") from None


def read_parquet(file: SourceFile, wanted: Wanted) -> Table:
    """Read a Parquet file as a table, a batch at a time."""
    with (part := _Part(file)).open() as opened:
        table = Table(file.name, "row", stored_rows=opened.metadata.num_rows)
    return _fill_from_parts(table, [part], wanted)


def read_parquet_folder(
    folder: Path, paths: list[Path], split: str | None, wanted: Wanted
) -> Table:
    """Read the Parquet files below a folder as one table, in the order of their numbers."""
    name = folder.resolve().name
    if (folder / "_delta_log").is_dir() or any(folder.glob("metadata/*.metadata.json")):
        raise InputError(
            f"{name} is a Delta or Iceberg table, whose files also hold deleted rows: "
            "export it as Parquet"
        )
    by_split: dict[str | None, list[Path]] = {}
    paths = sorted(paths, key=_part_order)
    for path in paths:
        by_split.setdefault(_split_of(path.relative_to(folder)), []).append(path)
    if None in by_split:
        require_no_split(split, name)
    else:
        split = choose_split(list(map(str, by_split)), split, name)
        name = f"{name} (split {split})"
        paths = by_split[split]
    parts = [
        _Part(plain_file(path, f"{name}, {path.name}"), _partition_of(path.relative_to(folder)))
        for path in paths
    ]
    return _fill_from_parts(Table(name, "row"), parts, wanted)


def _part_order(path: Path) -> list[str]:
    """Return a sort key that compares the numbers in a path by value."""
    return [
        piece.zfill(30) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(path))
    ]


def _split_of(path: Path) -> str | None:
    """Return the split that a part's folder or name gives, as in train-00000-of-00002.parquet."""
    names = [*path.parts[:-1], re.sub(r"-\d+(-of-\d+.*)?$", "", path.stem)]
    return next((name for name in names if SPLIT_NAME.fullmatch(name)), None)


def _partition_of(path: Path) -> dict[str, str | None]:
    """Return the column values that the path's folders named key=value give."""
    pairs = (name.split("=", 1) for name in path.parts[:-1] if "=" in name)
    return {
        unquote(key): None if text == _MISSING_PARTITION else unquote(text) for key, text in pairs
    }


def _fill_from_parts(table: Table, parts: list[_Part], wanted: Wanted) -> Table:
    """Fill a table from the parts, reading only the wanted columns unless rows are wanted whole."""
    unit = _int96_unit(parts, table)
    schema = _joined_schema(parts, unit, table.name)
    chosen = dict.fromkeys(table.choose(schema.names, wanted))
    read_schema = schema
    read_names = None  # all of them
    if not wanted.whole:
        read_schema = pyarrow.schema([schema.field(at) for at in chosen])
        read_names = read_schema.names

    def batches() -> Iterator[Any]:
        for part in parts:
            with part.open(unit) as opened:
                for batch in _read_batches(opened, read_names):
                    if len(parts) > 1 or part.partition:
                        batch = _conform_to_schema(batch, part, read_schema)
                    yield batch

    return fill_from_arrow(table, schema, batches(), _hub_features(schema))


def _read_batches(opened: Any, columns: list[str] | None) -> Iterator[Any]:
    """Yield a file's batches, sizing each from the last so that it stays near BATCH_BYTES."""
    max_rows = MAX_BATCH_ROWS if columns else MAX_WHOLE_BATCH_ROWS
    rows = 1
    for group in range(opened.num_row_groups):
        for batch in opened.iter_batches(rows, [group], columns, use_threads=False):
            # Every batch has a whole dictionary, however few its rows.
            plain = (c for c in batch.columns if not isinstance(c, pyarrow.DictionaryArray))
            row_bytes = sum(column.get_total_buffer_size() for column in plain) / batch.num_rows
            rows = max(min(int(BATCH_BYTES / (row_bytes or 1)), 4 * rows, max_rows), 1)
            opened.reader.set_batch_size(rows)
            yield batch


def _joined_schema(parts: list[_Part], int96_unit: str, name: str) -> Any:
    """Return a schema that holds every part's columns, and then those of their folders."""
    schemas = []
    for part in parts:
        with part.open(int96_unit) as opened:
            schemas.append(opened.schema_arrow)
    schema = schemas[0]
    if len(parts) > 1:
        try:
            schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        except pyarrow.ArrowException as error:
            raise InputError(
                f"the Parquet files in {name} are not parts of one table: {error}"
            ) from None
    for key in dict.fromkeys(key for part in parts for key in part.partition):
        if key not in schema.names:
            schema = schema.append(pyarrow.field(key, pyarrow.string()))
    if len(parts) > 1 and (metadata := schema.pandas_metadata):
        # Drop any range index, which describes only its own part.
        metadata["index_columns"] = [c for c in metadata["index_columns"] if isinstance(c, str)]
        schema = schema.with_metadata(schema.metadata | {b"pandas": json.dumps(metadata)})
    return schema


def _conform_to_schema(batch: Any, part: _Part, schema: Any) -> Any:
    """Return a part's batch with the joined schema's columns and types."""
    columns = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        if name in batch.schema.names:
            columns.append(batch.column(name).cast(kind))
        elif name in part.partition:
            columns.append(pyarrow.repeat(part.partition[name], batch.num_rows).cast(kind))
        else:
            columns.append(pyarrow.nulls(batch.num_rows, kind))
    return pyarrow.record_batch(columns, schema=schema)


def _int96_unit(parts: list[_Part], table: Table) -> str:
    """Return the unit in which to read INT96 timestamps, which Spark and Hive write.

    Nanoseconds reach only from 1677 to 2262, and dates outside that silently wrap around. Spark
    cannot read them back from the output.
    """
    overflows = False
    with_nanoseconds = dict[str, None]()
    is_from_spark = False
    for part in parts:
        with part.open("us") as coarse, part.open("ns") as fine:
            is_from_spark |= SPARK_SCHEMA_KEY in (coarse.metadata.metadata or {})
            for name, us, ns in _int96_arrays(coarse, fine):
                overflows |= not _can_cast(us, ns.type)
                if not us.cast(ns.type, safe=False).equals(ns):
                    with_nanoseconds[name] = None
    if overflows and with_nanoseconds:
        table.warnings.append(
            f"times in {', '.join(with_nanoseconds)} are cut to microseconds, since the file also "
            "has dates that nanoseconds cannot hold"
        )
    if overflows or (is_from_spark and not with_nanoseconds):
        return "us"
    return "ns"


def _int96_arrays(coarse: Any, fine: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each batch of each column with INT96 times: its name, and its array from each reader.

    `coarse` and `fine` are the same file, opened in microseconds and in nanoseconds.
    """
    leaves = map(coarse.schema.column, range(len(coarse.schema)))
    paths = [f"{leaf.path}." for leaf in leaves if leaf.physical_type == "INT96"]
    names = [
        name
        for name in coarse.schema_arrow.names
        if any(path.startswith(f"{name}.") for path in paths)
    ]
    if not names:
        return
    for group in range(coarse.num_row_groups):
        both = (opened.iter_batches(MAX_BATCH_ROWS, [group], names) for opened in (coarse, fine))
        for in_us, in_ns in zip(*both, strict=True):
            yield from zip(in_us.schema.names, in_us.columns, in_ns.columns, strict=True)


def _can_cast(array: Any, kind: Any) -> bool:
    try:
        array.cast(kind)
    except pyarrow.ArrowInvalid:
        return False
    return True


def python_values(array: Any, notice: Notice) -> list[Any]:
    """Return an Arrow array's values. Times become text, since Python's types cannot hold all."""
    kind = array.type
    if isinstance(kind, pyarrow.BaseExtensionType):
        return _extension_values(array, notice)
    if types.is_dictionary(kind):
        return python_values(array.dictionary_decode(), notice)
    if types.is_duration(kind):
        notice(AS_TEXT)
        counts = array.cast(pyarrow.int64()).to_pylist()
        return [None if count is None else f"{count} {kind.unit}" for count in counts]
    if types.is_temporal(kind) and not types.is_interval(kind):
        texts = array.cast(pyarrow.string()).to_pylist()
        if any(text.startswith("<") for text in texts if text):
            notice(_OUT_OF_RANGE)
        return [text and DateText(text) for text in texts]
    if types.is_struct(kind):
        return _struct_values(array, notice)
    if types.is_map(kind):
        maps = _list_values(array, notice)
        return [row and [list(entry.values()) for entry in row] for row in maps]
    if hasattr(array, "value_lengths"):  # every kind of list
        return _list_values(array, notice)
    return list(array.to_pylist())


def _with_nulls(values: Iterable[Any], array: Any) -> list[Any]:
    """Return the values, one for each of an array's rows, with None where the array is null."""
    pairs = zip(values, array.is_valid().to_pylist(), strict=True)
    return [value if is_valid else None for value, is_valid in pairs]


def _struct_values(array: Any, notice: Notice) -> list[Any]:
    """Return an array's structs as dicts, or as lists of pairs if a field's name repeats."""
    names = [field.name for field in array.type]
    columns = [python_values(array.field(at), notice) for at in range(len(names))]
    rows = (
        [(name, column[row]) for name, column in zip(names, columns, strict=True)]
        for row in range(len(array))
    )
    if len(set(names)) < len(names):
        return _with_nulls(rows, array)
    return _with_nulls(map(dict, rows), array)


def _list_values(array: Any, notice: Notice) -> list[Any]:
    """Return an array's lists. Its `flatten` would fail on extension types."""
    if types.is_fixed_size_list(array.type):
        edges = [(array.offset + row) * array.type.list_size for row in range(len(array) + 1)]
    else:
        edges = array.offsets.to_pylist()
    spans = list(pairwise(edges))
    if hasattr(array, "sizes"):  # a list view
        spans = [(at, at + size) for at, size in zip(edges, array.sizes.to_pylist(), strict=True)]
    first = min(spans, default=(0, 0))[0]
    last = max((end for _, end in spans), default=0)
    members = python_values(array.values[first:last], notice)
    return _with_nulls([members[start - first : end - first] for start, end in spans], array)


def _extension_values(array: Any, notice: Notice) -> list[Any]:
    """Return the values of an extension type, such as a UUID, a tensor or a period of pandas."""
    name = array.type.extension_name
    if name.startswith("pandas."):
        notice(AS_TEXT)
        return _with_nulls(map(str, array.to_pandas()), array)
    if name in ("arrow.uuid", "arrow.bool8"):
        return list(array.to_pylist())
    return python_values(array.storage, notice)


class TypeFinder:
    """Finds the Arrow type that holds all of a column's Python values exactly."""

    def __init__(self) -> None:
        self._kind: Any = None

    def add(self, values: Iterable[Any]) -> None:
        """Widen the type, if necessary, to hold these values too."""
        for value in values:
            if (kind := _kind_of(value, _MAX_NESTING_DEPTH)) != self._kind:
                self._kind = _merge_kinds(self._kind, kind)

    def arrow_type(self, notice: Notice) -> Any:
        """Return the type. It is text, with a notice, if no other holds every value."""
        if self._kind is object:
            notice(_MIXED)
            return pyarrow.string()
        return _arrow_type(self._kind)


def _kind_of(value: Any, depth: int) -> Any:
    """Describe a value's type: None if it is missing, and `object` if Arrow has none for it.

    A list is described by a list, an object by a dict, and an integer by its size.
    """
    match value:
        case None:
            return None
        case str():
            if value.isascii() or not _has_surrogates(value):
                return str
        case bool():
            return bool
        case int():
            if abs(value) <= 2**53:  # a float holds it exactly
                return "small"
            if -(2**63) <= value < 2**63:
                return "large"
            if 0 < value < 2**64:
                return "unsigned"
        case list() if depth:
            kind = None
            for member in value:
                kind = _merge_kinds(kind, _kind_of(member, depth - 1))
            return object if kind is object else [kind]
        case dict() if depth and value and not any(map(_has_surrogates, value)):
            kinds = {key: _kind_of(member, depth - 1) for key, member in value.items()}
            return object if object in kinds.values() else kinds
        case _ if type(value) in _SCALAR_TYPES and not getattr(value, "tzinfo", None):
            return type(value)
    return object


def _has_surrogates(text: str) -> bool:
    return len(text.encode(errors="ignore").decode()) != len(text)


def _merge_kinds(first: Any, second: Any) -> Any:
    """Return the kind that holds the values of both kinds exactly."""
    if first is None or second is None or first == second:
        return first or second
    if isinstance(first, list) and isinstance(second, list):
        kind = _merge_kinds(first[0], second[0])
        return object if kind is object else [kind]
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        kinds = {key: _merge_kinds(first[key], second[key]) for key in first}
        return object if object in kinds.values() else kinds
    for narrow, wide in (("small", "large"), ("small", float), (date, datetime)):
        if (first, second) in ((narrow, wide), (wide, narrow)):
            return wide
    return object


def _arrow_type(kind: Any) -> Any:
    """Return the Arrow type for a kind, as `_kind_of` describes it."""
    if isinstance(kind, list):
        return pyarrow.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pyarrow.struct([(key, _arrow_type(inner)) for key, inner in kind.items()])
    if kind is None:
        return pyarrow.string()
    return (_SCALAR_TYPES | _INTEGER_TYPES)[kind]


def arrow_array(values: Sequence[Any], kind: Any) -> Any:
    """Return values as an array of the type that a `TypeFinder` found for their column."""
    if kind == pyarrow.string():
        texts = zip(values, text_cells(values, ignore_notice), strict=True)
        values = [None if value is None else text for value, text in texts]
    elif kind == _SCALAR_TYPES[datetime]:  # a workbook gives a midnight as its date
        values = [datetime.combine(v, time()) if type(v) is date else v for v in values]
    return pyarrow.array(values, kind)
