"""The user's own requests, from an OpenAI batch file, go out as they are written."""

import copy
import gzip
import json
from typing import Literal

import msgspec
import openai
import pytest
from pydantic import BaseModel

import evalkit
from evalkit import clock
from evalkit.client.engines import ollama
from evalkit.verbs.label.server_check import CheckedServer
from tests.support.helpers import LABELS, SCHEMA
from tests.support.shaped import answer_correctly

NAMED = {"type": "json_schema", "json_schema": {"name": "Mood", "strict": False, "schema": SCHEMA}}
BODY = {
    "model": "m",
    "messages": [
        {"role": "developer", "content": " Label it. {{ not a template }}\r\n"},
        {"role": "user", "content": "An example", "name": "ann"},
        {"role": "assistant", "content": '{"label":"neutral",  "rationale":""}'},
        {"role": "user", "content": None},
    ],
    "response_format": NAMED,
    "temperature": 0,
    "top_p": 0.9,
    "logit_bias": {"7": -100},
    "max_completion_tokens": 77,
}


def release_3_scope(server, purpose="", sent=None, scope=CheckedServer.scope):
    """Release 3's scope, which noted only that a request had a `response_format`."""
    sent = sent or server.facts.setups[server.variant.name].request
    body = {key: True if key == "response_format" else value for key, value in sent.body.items()}
    return scope(server, purpose, msgspec.structs.replace(sent, body=body))


def bodies(rows=12, as_parts=False, **changes):
    made = []
    for n in range(rows):
        text = f"item {102 + n} waits  \r\ncafe\u0301 {{{{ x }}}}\n"
        body = {k: v for k, v in (copy.deepcopy(BODY) | changes).items() if v is not None}
        body["messages"][-1]["content"] = [{"type": "text", "text": text}] if as_parts else text
        made.append(body)
    return made


def batch_file(folder, requests, name="requests.jsonl"):
    lines = [
        {"custom_id": f"r-{n}", "method": "POST", "url": "/v1/chat/completions", "body": body}
        for n, body in enumerate(requests)
    ]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    content = (
        json.dumps(lines, indent=2)
        if name.endswith(".json")
        else "\ufeff" + text.replace("\n", "\r\n\r\n")
        if "windows" in name
        else text
    )
    (folder / name).write_bytes(
        gzip.compress(content.encode()) if name.endswith(".gz") else content.encode()
    )
    return folder / name


def unmarked(server):
    """The bodies of the unmarked requests, less what streaming and the cache need."""
    seen = [
        {k: v for k, v in call.body.items() if k not in ("stream", "stream_options", "cache_salt")}
        for call in server.calls
    ]
    return sorted(
        (b for b in seen if '"item ' in json.dumps(b["messages"])),
        key=lambda body: str(body["messages"]),
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"temperature": None, "max_completion_tokens": None},
        {"max_completion_tokens": None, "max_tokens": 9, "seed": "5"},
    ],
)
@pytest.mark.parametrize(
    "name", ["requests.jsonl", "windows.jsonl", "requests.jsonl.gz", "requests.json"]
)
def test_label_sends_each_body_as_it_is_and_keeps_its_id(harness, changes, name):
    server, requests = harness.mock(answer_correctly), bodies(3, **changes)
    rows = evalkit.label(
        batch_file(harness.folder, requests, name), backends=server.url
    ).to_pandas()
    assert unmarked(server) == requests
    assert (list(rows["custom_id"]), list(rows["predicted_label"])) == (
        ["r-0", "r-1", "r-2"],
        LABELS,
    )


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
def test_an_engine_gets_none_of_evalkits_own_sampler_fields(harness, engine):
    server = harness.mock(answer_correctly, engine=engine)
    evalkit.label(batch_file(harness.folder, bodies(3)), backends=server.url)
    assert [body | {"model": "m"} for body in unmarked(server)] == bodies(3)


def test_text_in_parts_stays_in_parts_and_the_files_model_is_chosen_among_several(harness):
    listing = {"/v1/models": {"data": [{"id": "other"}, {"id": "m"}]}}
    server, requests = harness.mock(routes=listing), bodies(2, as_parts=True)
    evalkit.label(batch_file(harness.folder, requests), backends=server.url)
    assert unmarked(server) == requests


class Mood(BaseModel):
    label: Literal["positive", "negative", "neutral"]
    note: str | None = None


def test_what_the_sdk_sends_is_frozen_and_raced_unchanged(harness):
    server = harness.mock(answer_correctly)

    async def as_the_pipeline_does():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            for body in bodies(4):
                settings = {"model": "m", "temperature": 0.2, "frequency_penalty": 0.5}
                await client.chat.completions.parse(
                    messages=body["messages"], response_format=Mood, **settings
                )

    clock.run(as_the_pipeline_does())
    source, sent = (
        batch_file(harness.folder, [call.body for call in server.calls]),
        unmarked(server),
    )
    server.calls.clear()
    panel = evalkit.freeze(source, harness.folder / "frozen")
    report = harness.run(server, panel=panel, preflight=True).report()
    assert unmarked(server) == sent
    assert (sorted(panel.items["id"]), report.to_dict()["conditions"][0]["valid"]) == (
        ["r-0", "r-1", "r-2", "r-3"],
        4,
    )
    assert "frequency_penalty" in report.render("python")
    evalkit.freeze(source, harness.folder / "other", text="custom_id", schema=Mood)
    frozen = json.loads((harness.folder / "other/schema.json").read_text())
    assert json.dumps(frozen) == json.dumps(sent[0]["response_format"]["json_schema"]["schema"])


def test_a_batch_file_is_tuned_and_labelled_with_a_shorter_shape(harness):
    server, source = (
        harness.mock(answer_correctly, engine="vllm"),
        batch_file(harness.folder, bodies(300)),
    )
    run = harness.folder / "run"
    found = evalkit.tune(rows=source, backends=server.url, concurrency=4, output=run).to_dict()
    assert (found["verdict"], len(found["tried"])) == ("confirmed", 5)
    rows = evalkit.label(source, use=run, backends=server.url).to_pandas()
    assert list(rows["predicted_label"]) == LABELS * 100
    assert {json.dumps(call.body["logit_bias"]) for call in server.calls} == {'{"7": -100}'}
    with pytest.raises(evalkit.InputError, match="not the request of the panel or the run"):
        evalkit.label(batch_file(harness.folder, bodies(top_p=0.5)), use=run, backends=server.url)


def test_a_request_without_a_schema_is_read_by_the_labels(harness):
    server, requests = (
        harness.mock(lambda call: call.answer('{"label": "neutral"}')),
        bodies(2, response_format={"type": "json_object"}),
    )
    source = batch_file(harness.folder, requests)
    with pytest.raises(evalkit.InputError, match="no JSON schema"):
        evalkit.label(source, backends=server.url)
    assert evalkit.label(source, backends=server.url, labels=LABELS).exit_code == 0
    assert unmarked(server) == requests


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body.update(top_p=1), "line 3 differs from line 1 in top_p"),
        (
            lambda body: body["messages"][0].update(content="Other"),
            r"line 3 differs from line 1 in messages\[0\]",
        ),
        (lambda body: body.pop("messages"), "line 3: its body has no messages"),
        (
            lambda body: body["messages"][-1].update(content=[{"type": "image_url"}]),
            "takes text only",
        ),
    ],
)
def test_the_first_line_that_differs_is_named_before_any_request(harness, change, message):
    server, requests = harness.mock(), bodies()
    for body in requests[2:]:
        change(body)
    source = batch_file(harness.folder, requests)
    with pytest.raises(evalkit.InputError, match=message):
        evalkit.label(source, backends=server.url)
    with pytest.raises(evalkit.InputError, match=message):
        evalkit.freeze(source, harness.folder / "frozen")
    assert server.hits == []


def test_ollama_gets_what_it_has_a_field_for_and_refuses_the_rest(harness):
    server = harness.mock(answer_correctly, engine="ollama")
    backends = {"a": server.backend}
    evalkit.label(batch_file(harness.folder, bodies(1, logit_bias=None)), backends=backends)
    assert server.scored[0].body["options"].items() >= {"top_p": 0.9, "num_predict": 77}.items()
    with pytest.raises(evalkit.EvalkitError, match="has no logit_bias"):
        evalkit.label(batch_file(harness.folder, bodies(1)), backends=backends)


@pytest.mark.parametrize(
    ("engine", "name"),
    [(None, "repetition_penalty"), ("llamacpp", "repeat_penalty"), ("ollama", "repeat_penalty")],
)
def test_a_task_takes_sampler_fields(harness, engine, name):
    server = harness.mock(answer_correctly, engine=engine)
    harness.run(server, panel=harness.panel(2, task="top_p = 0.8\nrepetition_penalty = 1.1"))
    body = server.scored[0].body
    assert body.get("options", body).items() >= {"top_p": 0.8, name: 1.1}.items()


def on_ollama(harness, server, output="out.csv", **changes):
    """Label a batch file, whose bodies have only what Ollama takes. Return the job's JSON."""
    requests = batch_file(harness.folder, bodies(**{"logit_bias": None} | changes))
    options = {"output": harness.folder / output, "resume": True, "quiet": True}
    return evalkit.label(requests, backends={"a": server.backend}, **options).to_dict()


@pytest.mark.parametrize(("effort", "think"), [(None, "absent"), ("none", False), ("low", "low")])
def test_ollama_thinks_as_the_request_says(harness, effort, think):
    server = harness.mock(answer_correctly, engine="ollama")
    on_ollama(harness, server, reasoning_effort=effort)
    assert {call.body.get("think", "absent") for call in server.scored} == {think}


def test_ollama_samples_as_its_v1_route_would_where_the_request_is_silent(harness):
    server = harness.mock(answer_correctly, engine="ollama")
    on_ollama(harness, server, temperature=None, top_p=None, max_completion_tokens=None)
    options = server.scored[-1].body["options"]
    assert options == {"temperature": 1, "top_p": 1, "seed": -1, "num_ctx": options["num_ctx"]}


@pytest.mark.parametrize(
    "edit", [{"description": "Be strict."}, {"name": "Tone"}, {"strict": True}]
)
def test_an_edit_beside_the_schema_is_another_request(harness, edit):
    server = harness.mock(answer_correctly)
    edited = NAMED | {"json_schema": NAMED["json_schema"] | edit}
    reused = [
        on_ollama(harness, server, response_format=named)["reused"]
        for named in (NAMED, NAMED, edited)
    ]
    assert reused == [0, 12, 0]


@pytest.mark.parametrize(
    ("engine", "thinks", "reused"), [(None, False, 12), ("ollama", False, 12), ("ollama", True, 0)]
)
def test_release_3s_answers_are_reused_unless_its_request_changed_them(
    harness, monkeypatch, engine, thinks, reused
):
    shown = {"capabilities": ["completion", *["thinking"] * thinks]}
    server = harness.mock(answer_correctly, engine=engine, routes={"/api/show": shown})
    with monkeypatch.context() as then:
        then.setattr(CheckedServer, "scope", release_3_scope)
        then.setattr(ollama, "leaves_thinking_to_the_model", lambda _: False)
        on_ollama(harness, server)
    assert on_ollama(harness, server)["reused"] == reused
