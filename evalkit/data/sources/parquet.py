"""Reading a Parquet file, or a folder of parts as Spark, Ray and Dask write."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow
import pyarrow.parquet

from evalkit.data.limits import BATCH_BYTES
from evalkit.data.sources.columnar import BATCH_ROWS, WHOLE_BATCH_ROWS, fill_from_arrow
from evalkit.data.sources.formats import SourceFile, plain_file
from evalkit.data.sources.splits import SPLIT_NAME, choose_split, refuse_split
from evalkit.data.sources.table import Table, Wanted
from evalkit.errors import InputError

_MISSING_PARTITION = "__HIVE_DEFAULT_PARTITION__"

SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"  # a key of the footer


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
    return _read(table, [part], wanted)


def read_parts(folder: Path, paths: list[Path], split: str | None, wanted: Wanted) -> Table:
    """Read the Parquet files below a folder as one table, in the order of their numbers."""
    name = folder.resolve().name
    if (folder / "_delta_log").is_dir() or any(folder.glob("metadata/*.metadata.json")):
        raise InputError(
            f"{name} is a Delta or Iceberg table, whose files also hold deleted rows: "
            "export it as Parquet"
        )
    by_split: dict[str | None, list[Path]] = {}
    for path in sorted(paths, key=_natural_order):
        by_split.setdefault(_split_of(path.relative_to(folder)), []).append(path)
    if None in by_split:
        refuse_split(split, name)
    else:
        split = choose_split(list(map(str, by_split)), split, name)
        name = f"{name} (split {split})"
        paths = by_split[split]
    parts = [
        _Part(plain_file(path, f"{name}, {path.name}"), _partition_of(path.relative_to(folder)))
        for path in sorted(paths, key=_natural_order)
    ]
    return _read(Table(name, "row"), parts, wanted)


def _natural_order(path: Path) -> list[str]:
    return [
        piece.zfill(30) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(path))
    ]


def _split_of(path: Path) -> str | None:
    """Return the split that a part's folder or name gives, as in train-00000-of-00002.parquet."""
    names = [*path.parts[:-1], re.sub(r"-\d+(-of-\d+.*)?$", "", path.stem)]
    return next((name for name in names if SPLIT_NAME.fullmatch(name)), None)


def _partition_of(path: Path) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in path.parts[:-1] if "=" in name)
    return {
        unquote(key): None if text == _MISSING_PARTITION else unquote(text) for key, text in pairs
    }


def _read(table: Table, parts: list[_Part], wanted: Wanted) -> Table:
    """Fill a table from the parts, reading only the wanted columns unless rows are wanted whole."""
    unit = _int96_unit(parts, table)
    schema = _joined_schema(parts, unit, table.name)
    chosen = dict.fromkeys(table.choose(schema.names, wanted))
    read = schema if wanted.whole else pyarrow.schema([schema.field(at) for at in chosen])

    def batches() -> Iterator[Any]:
        for part in parts:
            with part.open(unit) as opened:
                for batch in _batches(opened, None if wanted.whole else read.names):
                    yield (
                        batch
                        if len(parts) == 1 and not part.partition
                        else _fitted(batch, part, read)
                    )

    # Files from the hub carry the names of their classes here.
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return fill_from_arrow(table, schema, batches(), described.get("info", {}).get("features", {}))


def _batches(opened: Any, columns: list[str] | None) -> Iterator[Any]:
    """Yield a file's batches. Each has as many rows as the size of the one before allows."""
    most_rows = BATCH_ROWS if columns else WHOLE_BATCH_ROWS
    rows = 1
    for group in range(opened.num_row_groups):
        for batch in opened.iter_batches(rows, [group], columns, use_threads=False):
            # Every batch has a whole dictionary, however few its rows.
            plain = (c for c in batch.columns if not isinstance(c, pyarrow.DictionaryArray))
            row_bytes = sum(column.get_total_buffer_size() for column in plain) / batch.num_rows
            rows = max(min(int(BATCH_BYTES / (row_bytes or 1)), 4 * rows, most_rows), 1)
            opened.reader.set_batch_size(rows)
            yield batch


def _joined_schema(parts: list[_Part], int96_unit: str, name: str) -> Any:
    """Return a schema that holds every part's columns, and then those of their folders."""
    schemas = []
    for part in parts:
        with part.open(int96_unit) as opened:
            schemas.append(opened.schema_arrow)
    try:
        schema = (
            pyarrow.unify_schemas(schemas, promote_options="permissive")
            if parts[1:]
            else schemas[0]
        )
    except pyarrow.ArrowException as error:
        raise InputError(
            f"the Parquet files in {name} are not parts of one table: {error}"
        ) from None
    for key in dict.fromkeys(key for part in parts for key in part.partition):
        schema = (
            schema if key in schema.names else schema.append(pyarrow.field(key, pyarrow.string()))
        )
    if parts[1:] and (described := schema.pandas_metadata):  # a range describes only its own part
        described["index_columns"] = [c for c in described["index_columns"] if isinstance(c, str)]
        schema = schema.with_metadata(schema.metadata | {b"pandas": json.dumps(described)})
    return schema


def _fitted(batch: Any, part: _Part, schema: Any) -> Any:
    """Return a part's batch with the joined schema's columns and types."""
    columns = [
        batch.column(name).cast(kind)
        if name in batch.schema.names
        else pyarrow.repeat(part.partition[name], batch.num_rows).cast(kind)
        if name in part.partition
        else pyarrow.nulls(batch.num_rows, kind)
        for name, kind in zip(schema.names, schema.types, strict=True)
    ]
    return pyarrow.record_batch(columns, schema=schema)


def _int96_unit(parts: list[_Part], table: Table) -> str:
    """Return the unit in which to read INT96 timestamps, which Spark and Hive write.

    Nanoseconds reach only from 1677 to 2262, and dates outside that silently wrap around. Spark
    cannot read them back from the output.
    """
    overflows = False
    with_nanoseconds = dict[str, None]()
    is_sparks = False
    for part in parts:
        with part.open("us") as coarse, part.open("ns") as fine:
            is_sparks |= SPARK_SCHEMA in (coarse.metadata.metadata or {})
            leaves = (coarse.schema.column(n) for n in range(len(coarse.schema)))
            paths = [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]
            names = [
                n
                for n in coarse.schema_arrow.names
                if any(f"{p}.".startswith(f"{n}.") for p in paths)
            ]
            for group in range(coarse.num_row_groups if names else 0):
                both = (
                    opened.iter_batches(BATCH_ROWS, [group], names) for opened in (coarse, fine)
                )
                for in_us, in_ns in zip(*both, strict=True):
                    for name, us, ns in zip(
                        in_us.schema.names, in_us.columns, in_ns.columns, strict=True
                    ):
                        overflows |= not _can_cast(us, ns.type)
                        if not us.cast(ns.type, safe=False).equals(ns):
                            with_nanoseconds[name] = None
    if overflows and with_nanoseconds:
        table.warnings.append(
            f"times in {', '.join(with_nanoseconds)} are cut to microseconds, since the file also "
            "has dates that nanoseconds cannot hold"
        )
    return "us" if overflows or (is_sparks and not with_nanoseconds) else "ns"


def _can_cast(array: Any, kind: Any) -> bool:
    try:
        array.cast(kind)
    except pyarrow.ArrowInvalid:
        return False
    return True
