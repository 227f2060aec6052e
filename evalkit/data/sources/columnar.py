"""Reading typed columns: Parquet files, pandas DataFrames, and a data set's Arrow batches."""

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from evalkit.data.sources.cells import cell_text
from evalkit.data.sources.formats import SourceFile
from evalkit.data.sources.table import NumberedRow, Table, Wanted
from evalkit.errors import InputError

if TYPE_CHECKING:
    import pandas

BATCH_ROWS = 10_000


def read_frame(frame: "pandas.DataFrame", wanted: Wanted) -> Table:
    """Read a pandas DataFrame as a table."""
    table = Table("DataFrame", "row")
    positions = table.choose([cell_text(name) for name in frame.columns], wanted)
    columns = [frame.iloc[:, position].astype(object) for position in positions]
    present: list[Iterable[object]] = [column.mask(column.isna(), "") for column in columns]
    if wanted.whole:
        present.append(frame.astype(object).where(frame.notna(), None).to_numpy().tolist())
    table.rows = enumerate(zip(*present, strict=True))  # from 0, as iloc counts
    return table


def read_parquet(source: SourceFile, wanted: Wanted) -> Table:
    """Read a Parquet file as a table, a batch at a time."""
    import pyarrow
    import pyarrow.parquet

    def batches(names: list[str]) -> Iterator[Any]:
        try:
            columns = None if wanted.whole else list(dict.fromkeys(names))
            yield from file.iter_batches(BATCH_ROWS, columns=columns)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{source.name} is damaged: {error}") from None

    try:
        file = pyarrow.parquet.ParquetFile(source.path, pre_buffer=False, buffer_size=1 << 20)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{source.name} cannot be read as Parquet: {error}") from None
    table, schema = Table(source.name, "row"), file.schema_arrow
    names = [schema.names[position] for position in table.choose(schema.names, wanted)]
    if repeated := [name for name in names if schema.names.count(name) > 1]:
        raise InputError(f"{source.name} has several columns named {repeated[0]!r}: rename them")
    # Files from the hub carry the names of their classes here.
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    table.arrow_schema = schema
    table.rows = arrow_rows(batches(names), names, features, table)
    return table


def arrow_rows(
    batches: Iterable[Any], names: list[str], features: dict[str, Any], table: Table
) -> Iterator[NumberedRow]:
    """Yield rows numbered from 0, with each `ClassLabel` integer replaced by its name."""
    classes = {name: _class_names(features.get(name)) for name in names}
    if named := [name for name in classes if classes[name]]:
        table.notes.append(f"Replaced the class numbers in {', '.join(named)} with their names.")
    first = 0
    for batch in batches:
        columns = [batch.column(name).to_pylist() for name in names]
        for index, name in enumerate(names):
            if classes[name]:
                columns[index] = [_class_name(value, classes[name]) for value in columns[index]]
        if table.header is not None:
            columns.append(zip(*(column.to_pylist() for column in batch.columns), strict=True))
        yield from enumerate(zip(*columns, strict=True), first)
        first += batch.num_rows


def _class_names(feature: Any) -> list[str]:
    if isinstance(feature, list):
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") == "ClassLabel":
        return list(feature.get("names", ()))
    return _class_names(feature.get("feature"))


def _class_name(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_class_name(member, names) for member in value]
    if not isinstance(value, int):
        return value
    if value >= len(names):
        raise InputError(f"the class number {value} has no name: the source names {len(names)}")
    return names[value] if value >= 0 else None  # -1 marks a row whose label is withheld
