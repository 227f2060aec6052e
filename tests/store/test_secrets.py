"""A secret appears in no file, message or report, even where a server echoes it."""

import base64
import pickle
import sys

import pytest

from evalkit.store.secrets import Secrets
from evalkit.verbs.race.race_file import read_race
from tests.support.helpers import LABELS, SCHEMA, free_port, labelled, number_of
from tests.support.mock import event
from tests.support.shaped import answer_correctly

KEY = "k3y/with+odd=chars-0123456789"


def everything_in(folder):
    return "".join(path.read_text("latin-1") for path in folder.rglob("*") if path.is_file())


def test_a_key_is_sent_and_masked_wherever_it_is_echoed(harness, cli, monkeypatch, tmp_path):
    async def echo(call):
        sent = call.request.headers["Authorization"]
        match number_of(call) % 4 if call.scored else None:
            case 0:
                call.refuse(401, "x" * 975 + sent)
            case 1:
                await call.send(event(error={"message": sent}))
            case 2:
                await call.answer(labelled("neutral", sent))
            case _:
                await call.answer()

    monkeypatch.setenv("MY_VARIABLE", KEY)
    server = harness.mock(echo, engine="vllm", routes={"/version": {"version": KEY}})
    race = ["--panel", harness.panel(), "--backend", f"a={server.url}", "-c", 1, "--repeats", 1]
    result = cli("run", *race, "--api-key-env", "MY_VARIABLE", "-o", "run", "--json")
    assert server.calls[0].request.headers["Authorization"] == f"Bearer {KEY}"
    assert result.json()["conditions"][0]["valid"] == 6
    assert KEY[:6] not in result.out + result.err + everything_in(tmp_path / "run")


@pytest.mark.parametrize("key", ["sk-abcdefghijklmnopqrstuvwx", "plainSecret123", "abc123def456=="])
def test_a_key_given_in_place_of_its_variable_is_not_repeated(cli, key):
    result = cli("run", "--panel", "demo", "--backend", "a=127.0.0.1:1", "--api-key-env", key)
    assert result.code == 2
    assert key[:8] not in result.err


def test_secrets_in_a_race_file_and_a_servers_log_are_masked(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hunter-inherited")
    show = "import os, sys; print(sys.argv, *map(os.getenv, ['HF_TOKEN', 'ODD', 'VLLM_API_KEY']))"
    (tmp_path / "race.toml").write_text(f"""
        panel = "demo"
        [backends.a]
        url = "http://user:hunter-url@127.0.0.1:{free_port()}/v1?api_key=hunter-query"
        start = ["{sys.executable}", "-c", "{show}", "--api-key", "hunter-flag",
                 "--hf-token=hunter-joined", "--max-num-batched-tokens", "4096"]
        env = {{ ODD = "hunter-odd", VLLM_API_KEY = "hunter2", OLLAMA_NUM_PARALLEL = "4" }}
        headers = {{ X-Tenant = "hunter-header" }}
        extra_body = {{ auth = {{ token = "hunter-body" }}, top_k = 20 }}
    """)
    result = cli("run", "race.toml", "-o", "run")
    stored = everything_in(tmp_path / "run")
    assert "hunter" not in result.out + result.err + stored
    for kept in ("'--max-num-batched-tokens', '4096'", '"OLLAMA_NUM_PARALLEL": "4"', '"top_k": 20'):
        assert kept in stored


@pytest.mark.parametrize(
    "backend",
    [
        {"url": "user:hunter22hunter@127.0.0.1:1"},
        {"url": "http://user:p@hunter-long@127.0.0.1:1"},
        {"extra_body": {"auth": "Bearer hunter12345"}},
        {"extra_body": {"clientSecret": "hunter1", "hfToken": "hunter2"}},
        {"extra_body": {"credentials": {"value": "hunter1"}}},
        {"start": ["serve", "--api-key", "ab&hunter12345"]},
        {"start": ["serve", "--api-key", "first-key", "hunter-second"]},
        {"start": ["sh", "-c", "serve --api-key hunter-inside"]},
        {"start": ["docker", "run", "-e", "HF_TOKEN=a&hunter"]},
        {"start": ["serve"], "env": {"VLLM_API_KEY": 9876543210}},
    ],
)
def test_a_secret_is_masked_whole_however_it_is_given(backend):
    race = read_race(None, {"backends": {"a": {"url": "127.0.0.1:1"} | backend}}).race
    stored = repr(Secrets(race).publishable_race())
    assert "hunter" not in stored
    assert "9876543210" not in stored


def test_workers_are_given_no_secret_but_their_own_backends(monkeypatch):
    monkeypatch.setenv("CLOUD_SECRET", "hunter12345")
    other = {"url": "127.0.0.1:2", "headers": {"X-Key": "hunter67890"}}
    race = read_race(None, {"backends": {"a": "127.0.0.1:1", "b": other}}).race
    assert b"hunter" not in pickle.dumps(Secrets(race).of_backend("a"))


@pytest.mark.parametrize("key", ["neutral", "positive", "rationale"])
def test_a_key_that_is_a_word_of_the_task_does_not_change_an_answer(harness, monkeypatch, key):
    monkeypatch.setenv("KEY", key)
    server = harness.mock(lambda call: call.answer(labelled(LABELS[number_of(call) % 3])))
    assert harness.condition(server, api_key_env="KEY")["accuracy"] == 1


def test_a_cache_key_that_names_a_property_changes_nothing(harness):
    schema = {"properties": {"sentiment": {"enum": LABELS}}, "required": ["sentiment"]}
    server = harness.mock(lambda call: call.answer('{"sentiment": "positive"}'))
    server.backend["extra_body"] = {"prompt_cache_key": "sentiment"}
    report = harness.report(server, panel=harness.panel(schema=schema, task='label = "sentiment"'))
    assert report["conditions"][0]["valid"] == 12
    assert report["recommendation"]["request"]["body"]["prompt_cache_key"] == "sentiment"


def test_an_answer_with_a_key_in_it_stays_as_valid_as_it_was(harness, monkeypatch):
    monkeypatch.setenv("KEY", "Hunter123abc")
    rationale = {"type": "string", "pattern": "^[A-Z][a-z0-9]{11}$"}
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"rationale": rationale}}
    server = harness.mock(lambda call: call.answer(labelled("neutral", "Hunter123abc")))
    run = harness.run(server, api_key_env="KEY", panel=harness.panel(schema=schema))
    assert run.conditions["valid"][0] == 12
    assert "unter1" not in everything_in(run.path)


@pytest.mark.parametrize("given", ["url", "header"])
def test_an_error_that_echoes_a_short_header_or_basic_credentials_is_masked(harness, given):
    encoded = base64.b64encode(b"me:hunter").decode()

    async def echo(call):
        call.refuse(400, f"me:hunter {dict(call.request.headers)}")

    server = harness.mock(echo)
    server.backend["headers"] = {"X-Tenant": "zq77"}
    if given == "url":
        server.backend["url"] = server.url.replace("//", "//me:hunter@")
    else:
        server.backend["headers"]["Authorization"] = f"Basic {encoded}"
    stored = everything_in(harness.run(server).path)
    assert "HTTP 400" in stored
    assert [secret for secret in ("hunter", "zq77", encoded) if secret in stored] == []


@pytest.mark.parametrize(
    "query",
    ["code=hunter-K3y%2F==", "x=hunter", "hunterQmFyZQ==", "version=1;code=hunter", "c=a'hunter"],
)
def test_no_value_in_an_addresss_query_is_stored_or_shown(harness, cli, tmp_path, query):
    async def echo(call):
        if call.scored and number_of(call) == 3:
            return call.refuse(500, f"no route to {call.request.url} or {call.request.path_qs}")
        return await answer_correctly(call)

    server, panel = harness.mock(echo), harness.panel(24)
    backend = f"--backend=a={server.url}/v1?api-version=2024-10-21&{query}"
    (tmp_path / "queue.csv").write_text("text\nitem 1\nitem 3\n")
    race = ["--panel", panel, backend, "-c", 1]
    results = [
        cli("check", *race, "--json"),
        cli("run", *race, "--repeats", 1, "-o", "run", "--json"),
        cli("run", *race, "--repeats", 1, "-o", "run", "--resume"),
        cli("report", "run", "--min-valid", 0.5, "-o", "page.html"),
        cli("tune", *race, "--variant", "label-only", "-o", "tune", "--json"),
        cli("label", "queue.csv", *race, "-o", "out.csv", "--json"),
    ]
    assert [result.code for result in results] == [0, 0, 0, 0, 3, 1]
    assert all("hunter" in call.request.query_string for call in server.calls)
    assert "hunter" not in "".join(r.out + r.err for r in results) + everything_in(tmp_path)
    assert "api-version=2024-10-21&" in (tmp_path / "page.html").read_text().replace("amp;", "")


def test_a_resume_with_another_masked_query_value_is_flagged_and_the_model_keeps_its_name(harness):
    server = harness.mock(routes={"/v1/models": {"data": [{"id": "gpt-4o-mini"}]}})
    settings = {"panel": harness.panel(), "output": harness.folder / "run"}
    harness.run(backends={"a": f"{server.url}?deployment=gpt-4o-mini"}, **settings)
    resumed = harness.run(backends={"a": f"{server.url}?deployment=other"}, resume=True, **settings)
    report = resumed.report().to_dict()
    assert report["backends"][0]["identity"]["model"] == "gpt-4o-mini"
    assert "not_like_for_like" in {finding["code"] for finding in report["findings"]}


def test_a_query_value_that_an_earlier_release_stored_is_not_reported(harness, cli):
    server = harness.mock()
    run = harness.run(backends={"a": f"{server.url}?code=hunter"})
    manifest = run.path / "manifest.json"
    manifest.write_text(manifest.read_text().replace("code=***", "code=hunter"))
    assert "code=***" in cli("report", run.path, "--json").out
