"""`label --confidence`: the column, and the preflight that proves it."""

import re
from itertools import repeat

import pandas as pd
import pytest

import evalkit
from tests.label.sent import rows_in, times_sent
from tests.support.helpers import LABELS, SCHEMA
from tests.support.logprobs import answer_with, entries_of, entry
from tests.support.shaped import answer_correctly, text_for


def sure_of(row):
    return 0.5 + row / 100


async def confident(call):
    text = text_for(call.body)
    choices = list("ABC") if "Each label has a letter" in str(call.body["messages"]) else LABELS
    shares = map(sure_of, rows_in(call)) if rows_in(call) else repeat(0.9)
    await answer_with(call, entries_of(text, shares, choices), wait=0.01 * len(text))


def expected(rows=20):
    return pytest.approx([sure_of(row) for row in range(rows)])


def confidences(label_jobs):
    return [float(cell) if cell else None for cell in label_jobs.column("confidence")]


@pytest.mark.parametrize("engine", [None, "vllm", "llamacpp", "ollama"])
@pytest.mark.parametrize("shape", ["default", "label-only", "letter", "packed-3", "prefilled"])
def test_every_shape_gives_it_on_every_engine(harness, label_jobs, engine, shape):
    server = harness.mock(confident, engine=engine)
    if (engine, shape) == (None, "prefilled"):
        with pytest.raises(evalkit.EvalkitError, match="cannot continue a partial answer"):
            label_jobs.label(server, variants=[shape], confidence=True)
        return
    result = label_jobs.label(server, variants=[shape], confidence=True)
    assert (label_jobs.is_right(), confidences(label_jobs)) == (True, expected())
    assert result.to_dict()["added_columns"][-2:] == ["confidence", "outcome"]
    assert {call.body["top_logprobs"] for call in server.calls if rows_in(call)} == {
        200 if engine == "llamacpp" and shape in ("letter", "prefilled") else 20
    }


def test_nothing_is_asked_or_added_by_default(harness, label_jobs):
    label_jobs.label(server := harness.mock(confident))
    assert "confidence" not in label_jobs.rows()[0]
    assert not any("logprobs" in call.body for call in server.calls)


def test_the_task_key_does_the_same_and_a_frame_gets_numbers(harness, label_jobs):
    rows = pd.DataFrame({"text": ["item 100 waits", "", "item 102 waits"], "confidence": "mine"})
    panel = harness.panel(task="confidence = true")
    frame = label_jobs.label(harness.mock(confident), rows, panel=panel, output=None).to_pandas()
    assert list(frame["confidence"]) == ["mine"] * 3
    assert frame["confidence_2"].fillna(-1).tolist() == pytest.approx([0.5, -1, 0.52])


async def speculating(call):
    first, *rest = entries_of(text_for(call.body), repeat(0.9))
    await answer_with(call, [first, *(entry(one["token"], {}) for one in rest)])


async def always_certain(call):
    entries = entries_of(text_for(call.body), repeat(0.9))
    await answer_with(call, [entry(one["token"], {one["token"]: 1}) for one in entries])


async def rejecting(call):
    if "logprobs" in call.body:
        return call.refuse(400, "logprobs are not supported")
    return await answer_correctly(call)


async def malformed(call):
    entries = entries_of(text_for(call.body), repeat(0.9))
    await answer_with(call, [one | {"logprob": "high"} for one in entries])


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (answer_correctly, "it gives no log-probabilities"),
        (malformed, "it gives no log-probabilities"),
        (speculating, "under speculative decoding"),
        (always_certain, "no alternative to any token"),
        (rejecting, "HTTP 400: logprobs are not supported"),
    ],
)
@pytest.mark.parametrize("is_raced", [False, True])
def test_missing_or_fake_ones_are_refused_before_any_row(
    harness, label_jobs, script, cause, is_raced
):
    server = harness.mock(script, engine="llamacpp")
    use = {"use": harness.run(server).path} if is_raced else {}
    with pytest.raises(
        evalkit.EvalkitError, match=f"cannot give a confidence: .*{re.escape(cause)}"
    ):
        label_jobs.label(server, confidence=True, **use)
    assert not times_sent(server)
    assert not label_jobs.output.exists()


@pytest.mark.parametrize(
    "label", [{"type": "string"}, {"type": "array", "items": {"enum": LABELS}}]
)
def test_a_label_that_is_not_one_of_a_list_is_refused_at_once(harness, label_jobs, label):
    panel = harness.panel(schema=SCHEMA | {"properties": SCHEMA["properties"] | {"label": label}})
    with pytest.raises(evalkit.InputError, match="one label from a list"):
        label_jobs.label(server := harness.mock(confident), panel=panel, confidence=True)
    assert not server.hits


def test_a_row_without_one_keeps_its_label_and_is_counted(harness, label_jobs):
    async def script(call):
        await (speculating if rows_in(call) == [3] else confident)(call)

    result = label_jobs.label(harness.mock(script), confidence=True)
    assert (label_jobs.is_right(), confidences(label_jobs)[3]) == (True, None)
    assert "the confidence of 1 row is empty" in result.to_dict()["warnings"][0]


@pytest.mark.usefixtures("trusted_model")
def test_a_resumed_job_keeps_them_and_asks_again_for_answers_that_lack_one(harness, label_jobs):
    server = harness.mock(confident)
    label_jobs.label(server, 5)
    label_jobs.label(server, 10, resume=True, confidence=True)
    label_jobs.label(server, 20, resume=True, confidence=True)
    assert confidences(label_jobs) == expected()
    assert times_sent(server) == {row: 2 if row < 5 else 1 for row in range(20)}


def test_a_tuned_setup_gets_one_for_every_row_and_no_forecast(harness, label_jobs):
    server, queue = harness.mock(confident, engine="vllm"), label_jobs.queue(45)
    settings = {"backends": {"a": server.backend}, "concurrency": 2, "tolerance": 0.5}
    settings |= {"variants": ["label-only"], "output": harness.folder / "tune", "quiet": True}
    evalkit.tune(panel=label_jobs.panel, rows=queue, **settings)
    summary = label_jobs.label(server, queue, use=settings["output"], confidence=True).to_dict()
    assert confidences(label_jobs) == expected(45)
    assert (summary["variant"], summary["warnings"], summary["forecast_s"]) == (
        "label-only",
        [],
        None,
    )


def test_a_task_with_the_key_keeps_its_column_whichever_variant_wins(harness, label_jobs):
    async def script(call):
        await call.send(0.5 if "logprobs" in call.body else 0)
        await confident(call)

    server, panel = harness.mock(script), harness.panel(60, task="confidence = true")
    run = harness.run(server, panel=panel, confidence=True)
    assert label_jobs.label(server, use=run.path).to_dict()["variant"] == "no-confidence"
    assert confidences(label_jobs) == expected()
