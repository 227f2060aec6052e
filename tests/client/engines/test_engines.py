"""Each engine's request, identity and counters."""

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from pytest import approx

from tests.support.helpers import SCHEMA
from tests.support.mock import DONE, GOOD, delta, event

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
def test_each_engine_is_detected_from_its_captures(harness, capture, expected):
    server = harness.mock(engine=capture)
    if capture == "transformers-serve":
        server.backend["model"] = "unlisted"
    identity = harness.report(server, preflight=True)["backends"][0]["identity"]
    assert identity | expected == identity


def test_sglang_keeps_its_key_to_itself_and_an_omitted_count_is_zero(harness):
    run = harness.run(harness.mock(routes=SGLANG))
    report = run.report().to_dict()
    identity = report["backends"][0]["identity"]
    assert identity["engine"] == "sglang"
    assert identity["revision"] == "6a9e13bd"
    assert identity["slots"] == 8
    assert report["conditions"][0]["cached_share"] == 0
    manifest = (run.path / "manifest.json").read_text()
    assert "the-servers-own-key" not in manifest
    assert "someone" not in manifest


@pytest.mark.parametrize("options", [{"engine": "vllm"}, {"routes": SGLANG}])
def test_salts_are_one_for_each_pass_or_one_for_each_request(harness, options):
    for cache, salts in (("shared", 2), ("off", 24)):
        server = harness.mock(**options)
        harness.run(server, repeats=2, cache=cache)
        assert len({call.body["cache_salt"] for call in server.scored}) == salts
    body = server.calls[0].body
    assert body["max_tokens"] == 256
    assert body["repetition_penalty"] == 1
    assert body["temperature"] == 0
    assert body["response_format"]["json_schema"] == {
        "name": "answer",
        "strict": True,
        "schema": SCHEMA,
    }


def test_llama_cpp_and_ollama_get_their_own_switches(harness):
    llama, ollama = harness.mock(engine="llamacpp"), harness.mock(engine="ollama")
    ollama.backend["extra_body"] = {"options": {"draft_num_predict": 2}}
    harness.run(llama, ollama, cache="off", panel=harness.panel(1, task="seed = 7\ncontext = 2048"))
    assert llama.calls[0].body["cache_prompt"] is False
    body = ollama.calls[0].body
    assert body["think"] is False
    assert list(body["format"]["properties"]) == ["label", "rationale"]
    wanted = {"seed": 7, "num_ctx": 2048, "num_predict": 256, "draft_num_predict": 2}
    assert body["options"] | wanted == body["options"]


def test_a_hosted_api_gets_only_the_sdks_fields_and_no_key_it_was_not_given(harness, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-this-backend")
    server = harness.mock()
    server.backend["omit"] = ["temperature"]
    harness.run(server, cache="off")
    call = server.calls[0]
    assert call.body.keys() <= CompletionCreateParamsStreaming.__annotations__.keys()
    assert not call.body.keys() & {"temperature", "max_tokens"}
    assert "Authorization" not in call.request.headers


def test_draft_acceptance_is_the_growth_of_exactly_named_counters(harness):
    def metrics():
        done = len(server.calls)
        return "".join(
            f"# TYPE vllm:spec_decode_num_{name}_total counter\n"
            f'vllm:spec_decode_num_{name}_total{{engine="0"}} {5000 + done * per_request}\n'
            f'vllm:spec_decode_num_{name}_total{{engine="1"}} {done * per_request}\n'
            for name, per_request in [
                ("draft_tokens", 10),
                ("accepted_tokens", 8),
                ("accepted_tokens_per_pos", 1),
            ]
        )

    server = harness.mock(engine="vllm", routes={"/metrics": metrics})
    assert harness.condition(server)["draft_acceptance"] == approx(0.8)


def test_llama_cpp_reports_drafts_in_its_timings(harness):
    timings = event(choices=[], timings={"draft_n": 20, "draft_n_accepted": 15})
    server = harness.mock(lambda call: call.send(0.1, delta("stop", content=GOOD), timings, DONE))
    assert harness.condition(server)["draft_acceptance"] == 0.75
