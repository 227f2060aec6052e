"""Ways in which benchmarks have misread a reply: timing, token counts, failures, raw bytes."""

import json

import pytest
from pytest import approx

from tests.support.helpers import codes, number_of
from tests.support.mock import DONE, GOOD, delta, event, ndjson, usage

pytestmark = pytest.mark.usefixtures("each_transport")
END = delta("stop") + usage() + DONE


def sending(*parts):
    async def script(call):
        await call.send(*parts)

    return script


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
def test_a_role_only_chunk_is_not_the_first_token(harness, content):
    server = harness.mock(
        sending(delta(role="assistant", **content), 0.3, delta(content=GOOD), END)
    )
    assert harness.condition(server)["ttft_p50_s"] == approx(0.3)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_is_the_first_token_and_is_flagged(harness, field):
    parts, engine = [delta(**{field: "hmm"}), 0.5, delta(content=GOOD), END], None
    if field == "thinking":
        last = ndjson(message={"content": GOOD}, done=True, done_reason="stop")
        parts, engine = [ndjson(message={"thinking": "hmm"}, done=False), 0.5, last], "ollama"
    report = harness.report(harness.mock(sending(0.1, *parts), engine=engine))
    condition = report["conditions"][0]
    assert condition["ttft_p50_s"] == approx(0.1)
    assert condition["first_answer_p50_s"] == approx(0.6)
    assert "thinking_on" in codes(report)


def test_chunks_are_not_counted_as_tokens(harness):
    def in_chunks(count):
        text = GOOD.ljust(60)
        pieces = [delta(content=text[n : n + 60 // count]) for n in range(0, 60, 60 // count)]
        paced = [part for piece in pieces for part in (0.6 / count, piece)]
        return harness.mock(sending(*paced, delta("stop"), usage(completion=60), DONE))

    conditions = harness.report(in_chunks(60), in_chunks(20), panel=harness.panel(3))["conditions"]
    assert [condition["output_tokens"] for condition in conditions] == [180, 180]
    assert [condition["output_tokens_per_s"] for condition in conditions] == approx([100, 100])


def test_usage_is_asked_for_and_read_after_the_finish(harness):
    async def script(call):
        asked = call.body["stream_options"]["include_usage"]
        await call.send(
            0.1, delta("stop", content=GOOD), usage(completion=24) if asked else 0, DONE
        )

    assert harness.condition(harness.mock(script))["mean_output_tokens"] == 24


@pytest.mark.parametrize("counts", [lambda n: 0, lambda n: usage(0, 0), lambda n: n and usage()])
def test_missing_zero_or_partial_usage_leaves_token_figures_unknown(harness, counts):
    async def script(call):
        await call.send(0.1, delta("stop", content=GOOD), counts(number_of(call)), DONE)

    condition = harness.condition(harness.mock(script))
    assert condition["valid_per_s"] == approx(10)
    for key in ("output_tokens", "output_tokens_per_s", "prompt_tokens_per_s", "cached_share"):
        assert condition[key] is None


ERROR = event(error={"message": "engine died", "code": 503})


@pytest.mark.parametrize(
    ("engine", "parts"),
    [
        (None, [delta(content="{"), ERROR, DONE]),
        (None, [ERROR, DONE]),
        (None, [delta(content="{"), ERROR]),
        (None, [delta("stop", content=GOOD), ERROR, DONE]),
        (None, [b'event: error\ndata: {"message": "engine died"}\n\n']),
        (None, [b'error: {"message": "engine died"}\n\n']),
        (None, [event(object="error", message="engine died")]),
        (None, [b'{"error": "engine died"}']),
        ("ollama", [ndjson(message={"content": "{"}, done=False), ndjson(error="engine died")]),
    ],
)
def test_an_error_under_status_200_is_a_failure_with_its_message(harness, engine, parts):
    report = harness.report(harness.mock(sending(0.01, *parts), engine=engine))
    condition = report["conditions"][0]
    assert condition["outcomes"] == {"server_error": 12}
    assert condition["latency_p50_s"] is None
    assert condition["requests_per_s"] == 0
    assert report["examples"][0]["cause"] == "engine died"


@pytest.mark.parametrize(
    ("engine", "parts", "outcome"),
    [
        (None, [delta(content="{")], "incomplete_stream"),
        (None, [delta(content=GOOD)], "incomplete_stream"),
        (None, [delta(content=GOOD), DONE], "incomplete_stream"),
        (None, [delta("abort", content=GOOD), DONE], "incomplete_stream"),
        (None, [delta(content=GOOD), delta("stop")[:20]], "incomplete_stream"),
        (None, [], "incomplete_stream"),
        ("ollama", [ndjson(message={"content": GOOD}, done=False)], "incomplete_stream"),
        ("ollama", [b'{"message": {"cont'], "incomplete_stream"),
        (None, [b"<html>\nA login page</html>"], "server_error"),
        ("ollama", [b"<html>A login page</html>"], "server_error"),
        (None, [b"data: {broken\n\n", delta("stop", content=GOOD), DONE], "server_error"),
        (None, [b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n', END], "server_error"),
        (None, [delta("stop", refusal="No."), DONE], "refused"),
        (None, [delta("content_filter", content=GOOD), DONE], "refused"),
        (None, [delta("stop", content=" \n"), DONE], "empty"),
        (None, [delta("stop", content="{"), usage(completion=256), DONE], "truncated"),
        (None, [delta("stop", content=GOOD)], "valid"),
    ],
)
def test_each_way_of_ending_has_its_outcome(harness, engine, parts, outcome):
    server = harness.mock(sending(0.01, *parts), engine=engine)
    assert harness.condition(server, panel=harness.panel(2))["outcomes"] == {outcome: 2}


def test_a_dropped_connection_is_told_apart_before_and_after_the_reply_began(harness):
    async def script(call):
        if number_of(call) % 2:
            await call.send(delta("stop", content=GOOD), 0.01)
        call.hang_up()

    server = harness.mock(script)
    assert harness.condition(server)["outcomes"] == {"connection_error": 6, "incomplete_stream": 6}
    assert len(server.calls) == 12


def test_a_connection_held_open_after_the_end_does_not_lengthen_the_request(harness):
    condition = harness.condition(harness.mock(sending(0.2, delta(content=GOOD), END, 500)))
    assert condition["valid"] == 12
    assert condition["latency_p95_s"] == approx(0.2)


@pytest.mark.parametrize("how", ["bytewise", "at once", "crlf"])
def test_characters_split_between_reads_stay_whole(harness, how):
    text = json.dumps({"label": "neutral", "rationale": "日本語 🎉 \u2028é"}, ensure_ascii=False)
    stream = delta(content=text) + END
    if how == "crlf":
        stream = stream.replace(b"\n", b"\r\n")
    parts = [stream] if how == "at once" else [p for b in stream for p in (bytes([b]), 1e-4)]
    run = harness.run(harness.mock(sending(0.01, *parts)), panel=harness.panel(1))
    assert run.responses[["text", "outcome"]].to_numpy().tolist() == [[text, "valid"]]


def test_keep_alive_comments_are_neither_tokens_nor_errors(harness):
    parts = [b":\n\n", 0.2, b": keep-alive\n\n", 0.1, delta(content=GOOD), b":\n\n", END]
    condition = harness.condition(harness.mock(sending(*parts)))
    assert condition["valid"] == 12
    assert condition["ttft_p50_s"] == approx(0.3)


@pytest.mark.parametrize("piece", [delta(content=" " * 4000), b"x" * 4000])
def test_a_reply_that_ignores_the_cap_is_stopped_by_the_size_limit(harness, piece):
    server = harness.mock(sending(*[piece, 1e-4] * 5000))
    run = harness.run(server, panel=harness.panel(1), max_reply_mib=0.1)
    assert run.responses["outcome"].tolist() == ["truncated"]
    assert "over 0.1 MiB" in run.responses["error"][0]
