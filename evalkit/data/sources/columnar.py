"""The rows of Arrow batches, from Parquet files and data sets."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from evalkit.data.sources.table import NumberedRow, Table
from evalkit.errors import InputError

# A batch's size in bytes is known only once it is read, so a whole source is read in small ones.
WHOLE_BATCH_ROWS = 64
BATCH_ROWS = 1024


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

    def with_their_rows() -> Iterator[tuple[list[NumberedRow], Any]]:
        first = 0
        for batch in batches:
            columns = [_values(batch, name, classes[name], table) for name in names]
            yield list(enumerate(zip(*columns, strict=True), first)), batch
            first += batch.num_rows

    if table.header is None:
        table.rows = chain.from_iterable(rows for rows, _ in with_their_rows())
    else:
        table.arrow_schema = schema
        table.arrow_batches = with_their_rows()
    return table


def _values(batch: Any, name: str, class_names: list[str], table: Table) -> list[Any]:
    """Return a column's values, with each `ClassLabel` integer replaced by its name."""
    try:
        values: list[Any] = batch.column(name).to_pylist()
    except (ValueError, OverflowError) as error:
        raise InputError(f"{table.name}: the column {name!r} cannot be read: {error}") from None
    return [_class_name(value, class_names) for value in values] if class_names else values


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
    if isinstance(value, list):
        return [_class_name(member, names) for member in value]
    if not isinstance(value, int):
        return value
    if value >= len(names):
        raise InputError(f"the class number {value} has no name: the source names {len(names)}")
    return names[value] if value >= 0 else None  # -1 marks a row whose label is withheld
