"""Retries, outages and replicas, on the virtual clock."""

import asyncio
import json
from itertools import pairwise

import pytest

import evalkit
from evalkit import clock
from tests.label.sent import rows_in, times_sent
from tests.support.helpers import labelled
from tests.support.shaped import answer_correctly, text_for


def unless(trouble):
    """`trouble` answers the requests that it returns True for."""

    async def script(call):
        if not await trouble(call):
            await answer_correctly(call)

    return script


@pytest.mark.parametrize("engine", [None, "vllm", "llamacpp", "ollama"])
@pytest.mark.parametrize("shape", ["label-only", "letter", "packed-3"])
def test_every_shape_labels_each_row_once(harness, label_jobs, engine, shape):
    server = harness.mock(answer_correctly, engine=engine)
    result = label_jobs.label(server, variants=[shape])
    assert label_jobs.is_right()
    assert list(label_jobs.rows()[0]) == ["n", "text", "predicted_label", "outcome"]
    assert times_sent(server) == dict.fromkeys(range(20), 1)
    assert result.to_dict()["requests"] == (7 if shape == "packed-3" else 20)


def test_errors_are_tried_again_after_ever_longer_waits(harness, label_jobs):
    times = []

    async def trouble(call):
        if rows_in(call) == [3]:
            times.append(clock.now())
            return len(times) < 5 and not call.refuse(500)
        return False

    label_jobs.label(harness.mock(unless(trouble)))
    waits = [later - earlier for earlier, later in pairwise(times)]
    assert label_jobs.is_right()
    assert waits[0] >= 0.25
    assert waits[-1] >= 2


def test_retry_after_holds_back_every_request(harness, label_jobs):
    times = []

    async def trouble(call):
        times.append(clock.now()) if rows_in(call) else None
        return len(times) == 6 and not call.refuse(429, **{"Retry-After": "7"})

    label_jobs.label(harness.mock(unless(trouble)))
    assert label_jobs.is_right()
    assert [at for at in times if times[5] + 0.01 < at < times[5] + 7] == []


@pytest.mark.parametrize(
    ("text", "outcome"),
    [("{oops", "invalid_json"), (labelled("mixed"), "schema_violation"), (" ", "empty")],
)
def test_a_row_with_no_valid_answer_is_left_empty_and_never_repaired(
    harness, label_jobs, text, outcome
):
    async def trouble(call):
        return rows_in(call) == [3] and not await call.answer(text)

    result = label_jobs.label(harness.mock(unless(trouble)))
    assert list(label_jobs.rows()[3].values())[2:] == ["", "", outcome]
    assert result.to_dict()["outcomes"] == {"valid": 19, outcome: 1}
    assert "Labelled 19 of 20 rows" in str(result)


def test_a_row_that_always_breaks_the_server_is_not_taken_for_an_outage(harness, label_jobs):
    async def trouble(call):
        return rows_in(call) == [3] and not call.refuse(500, "bad row")

    result = label_jobs.label(server := harness.mock(unless(trouble))).to_dict()
    (example,) = result["examples"]
    assert example.pop("remedy")
    assert example == {"row": 4, "outcome": "server_error", "cause": "HTTP 500: bad row"}
    assert times_sent(server)[3] == 6


def test_a_broken_pack_is_asked_again_item_by_item_and_only_where_it_broke(harness, label_jobs):
    async def trouble(call):
        if rows_in(call) == [0, 1, 2, 3]:
            return not await call.answer("{")
        if rows_in(call) == [4, 5, 6, 7]:
            return not await call.answer(json.dumps(json.loads(text_for(call.body)) | {"2": "no"}))
        return False

    label_jobs.label(server := harness.mock(unless(trouble)), variants=["packed-4"])
    assert label_jobs.is_right()
    assert sorted(rows for call in server.calls if len(rows := rows_in(call)) == 1) == [
        [0],
        [1],
        [2],
        [3],
        [5],
    ]


def test_rows_with_no_text_or_too_much_get_an_outcome_and_stop_nothing(harness, label_jobs):
    async def trouble(call):
        return len(call.prompt) > 5000 and not call.refuse(400, "exceeds the context size")

    texts = ["item 100 waits", " ", "item 102 waits" + " on" * 3000, "item 103 waits"]
    label_jobs.label(server := harness.mock(unless(trouble)), texts)
    assert label_jobs.column("outcome") == ["valid", "no_text", "too_long", "valid"]
    assert times_sent(server)[2] == 1


def test_the_answer_to_a_prompt_that_was_cut_in_silence_is_not_kept(harness, label_jobs):
    label_jobs.label(
        harness.mock(answer_correctly), ["item 100 waits", "item 101 waits" + " on" * 9000]
    )
    assert label_jobs.column("outcome") == ["valid", "too_long"]


def test_another_models_answer_is_not_kept(harness, label_jobs):
    async def script(call):
        is_fallback = rows_in(call) == [3] and times_sent(server)[3] == 1
        text = labelled("neutral") if is_fallback else text_for(call.body)
        await call.answer(text, says={"model": "small" if is_fallback else "m"})

    label_jobs.label(server := harness.mock(script))
    assert label_jobs.is_right()


def test_one_very_slow_row_holds_up_no_other(harness, label_jobs):
    finished = {}

    async def script(call):
        await asyncio.sleep(600 if rows_in(call) == [0] else 0)
        await call.answer(text_for(call.body), wait=0.01, write=0)
        finished.update(dict.fromkeys(rows_in(call)))

    label_jobs.label(harness.mock(script), 600)
    assert list(finished)[-1] == 0
    assert label_jobs.is_right(600)


def test_a_short_outage_costs_no_row(harness, label_jobs):
    server = harness.simulator(outage=(2, 12))
    assert label_jobs.label(server, 60).to_dict()["outcomes"] == {"valid": 60}


@pytest.mark.usefixtures("trusted_model")
def test_a_server_that_stays_away_stops_the_job_and_says_how_to_go_on(harness, label_jobs):
    away = range(8, 10**6)

    async def trouble(call):
        return sum(times_sent(server).values()) in away and not call.refuse(503)

    server, queue = harness.mock(unless(trouble)), label_jobs.queue()
    with pytest.raises(evalkit.EvalkitError, match=r"went away.*--resume"):
        label_jobs.label(server, queue)
    assert not label_jobs.output.exists()
    away = ()
    server.calls.clear()
    label_jobs.label(server, queue, resume=True)
    assert label_jobs.is_right()
    assert len(times_sent(server)) == 13


def test_a_job_in_which_nothing_is_valid_stops_early(harness, label_jobs):
    async def trouble(call):
        return rows_in(call) and not await call.answer("prose")

    with pytest.raises(evalkit.EvalkitError, match="none of the first 100 rows"):
        label_jobs.label(server := harness.mock(unless(trouble)), 5000)
    assert len(times_sent(server)) < 600


def test_replicas_share_the_load_by_who_is_free(harness, label_jobs):
    def taking(seconds):
        return harness.mock(lambda call: call.answer(text_for(call.body), wait=seconds, write=0))

    quick, slow = taking(0.1), taking(0.4)
    label_jobs.label({"url": [quick.url, slow.url]}, 200)
    assert label_jobs.is_right(200)
    assert len(times_sent(quick)) == pytest.approx(160, abs=4)


def test_losing_a_replica_does_not_stop_the_job(harness, label_jobs):
    async def trouble(call):
        return len(times_sent(dying)) > 5 and not call.hang_up()

    sound, dying = harness.mock(answer_correctly), harness.mock(unless(trouble))
    label_jobs.label({"url": [dying.url, sound.url, "http://127.0.0.1:1"]}, 100)
    assert label_jobs.is_right(100)
