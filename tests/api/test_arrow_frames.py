"""Frames that export an Arrow stream."""

import pyarrow
import pytest

import evalkit
from evalkit.errors import InputError
from tests.support.helpers import LABELS
from tests.support.shaped import text_for
from tests.support.tuned import Upgradable


class OneShot:
    """A stream that is empty once it has been read."""

    def __init__(self, table):
        self._reader = table.to_reader(70)

    def __arrow_c_stream__(self, requested_schema=None):
        return self._reader.__arrow_c_stream__(requested_schema)


def table_of(rows):
    texts = pyarrow.array([f"item {n} waits" for n in range(rows)], pyarrow.string_view())
    truths = pyarrow.array([LABELS[n % len(LABELS)] for n in range(rows)]).dictionary_encode()
    return pyarrow.table({"n": range(rows), "text": texts, "truth": truths})


def label(harness, source):
    server = harness.mock(lambda call: call.answer(None if call.canary else text_for(call.body)))
    result = evalkit.label(source, panel=harness.panel(), backends={"a": server.url}, quiet=True)
    return result.to_pandas()


@pytest.fixture(params=[lambda table: table, OneShot], ids=["table", "one shot"])
def frame(request):
    return request.param


def test_a_frame_is_labelled(harness, frame):
    rows = label(harness, frame(table_of(150)))
    assert list(rows["n"]) == list(range(150))
    assert list(rows["predicted_label"]) == list(rows["truth"])


def test_nested_text_views_are_written(harness):
    kind = pyarrow.struct({"tags": pyarrow.large_list(pyarrow.string_view())})
    notes = pyarrow.array([{"tags": ["a", "b"]}] * 40, kind)
    rows = label(harness, table_of(40).append_column("notes", notes))
    assert list(rows["notes"][39]["tags"]) == ["a", "b"]


def test_a_single_column_is_labelled(harness):
    rows = label(harness, pyarrow.chunked_array([["item 0 waits"], ["item 1 waits"]]))
    assert list(rows["predicted_label"]) == list(LABELS[:2])


def test_a_frame_is_tuned_on(harness, frame):
    report = evalkit.tune(
        rows=frame(table_of(600)),
        labels=LABELS,
        variants=["letter"],
        concurrency=8,
        backends={"a": Upgradable(harness).url},
        output=harness.folder / "tune",
        quiet=True,
    )
    assert "600 rows" in str(report)


def test_a_frame_is_frozen(tmp_path, frame):
    panel = evalkit.freeze(frame(table_of(90)), tmp_path, text="text", label="truth", size="all")
    assert len(panel) == 90


def test_a_stream_that_breaks_is_an_input_error(tmp_path):
    def batches():
        yield from table_of(3).to_batches()
        raise OSError("the connection was lost")

    reader = pyarrow.RecordBatchReader.from_batches(table_of(3).schema, batches())
    with pytest.raises(InputError, match="connection was lost"):
        evalkit.freeze(reader, tmp_path, text="text")


@pytest.mark.parametrize(
    ("name", "message"), [("DataFrame", "not other.DataFrame"), ("LazyFrame", "collect")]
)
def test_another_object_is_named_with_its_library(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        evalkit.freeze(type(name, (), {"__module__": "other.core"})(), tmp_path, text="text")
