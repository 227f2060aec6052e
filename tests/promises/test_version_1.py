"""What release 1.0.0 stored keeps opening. It wrote fixtures/v1, which is never regenerated.

run, decode-run and ollama-run come from real servers. The others come from scripted ones.
"""

import shutil

import pytest

import evalkit
from evalkit.files import read_json
from evalkit.verbs.race.race_file import read_race
from tests.promises.pinned import (
    FIXTURES,
    assert_same_figures,
    assert_same_gate,
    at_every_address,
    runs_in,
)
from tests.support.helpers import LABELS, codes, labelled, number_of

V1 = FIXTURES / "v1"


def the_pinned_server(harness):
    """It answers as the server of unfinished-run and of several-run's first backend did."""
    return harness.mock(
        lambda call: call.answer(labelled(LABELS[number_of(call) % 3])), engine="vllm"
    )


@pytest.mark.parametrize("run", runs_in(V1))
def test_a_run_gives_the_same_figures(run):
    assert_same_figures(V1, run)


def test_two_runs_give_the_same_gate():
    result = evalkit.gate(V1 / "several-run", V1 / "upgraded-run", max_slowdown=0.1)
    assert_same_gate(V1, result)


def test_a_baseline_gates_a_new_candidate(harness):
    backends = {"steady": the_pinned_server(harness).url}
    panel = V1 / "several-run" / "panel"
    candidate = harness.run(backends=backends, panel=panel, concurrency=[1, 4], repeats=2)
    result = evalkit.gate(V1 / "several-run", candidate, exact=True, backends=["steady"]).to_dict()
    assert result["verdict"] == "pass"
    assert [pair["concurrency"] for pair in result["pairs"]] == [1, 4]
    assert result["differences"] == []
    assert evalkit.gate(V1 / "upgraded-run", candidate, exact=True).verdict == "fail"


@pytest.mark.usefixtures("trusted_model")
def test_an_unfinished_run_resumes_and_keeps_its_finished_passes(harness, tmp_path, monkeypatch):
    server = at_every_address(the_pinned_server(harness), monkeypatch)
    copy = shutil.copytree(V1 / "unfinished-run", tmp_path / "run")
    finished = {path: path.read_bytes() for path in sorted((copy / "passes").iterdir())[:2]}
    again = {"output": copy, "resume": True, "backends": {"vllm": {"price_per_hour": 2}}}
    evalkit.run(V1 / "unfinished-race.toml", **again)
    report = evalkit.run(V1 / "unfinished-race.toml", **again).report().to_dict()
    assert len(server.scored) == 2 * 9
    assert [condition["valid"] for condition in report["conditions"]] == [18, 18]
    assert codes(report) == set()
    assert {path: path.read_bytes() for path in finished} == finished


def test_an_unfinished_run_is_not_resumed_as_another_race(tmp_path):
    copy = shutil.copytree(V1 / "unfinished-run", tmp_path / "run")
    other_tenant = {"vllm": {"headers": {"X-Tenant": "billing"}}}
    with pytest.raises(evalkit.InputError, match="the race has changed"):
        evalkit.run(V1 / "unfinished-race.toml", output=copy, resume=True, backends=other_tenant)
    assert (copy / "manifest.json").read_bytes() == (
        V1 / "unfinished-run" / "manifest.json"
    ).read_bytes()


def test_a_panel_and_a_race_file_open_whole(monkeypatch):
    monkeypatch.setenv("FIXTURE_KEY", "not-a-real-key")
    assert (
        evalkit.load_panel(V1 / "panel").digest
        == read_json(V1 / "run/manifest.json")["items_digest"]
    )
    race = read_race(V1 / "every-key.toml", {}).race
    assert race.levels_of("server") == [1, 3]
    assert race.cache == "off"
    assert race.max_reply_mib == 2
    assert race.backends["server"].env == {"SLOTS": "{concurrency}"}


@pytest.mark.parametrize(
    "draw", read_json(V1 / "digests.json"), ids=lambda draw: str(draw["options"])
)
def test_the_same_file_and_seed_freeze_to_the_same_digest(tmp_path, draw):
    options = {"text": "text", "label": "label"} | draw["options"]
    assert evalkit.freeze(V1 / "source.csv", tmp_path, **options).digest == draw["digest"]


def test_a_pass_without_slot_times_is_refused_clearly(tmp_path):
    copy = shutil.copytree(V1 / "run", tmp_path / "run")
    first = min((copy / "passes").iterdir())
    first.write_text(first.read_text().replace('"slot_s"', '"other"'))
    with pytest.raises(evalkit.InputError, match="has no slot_s"):
        evalkit.load_run(copy)
