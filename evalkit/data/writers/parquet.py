"""Write a queue's rows as Parquet. An Arrow source keeps its arrays, types and metadata."""

import io
import json
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from evalkit.data.sources.parquet import SPARK_SCHEMA_KEY, TypeFinder, arrow_array, python_values
from evalkit.data.sources.table import (
    AS_TEXT,
    BATCH_BYTES,
    Table,
    ignore_notice,
    text_cells,
    unique_keys,
)
from evalkit.data.writers.text import AddedColumns, TableWriter, index_range

_ROW_GROUP_BYTES = 4 * BATCH_BYTES
_ARRAY_OVERHEAD_BYTES = 500  # of an array, however short
# The writer checks a page's size only after this many values, and one cell may be large.
_WRITE_BATCH_VALUES = 16
_SPARK_TYPES = {"string": "string", "int64": "long", "double": "double", "bool": "boolean"}
_OTHER_SCHEMA_KEYS = (b"parquet.avro.schema", b"avro.schema", b"iceberg.schema")


class ParquetWriter(TableWriter):
    """Writes a table as Parquet, in row groups that are bounded in bytes."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._finders: list[TypeFinder] = []  # by column, of a source without types
        self._unwritable: set[int] = set()  # the columns of an Arrow source that become text

    def inspect_batch(self, batch: Any) -> None:
        self._rows_seen += len(batch)
        if self.table.arrow_schema is not None:
            if self.table.stored_rows is None and not _is_writable(batch):
                for position in set(range(batch.num_columns)) - self._unwritable:
                    if not _is_writable(batch.select([position])):
                        self._unwritable.add(position)
                        self._notice_for(batch.schema.names[position])(AS_TEXT)
        elif not self.table.dialect:
            for position, (values, _) in enumerate(self._python_columns(batch, 0)):
                if position == len(self._finders):
                    self._finders.append(TypeFinder())
                self._finders[position].add(values)

    @property
    def names(self) -> list[str]:
        if self.table.arrow_schema is None:
            return super().names
        return list(self.table.arrow_schema.names)

    @property
    def warnings(self) -> list[str]:
        _ = self._source_schema  # computing it records the warnings about types
        return super().warnings

    def write(self, file: BinaryIO, added: AddedColumns) -> None:
        schema = self._source_schema
        finders = [TypeFinder() for _ in added.names]
        answers = iter(added.every_answer)
        while chunk := list(islice(answers, 1000)):
            for finder, cells in zip(finders, zip(*chunk, strict=True), strict=True):
                finder.add(cells)
        for name, finder in zip(added.names, finders, strict=True):
            schema = schema.append(pyarrow.field(name, finder.arrow_type(ignore_notice)))
        schema = _with_added_columns_listed(schema, len(added.names))
        with pyarrow.parquet.ParquetWriter(
            file, schema, write_batch_size=_WRITE_BATCH_VALUES
        ) as writer:
            for group in self._row_groups(added, schema):
                writer.write_table(pyarrow.Table.from_batches(group, schema))

    @cached_property
    def _source_schema(self) -> Any:
        """The schema in which the source's own columns are written."""
        if (schema := self.table.arrow_schema) is not None:
            for position in self._unwritable:
                schema = schema.set(position, schema.field(position).with_type(pyarrow.string()))
            return _with_pandas_metadata_updated(schema, self.table.stored_rows, self._rows_seen)
        keys = list(text_cells(unique_keys(self.names, self._warn), self._warn))
        finders = self._finders or [TypeFinder() for _ in keys]
        kinds = (
            finder.arrow_type(self._notice_for(key))
            for key, finder in zip(keys, finders, strict=True)
        )
        return pyarrow.schema(zip(keys, kinds, strict=True))

    def _row_groups(self, added: AddedColumns, schema: Any) -> Iterator[list[Any]]:
        """Yield the output's batches, as many at a time as make a row group."""
        group = list[Any]()
        size = 0
        for batch, answers in added.batches:
            if self.table.arrow_schema is None:
                columns: list[Any] = [values for values, _ in self._python_columns(batch, 0)]
            else:
                columns = list(batch.columns)
                for position in self._unwritable:
                    columns[position] = python_values(columns[position], ignore_notice)
            arrays = [
                column if isinstance(column, pyarrow.Array) else arrow_array(column, kind)
                for column, kind in zip(
                    [*columns, *zip(*answers, strict=True)], schema.types, strict=True
                )
            ]
            group.append(pyarrow.record_batch(arrays, schema=schema))
            size += group[-1].nbytes + _ARRAY_OVERHEAD_BYTES * len(arrays)
            if size > _ROW_GROUP_BYTES:
                yield group
                group = []
                size = 0
        if group:
            yield group


def _is_writable(batch: Any) -> bool:
    """Return whether Parquet can hold a batch's types and values."""
    try:
        pyarrow.parquet.write_table(pyarrow.table(batch), io.BytesIO(), compression="none")
    except pyarrow.ArrowException:
        return False
    return True


def _with_added_columns_listed(schema: Any, added: int) -> Any:
    """Update the lists of columns in the footer, since their readers ignore unlisted columns.

    Spark's list gets the last `added` columns, as it holds types that Parquet lacks. The other
    lists are dropped.
    """
    if not schema.metadata:
        return schema
    footer = {key: text for key, text in schema.metadata.items() if key not in _OTHER_SCHEMA_KEYS}
    try:
        spark_schema = json.loads(footer.pop(SPARK_SCHEMA_KEY))
        spark_schema["fields"] += map(_spark_field, list(schema)[len(schema) - added :])
        footer[SPARK_SCHEMA_KEY] = json.dumps(spark_schema)
    except (KeyError, TypeError, ValueError):
        pass  # Spark then takes the columns from the file itself
    return schema.with_metadata(footer)


def _spark_field(field: Any) -> dict[str, Any]:
    """Describe a column as Spark does. Raises KeyError for a type that it is not known to have."""
    if pyarrow.types.is_list(field.type):
        member = _spark_field(field.type.value_field)["type"]
        kind: Any = {"type": "array", "elementType": member, "containsNull": True}
    else:
        kind = _SPARK_TYPES[str(field.type)]
    return {"name": field.name, "type": kind, "nullable": True, "metadata": {}}


def _with_pandas_metadata_updated(schema: Any, stored_rows: int | None, rows: int) -> Any:
    """Adjust pandas' metadata to the output, which has text column names and may be shorter."""
    if not (metadata := schema.pandas_metadata):
        return schema
    kinds = [level.get("pandas_type") for level in metadata.get("column_indexes", ())]
    if kinds not in ([], ["unicode"], ["object"], ["string"]):
        metadata["column_indexes"] = []
    for index in metadata.get("index_columns", ()):
        if isinstance(index, dict) and len(index_range(index)) == stored_rows != rows:
            index["stop"] = index["start"] + rows * index["step"]
    if metadata == schema.pandas_metadata:
        return schema
    return schema.with_metadata(schema.metadata | {b"pandas": json.dumps(metadata)})
