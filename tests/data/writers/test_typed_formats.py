"""Parquet files and DataFrames keep their types, index and metadata."""

import json
import os
from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import evalkit
from evalkit import InputError
from evalkit.data.queue import Queue, QueueSource
from evalkit.data.sources.table import BATCH_BYTES

LAST_DAY = datetime(9999, 12, 31)


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
@pytest.mark.parametrize("stores_the_schema", [True, False])
def test_a_far_date_that_spark_stored_as_int96_is_unchanged(
    carry, tmp_path, zone, stores_the_schema
):
    until = pa.array([LAST_DAY], pa.timestamp("us", zone))
    table = pa.table(
        {"text": ["a"], "until": until, "all": pa.ListArray.from_arrays([0, 1], until)}
    )
    options = {"use_deprecated_int96_timestamps": True, "store_schema": stores_the_schema}
    pq.write_table(table, source := tmp_path / "q.parquet", **options)
    written = pq.read_table(carry(source, "parquet")[0])
    assert written["until"].cast(pa.int64()).equals(table["until"].cast(pa.int64()))
    assert written["all"][0][0].value == until[0].value
    for suffix in ("csv", "jsonl"):
        assert carry(source, suffix)[0].read_text().count("9999-12-31") == 2


def test_int96_keeps_its_nanoseconds_or_says_that_it_cannot(carry, tmp_path):
    table = pa.table({"text": ["a"], "at": pa.array([1_000_000_001], pa.timestamp("ns"))})
    pq.write_table(table, source := tmp_path / "q.parquet", use_deprecated_int96_timestamps=True)
    assert pq.read_table(carry(source, "parquet")[0]).select([0, 1]).equals(table)
    table = table.append_column("until", pa.array([LAST_DAY]))
    pq.write_table(table, source, use_deprecated_int96_timestamps=True)
    assert carry(source, "parquet")[1].startswith("times in at are cut to microseconds")


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["t-9", "t-4"], name="id"),
        pd.Index([9, 4]),
        pd.RangeIndex(100, 102, name="id"),
        pd.MultiIndex.from_tuples([("a", 9), ("b", 4)], names=["shop", "id"]),
    ],
)
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_frames_index_and_types_are_kept(carry, tmp_path, index, is_saved):
    columns = {"text": ["a", "b"], "size": pd.Categorical(["S", "L"], ["S", "M", "L"], True)}
    columns |= {
        "n": pd.array([2**62 + 1, None], "Int64"),
        "at": [datetime(2026, 1, 2, tzinfo=UTC)] * 2,
    }
    source = frame = pd.DataFrame(columns, index=index)
    if is_saved:
        frame.to_parquet(source := tmp_path / "q.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet(carry(source, "parquet")[0]), frame.assign(added="yes")
    )
    written = pd.read_csv(carry(source, "csv")[0], dtype={"n": "Int64"})
    assert list(written[index.names[-1] or "index"]) == list(index.get_level_values(-1))
    assert written["n"][0] == 2**62 + 1


def test_a_frames_odd_columns_are_named_and_kept_as_text(carry):
    frame = pd.DataFrame(
        [["a", 1, {"x": 1}, 2], ["b", "one", {"y": 2}, 3]], columns=["text", 5, "at", "at"]
    )
    frame.index = pd.Index([7, 8], name="text")
    path, warnings = carry(frame, "parquet")
    assert pd.read_parquet(path).reset_index().to_dict("list") == {
        "text_2": [7, 8],
        "text": ["a", "b"],
        "5": ["1", "one"],
        "at": ['{"x": 1}', '{"y": 2}'],
        "at_2": [2, 3],
        "added": ["yes", "yes"],
    }
    assert "5 and at have no single type" in warnings
    assert "'at' at position 3 is written as at_2" in warnings


def test_a_folder_of_parts_is_read_in_order_with_its_partitions(carry, tmp_path):
    parts = {
        "day=1%2F2/part-10.snappy.parquet": {"text": ["b"], "n": [2]},
        "day=1%2F2/part-9.snappy.parquet": {"text": ["a"], "n": [None]},
        "day=__HIVE_DEFAULT_PARTITION__/part-0.snappy.parquet": {"text": ["c"]},
        "_temporary/part-0.parquet": {"text": ["unfinished"]},
    }
    for name, columns in parts.items():
        (path := tmp_path / "q.parquet" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path)
    (tmp_path / "q.parquet/_SUCCESS").touch()
    assert pq.read_table(carry(tmp_path / "q.parquet", "parquet")[0]).to_pydict() == {
        "text": ["a", "b", "c"],
        "n": [None, 2, None],
        "day": ["1/2", "1/2", None],
        "added": ["yes"] * 3,
    }
    (tmp_path / "q.parquet/_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta"):
        carry(tmp_path / "q.parquet", "csv")


def test_parts_that_are_splits_are_not_joined(carry, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for split in ("train", "test"):
        pq.write_table(pa.table({"text": [split]}), folder / f"{split}-00000-of-00001.parquet")
    with pytest.raises(InputError, match="splits test, train"):
        carry(folder, "jsonl")
    assert json.loads(carry(folder, "jsonl", split="test")[0].read_text())["text"] == "test"


@pytest.mark.parametrize("cell", [b"\x89PNG\xff", {"bytes": b"GIF89a", "path": "a.gif"}])
def test_an_image_column_is_called_that(carry, tmp_path, cell):
    pq.write_table(pa.table({"text": [cell], "label": ["x"]}), source := tmp_path / "q.parquet")
    with pytest.raises(InputError, match=r"row 0: it holds an image .* takes text only"):
        carry(source, "csv")
    with pytest.raises(InputError, match="row 0: it holds an image"):
        evalkit.freeze(source, tmp_path / "panel", text="text", label="label")


def test_a_pipe_is_called_that(carry, tmp_path):
    os.mkfifo(tmp_path / "q.csv")
    with pytest.raises(InputError, match="is a pipe"):
        carry(tmp_path / "q.csv", "csv")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
def test_large_rows_are_read_a_few_at_a_time(tmp_path, suffix):
    frame = pd.DataFrame({"text": "a", "page": ["x" * 1_000_000] * 24})
    match suffix:
        case "jsonl" | "json":
            frame.to_json(tmp_path / f"q.{suffix}", orient="records", lines=suffix == "jsonl")
        case _:
            getattr(frame, f"to_{suffix}")(tmp_path / f"q.{suffix}", index=False)
    sizes = []
    queue = Queue(QueueSource(source=tmp_path / f"q.{suffix}"), ["text"])
    queue.scan(lambda batch: sizes.append(len(batch.texts)))
    assert sum(sizes) == 24
    assert max(sizes) <= BATCH_BYTES / 1_000_000 + 1


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ("yes", "string"),
        (1, "long"),
        (["a"], {"type": "array", "elementType": "string", "containsNull": True}),
        ({"a": 1}, None),
    ],
)
def test_a_footer_that_lists_the_columns_hides_no_added_one(carry, tmp_path, answer, kind):
    key = b"org.apache.spark.sql.parquet.row.metadata"
    text = {"name": "text", "type": "string", "nullable": True, "metadata": {"comment": "ours"}}
    footer = {key: json.dumps({"type": "struct", "fields": [text]}), b"parquet.avro.schema": "{}"}
    table = pa.table({"text": ["one"], "at": pa.array([1000], pa.timestamp("ns"))})
    as_spark = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    with pq.ParquetWriter(tmp_path / "q.parquet", table.schema, **as_spark) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(footer)
    written = pq.read_schema(carry(tmp_path / "q.parquet", "parquet", answer)[0])
    footer = written.metadata or {}
    added = {"name": "added", "type": kind, "nullable": True, "metadata": {}}
    assert json.loads(footer.get(key, "{}")).get("fields") == (kind and [text, added])
    assert (b"parquet.avro.schema" in footer, written.field("at").type.unit) == (False, "us")
