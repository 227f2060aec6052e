"""What release 3.0.0 stored keeps opening. It wrote fixtures/v3, which is never regenerated.

All of it comes from scripted servers. Its panels and race files are of version 1, as before.
"""

import shutil

import pytest

import evalkit
from evalkit.files import read_json
from tests.promises.pinned import (
    FIXTURES,
    assert_same_figures,
    assert_same_gate,
    at_every_address,
    runs_in,
)
from tests.support.shaped import answer_correctly
from tests.support.tuned import Upgradable

V3 = FIXTURES / "v3"


@pytest.fixture
def pinned_server(harness, monkeypatch):
    return at_every_address(harness.mock(answer_correctly, engine="vllm"), monkeypatch)


@pytest.mark.parametrize("run", runs_in(V3))
def test_a_run_or_a_tune_gives_the_same_figures(run):
    assert_same_figures(V3, run)


def test_a_tune_gives_the_same_gate_and_history():
    tune, used, upgraded = (V3 / f"{name}-run" for name in ("tune", "used", "upgraded"))
    assert_same_gate(V3, evalkit.gate(tune, upgraded))
    history = evalkit.make_report(tune, used, upgraded, history=True).to_dict()["history"]
    assert [entry["verdict"] for entry in history] == [None, "pass", "fail"]


def test_a_tune_labels_its_queue_without_another_check(harness, tmp_path):
    settings = {"backends": {"a": Upgradable(harness).url}, "output": tmp_path / "labelled.csv"}
    done = evalkit.label(V3 / "queue.csv", use=V3 / "tune-run", **settings).to_dict()
    assert (done["variant"], done["check"]["basis"]) == ("label-only", "tune")
    assert done["outcomes"] == {"valid": 120}


@pytest.mark.usefixtures("trusted_model")
def test_a_job_resumes_with_its_answers_its_cascade_and_its_cost(pinned_server, tmp_path):
    job = shutil.copytree(V3 / "job", tmp_path / "job")
    backend = {"url": "http://127.0.0.1:8000", "price_per_million": {"input": 1, "output": 2}}
    task = {"panel": V3 / "confidence-run" / "panel", "variants": ["label-only"]}
    task |= {"backends": {"a": backend}, "cascade": "student", "concurrency": 16}
    done = evalkit.label(job / "queue.csv", output=job / "labelled.csv", resume=True, **task)
    found, released = done.to_dict(), read_json(V3 / "figures.json")["job"]
    assert (job / "labelled.csv").read_bytes() == (V3 / "job" / "labelled.csv").read_bytes()
    assert not [call for call in pinned_server.scored if "waits" in call.prompt]
    assert found["changed_at_most"] == released["changed_at_most"]
    assert released["cost"] <= found["cost"] < 1.05 * released["cost"]
