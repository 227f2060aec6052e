"""Random tables go from each format into each. Every cell is equal, or its column was named."""

import csv
import json
import random
import uuid
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evalkit.data.sources.parquet import python_values

NAMES = [
    "",
    " n ",
    "a.b",
    "é",
    "e\u0301",
    "名前",
    "a,b",
    'q"',
    "x\ny",
    "=1",
    "0",
    "N",
    "n",
    "index",
]
TEXTS = [
    "",
    " ",
    "007",
    "1e3",
    "null",
    "NaN",
    "a\r\nb",
    "a\rb",
    '"',
    "\\",
    "\0",
    "=1+1",
    "\u2028🎉",
]
FLOATS = [0.0, -0.0, 1.0, 0.1, 5e-324, 1.7976931348623157e308, float("inf"), float("nan")]
DAY_US = 86_400_000_000
STORED = {
    pa.null(): [None],
    pa.bool_(): [True, False],
    **{
        pa.type_for_alias(f"int{n}"): [-(2 ** (n - 1)), 2 ** (n - 1) - 1, 0]
        for n in (8, 16, 32, 64)
    },
    **{pa.type_for_alias(f"uint{n}"): [0, 2**n - 1] for n in (8, 16, 32, 64)},
    pa.float16(): [0.5, 65504.0],
    pa.float32(): [0.1, 3.4e38, float("-inf")],
    pa.float64(): FLOATS,
    **dict.fromkeys([pa.string(), pa.large_string(), pa.string_view()], TEXTS),
    **dict.fromkeys([pa.binary(), pa.large_binary(), pa.binary_view()], (b"", b"\xff\0", b"ab")),
    pa.binary(2): [b"\xff\0"],
    pa.decimal128(38, 10): [Decimal("9" * 28 + ".0000000001"), Decimal("-0.10")],
    pa.decimal256(70, 0): [Decimal("9" * 70)],
    pa.date32(): [0, -719_162, 2_932_896, 2**31 - 1],
    pa.date64(): [0, 2_932_896 * 86_400_000],
    pa.time32("ms"): [0, 86_399_999],
    pa.time64("ns"): [1, 86_399_999_999_999],
    pa.timestamp("ms"): [0, -1, 2**62],
    pa.timestamp("us", "Europe/Paris"): [1, 2_932_896 * DAY_US],
    pa.timestamp("ns", "+05:30"): [2**63 - 1 - 10**14, 1],
    pa.duration("s"): [2**63 - 1, -1],
    pa.duration("ns"): [1],
    pa.uuid(): [uuid.UUID(int=7).bytes],
    pa.json_(): ['{"a": 1}'],
    pa.dictionary(pa.int8(), pa.string()): TEXTS,
}
JSON_VALUES = [
    None,
    True,
    -1,
    2**53 + 1,
    2**64 - 1,
    2**70,
    *FLOATS,
    *TEXTS,
    "\ud800",
    [],
    {},
    [1, "a"],
]
ROWS = 5


def draw_array(draw, size, depth=2):
    """An array of any type, with missing and extreme values."""
    missing = [draw.random() < 0.2 for _ in range(size)]
    nesting = (
        draw.choice(["list", "large", "fixed", "struct", "map", *[None] * 8]) if depth else None
    )
    if nesting is None:
        kind = draw.choice(list(STORED))
        values = [None if gone else draw.choice(STORED[kind]) for gone in missing]
        if isinstance(kind, pa.BaseExtensionType):
            return pa.ExtensionArray.from_storage(kind, pa.array(values, kind.storage_type))
        return pa.array(values, kind)
    if nesting == "fixed":
        return pa.FixedSizeListArray.from_arrays(draw_array(draw, 2 * size, depth - 1), 2)
    mask = pa.array(missing, pa.bool_())
    if nesting == "struct":
        members = [draw_array(draw, size, depth - 1) for _ in range(2)]
        return pa.StructArray.from_arrays(members, draw.sample(NAMES[1:], 2), mask=mask)
    offsets = [0]
    for gone in missing:
        offsets.append(offsets[-1] + (0 if gone else draw.randrange(3)))
    members = draw_array(draw, offsets[-1], depth - 1)
    if nesting == "map":
        return pa.MapArray.from_arrays(
            offsets, pa.array(range(len(members)), pa.int8()), members, mask=mask
        )
    return (pa.ListArray if nesting == "list" else pa.LargeListArray).from_arrays(
        offsets, members, mask=mask
    )


def draw_json_column(draw):
    pool = draw.sample(JSON_VALUES, draw.choice([1, 1, 2]))
    wrap = draw.choice([lambda v: v, lambda v: v, lambda v: [v], lambda v: {"k": v}])
    return [wrap(draw.choice(pool)) for _ in range(ROWS)]


def draw_source(draw, kind, folder):
    """A source, and its columns as Arrow arrays or lists."""
    names, texts = draw.sample(NAMES, 6), [f"row {n}" for n in range(ROWS)]
    if kind in ("parquet", "frame"):
        table = pa.table(
            [pa.array(texts), *(draw_array(draw, ROWS) for _ in names)], ["text", *names]
        )
        try:
            pq.write_table(table, path := folder / "q.parquet", row_group_size=3)
            table = pq.read_table(path)
        except pa.ArrowNotImplementedError:
            return draw_source(draw, kind, folder)
        source = table.to_pandas(types_mapper=pd.ArrowDtype) if kind == "frame" else path
        return source, dict(zip(table.column_names, table.columns, strict=True))
    draw_column = draw_json_column if kind == "jsonl" else lambda _: draw.choices(TEXTS, k=ROWS)
    columns = {"text": texts} | {name: draw_column(draw) for name in names}
    rows = list(zip(*columns.values(), strict=True))
    with (path := folder / f"q.{kind}").open("w", newline="", encoding="utf-8") as file:
        if kind == "jsonl":
            file.writelines(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
        else:
            csv.writer(file, delimiter="\t" if kind == "tsv" else ",").writerows([columns, *rows])
    return path, columns


def read_columns(path):
    if path.suffix == ".parquet":
        return list(pq.read_table(path).columns)
    with path.open(newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            rows = [list(json.loads(line).values()) for line in file]
        else:
            rows = list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))[1:]
    return [list(column) for column in zip(*rows, strict=True)]


def plain(value):
    """A value in a form that compares as it should: NaN equals NaN, and True is not 1."""
    match value:
        case list() | tuple():
            return list(map(plain, value))
        case dict():
            return {key: plain(inner) for key, inner in value.items()}
    return (repr(value),) if isinstance(value, bool) or value != value else value


def is_equal(before, after, suffix):
    if isinstance(before, pa.ChunkedArray) and suffix == "parquet":
        # Arrow's own test is upset by NaN, and by a dictionary in another order.
        old, new = (
            [v for c in array.chunks for v in python_values(c, len)] for array in (before, after)
        )
        return before.type == after.type and (before.equals(after) or plain(old) == plain(new))
    if isinstance(before, pa.ChunkedArray) and pa.types.is_temporal(before.type):
        after = [cell or None for cell in after]
        if not pa.types.is_time(before.type):
            return pa.array(after, pa.string()).cast(before.type).equals(before.combine_chunks())
        return after == before.cast(pa.string()).to_pylist()
    before, after = (
        c.to_pylist() if isinstance(c, pa.ChunkedArray) else c for c in (before, after)
    )
    if suffix in ("csv", "tsv"):
        after = [
            None
            if old is None and not cell
            else json.loads(cell)
            if isinstance(old, bool)
            else type(old)(cell)
            for old, cell in zip(before, after, strict=True)
        ]
    return plain(before) == plain(after)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
@pytest.mark.parametrize("kind", ["parquet", "frame", "jsonl", "csv", "tsv"])
def test_every_cell_is_equal_or_its_column_was_named(carry, tmp_path, kind, suffix):
    equal = named = 0
    for seed in range(40):
        source, columns = draw_source(random.Random(f"{kind}{seed}"), kind, tmp_path)
        path, warnings = carry(source, suffix)
        written = read_columns(path)
        assert len(written) == len(columns) + 1
        for (name, before), after in zip(columns.items(), written, strict=False):
            shown = " ".join(name.split()) or "''"
            if f" {shown}, " in warnings or (not name and " column_" in warnings):
                named += 1
            else:
                assert is_equal(before, after, suffix), (seed, name, before, after)
                equal += 1
    assert equal > named / 2
    if kind in ("csv", "tsv") or kind == suffix:
        assert named <= 40  # an unnamed column needs a key
