"""Each engine's request, identity and counters, and what real servers were recorded saying."""

import asyncio
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from pytest import approx

from evalkit.engines.address import Address
from evalkit.engines.generic import Engine
from evalkit.engines.ollama import Ollama
from evalkit.record.facts import Response
from tests.support.helpers import SCHEMA, findings
from tests.support.mock import DONE, GOOD, Call, captures, delta, event, ndjson

CAPTURED = ["llamacpp", "xllamacpp", "ollama", "vllm", "transformers-serve"]
CHATS = [
    pytest.param(case, id=f"{engine}-{name}")
    for engine in CAPTURED
    for name, case in captures(engine).items()
    if not name.startswith(("get_", "api_show"))
]
SGLANG = {
    "/v1/models": {"data": [{"id": "q", "owned_by": "sglang", "max_model_len": 16384}]},
    "/server_info": {
        "version": "0.5.12",
        "api_key": "the-servers-own-key",
        "model_path": "/home/someone/q",
        "revision": "6a9e13bd",
        "max_running_requests": 8,
        "enable_cache_report": True,
        "speculative_algorithm": "NEXTN",
    },
}


def what_it_says(case):
    """The text, finish reason and token count of a captured reply, read the plain way."""
    lines = [line.removeprefix("data: ") for line in case["body"].splitlines()]
    text, finish, tokens = "", None, None
    for chunk in (json.loads(line) for line in lines if line.startswith("{")):
        if "error" in chunk:
            return None
        for part in chunk.get("choices", [chunk]):
            text += (part.get("delta") or part.get("message") or {}).get("content") or ""
            finish = part.get("finish_reason") or part.get("done_reason") or finish
        tokens = (
            (chunk.get("usage") or {}).get("completion_tokens") or chunk.get("eval_count") or tokens
        )
    return text, finish, tokens


@pytest.mark.parametrize("case", CHATS)
def test_every_captured_reply_is_read_as_it_was_meant(lab, case):
    async def replay(call):
        await asyncio.sleep(0.01)
        call.reply = web.Response(status=case["status"], text=case["body"])

    native = case["request"]["path"] == "/api/chat"
    server = lab.mock(replay, engine="ollama" if native else None)
    row = lab.run(server, panel=lab.panel(1)).responses.iloc[0]
    if expected := case["status"] == 200 and what_it_says(case):
        assert (row["text"], row["finish_reason"], row["output_tokens"] or None) == expected
        assert (row["outcome"] == "truncated") == (expected[1] == "length")
    else:
        assert row["outcome"] == "server_error"
        assert json.dumps(row["error"].split(": ", 1)[-1])[1:25] in case["body"]


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        ("llamacpp", {"engine": "llamacpp", "version": "b1-3c585b3", "slots": 4, "context": 1024}),
        ("xllamacpp", {"engine": "llamacpp", "quantization": "Q8_0", "parameters": 361821120}),
        ("ollama", {"engine": "ollama", "version": "0.24.0", "quantization": "Q8_0"}),
        ("vllm", {"engine": "vllm", "version": "0.32.0", "context": 1024, "speculation": None}),
        ("transformers-serve", {"engine": "openai", "version": None}),
    ],
)
def test_each_engine_is_detected_from_its_captures(lab, capture, expected):
    server = lab.mock(engine=capture)
    if capture == "transformers-serve":
        server.backend["model"] = "unlisted"
    identity = lab.report(server, preflight=True)["backends"][0]["identity"]
    assert identity | expected == identity


def test_sglang_keeps_its_key_to_itself_and_an_omitted_count_is_zero(lab):
    run = lab.run(lab.mock(routes=SGLANG))
    report = run.report().to_dict()
    identity = report["backends"][0]["identity"]
    assert (identity["engine"], identity["revision"], identity["slots"]) == (
        "sglang",
        "6a9e13bd",
        8,
    )
    assert report["conditions"][0]["cached_share"] == 0
    manifest = (run.path / "manifest.json").read_text()
    assert "the-servers-own-key" not in manifest
    assert "someone" not in manifest


@pytest.mark.parametrize("options", [{"engine": "vllm"}, {"routes": SGLANG}])
def test_salts_are_one_for_each_pass_or_one_for_each_request(lab, options):
    for cache, salts in (("shared", 2), ("off", 24)):
        server = lab.mock(**options)
        lab.run(server, repeats=2, cache=cache)
        assert len({call.body["cache_salt"] for call in server.scored}) == salts
    body = server.calls[0].body
    assert (body["max_tokens"], body["repetition_penalty"], body["temperature"]) == (256, 1, 0)
    assert body["response_format"]["json_schema"] == {
        "name": "answer",
        "strict": True,
        "schema": SCHEMA,
    }


def test_llama_cpp_and_ollama_get_their_own_switches(lab):
    llama, ollama = lab.mock(engine="llamacpp"), lab.mock(engine="ollama")
    ollama.backend["extra_body"] = {"options": {"draft_num_predict": 2}}
    lab.run(llama, ollama, cache="off", panel=lab.panel(1, task="seed = 7\ncontext = 2048"))
    assert llama.calls[0].body["cache_prompt"] is False
    body = ollama.calls[0].body
    assert (body["think"], list(body["format"]["properties"])) == (False, ["label", "rationale"])
    wanted = {"seed": 7, "num_ctx": 2048, "num_predict": 256, "draft_num_predict": 2}
    assert body["options"] | wanted == body["options"]


def test_a_hosted_api_gets_only_the_sdks_fields_and_no_key_it_was_not_given(lab, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-this-backend")
    server = lab.mock()
    server.backend["omit"] = ["temperature"]
    lab.run(server, cache="off")
    call = server.calls[0]
    assert call.body.keys() <= CompletionCreateParamsStreaming.__annotations__.keys()
    assert not call.body.keys() & {"temperature", "max_tokens"}
    assert "Authorization" not in call.request.headers


@pytest.mark.parametrize("works", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("other_is_rejected", [True, False])
def test_the_name_of_the_output_cap_is_found_by_trying(lab, works, other_is_rejected):
    async def script(call):
        if works not in call.body and other_is_rejected:
            return call.refuse(400, "unsupported parameter")
        return await call.answer(completion=min(call.body.get(works, 99), 20))

    server = lab.mock(script)
    lab.run(server, preflight=True)
    assert [call.body.get(works) for call in server.scored] == [256] * 12


def test_draft_acceptance_is_the_growth_of_exactly_named_counters(lab):
    def metrics():
        done = len(server.calls)
        return "".join(
            f"# TYPE vllm:spec_decode_num_{name}_total counter\n"
            f'vllm:spec_decode_num_{name}_total{{engine="0"}} {5000 + done * each}\n'
            f'vllm:spec_decode_num_{name}_total{{engine="1"}} {done * each}\n'
            for name, each in [
                ("draft_tokens", 10),
                ("accepted_tokens", 8),
                ("accepted_tokens_per_pos", 1),
            ]
        )

    server = lab.mock(engine="vllm", routes={"/metrics": metrics})
    assert lab.condition(server)["draft_acceptance"] == approx(0.8)


def test_llama_cpp_reports_drafts_in_its_timings(lab):
    timings = event(choices=[], timings={"draft_n": 20, "draft_n_accepted": 15})
    server = lab.mock(lambda call: call.send(0.1, delta("stop", content=GOOD), timings, DONE))
    assert lab.condition(server)["draft_acceptance"] == 0.75


def test_replicas_share_the_slots_and_are_one_fleet(lab):
    quick, slow = lab.mock(), lab.mock(lambda call: Call.answer(call, wait=0.3))
    fleet = {"fleet": {"url": [quick.url, slow.url]}}
    (condition,) = lab.report(backends=fleet, concurrency=4, panel=lab.panel(120))["conditions"]
    assert (len(quick.scored), len(slow.scored)) == approx((80, 40), abs=2)
    assert condition["valid_per_s"] == approx(2 / 0.2 + 2 / 0.4, rel=0.02)


def test_replicas_that_serve_different_things_are_refused(lab):
    mixed = [lab.mock(engine="vllm").url, lab.mock(engine="llamacpp").url]
    report = lab.report(backends={"fleet": {"url": mixed}, "one": lab.mock().url})
    assert "replicas differ" in findings(report, "unusable")[0]["message"]


@pytest.mark.parametrize(
    ("typed", "chat"),
    [
        ("http://h:1", "http://h:1/v1/chat/completions"),
        ("h:1/v1", "http://h:1/v1/chat/completions"),
        ("http://h:1/v1/", "http://h:1/v1/chat/completions"),
        ("http://h:1/v1/chat/completions", "http://h:1/v1/chat/completions"),
        ("http://h:1/api/chat", "http://h:1/v1/chat/completions"),
        ("https://h/api/v1", "https://h/api/v1/chat/completions"),
        ("https://h/api/v3/chat/completions?v=2", "https://h/api/v3/chat/completions?v=2"),
    ],
)
def test_a_url_may_end_however_it_was_copied(typed, chat):
    assert str(Address.parse(typed).at("chat/completions")) == chat


@given(
    st.lists(st.text(min_size=1), min_size=1, max_size=8),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.booleans(),
    st.data(),
)
def test_any_split_of_a_stream_reads_the_same(pieces, line_end, native, data):
    if native:
        stream = b"".join(ndjson(message={"content": piece}, done=False) for piece in pieces)
        stream += ndjson(done=True, done_reason="stop")
    else:
        over_two_lines = delta("stop").replace(b'"delta":', b'\ndata: "delta":')
        stream = b": hi\n\n".join(delta(content=piece) for piece in pieces) + over_two_lines + DONE
    stream = stream.replace(b"\n", line_end)
    cuts = sorted(data.draw(st.sets(st.integers(1, len(stream) - 1), max_size=60)))
    reader = (Ollama if native else Engine)("m").reader(response := Response())
    for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True):
        reader.feed(stream[start:end], 1.0)
    reader.close(2.0)
    assert (response.text, response.chunks, response.failure) == (
        "".join(pieces),
        len(pieces),
        None,
    )
