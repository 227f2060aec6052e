"""What release 2.0.0 stored keeps opening. It wrote fixtures/v2, which is never regenerated.

ollama-run comes from a real server, and the others from scripted ones. The unfinished ones and the
job's journal were copied while they were being written, as a crash would leave them.
"""

import csv
import shutil

import pytest

import evalkit
from evalkit.files import read_json
from evalkit.verbs.race.race_file import read_race
from tests.label.sent import times_sent
from tests.promises.pinned import (
    FIXTURES,
    assert_same_figures,
    assert_same_gate,
    at_every_address,
    runs_in,
)
from tests.support.helpers import LABELS
from tests.support.shaped import answer_correctly

V2 = FIXTURES / "v2"
RACE = V2 / "unfinished-race.toml"
SMALL_PANEL = V2 / "variants-run" / "panel"


@pytest.fixture
def pinned_server(harness, monkeypatch):
    """It answers as the server of the unfinished work did."""
    return at_every_address(harness.mock(answer_correctly, engine="vllm"), monkeypatch)


def finished_passes(run):
    """All but the last, which the crash cut short."""
    return {path: path.read_bytes() for path in sorted((run / "passes").iterdir())[:-1]}


@pytest.mark.parametrize("run", runs_in(V2))
def test_a_run_or_a_tune_gives_the_same_figures(run):
    assert_same_figures(V2, run)


def test_two_runs_give_the_same_gate_on_every_field():
    assert_same_gate(V2, evalkit.gate(V2 / "fields-run", V2 / "upgraded-run"))


def test_an_unfinished_run_resumes_and_keeps_its_finished_passes(pinned_server, tmp_path):
    copy = shutil.copytree(V2 / "unfinished-run", tmp_path / "run")
    finished = finished_passes(copy)
    run = evalkit.run(RACE, panel=SMALL_PANEL, repeats=1, output=copy, resume=True)
    assert list(run.conditions["valid"]) == [8, 8]
    assert len(pinned_server.scored) == 8 + 8  # the pass, and the check of the model
    assert {path: path.read_bytes() for path in finished} == finished


def test_an_unfinished_tune_resumes_and_keeps_its_finished_trials(pinned_server, tmp_path):
    copy = shutil.copytree(V2 / "unfinished-tune", tmp_path / "run")
    finished = finished_passes(copy)
    found = evalkit.tune(RACE, tolerance=0.3, output=copy, resume=True).to_dict()
    assert found["verdict"] == "confirmed"
    assert found["winner"]["variant"] == "short"
    assert {path: path.read_bytes() for path in finished} == finished


@pytest.mark.usefixtures("trusted_model")
def test_a_job_resumes_from_its_journal(pinned_server, tmp_path):
    job = shutil.copytree(V2 / "job", tmp_path / "job")
    task = {"panel": SMALL_PANEL, "variants": ["short"]}
    evalkit.label(job / "queue.csv", RACE, output=job / "labelled.csv", resume=True, **task)
    with (job / "labelled.csv").open(newline="") as file:
        labels = [row["predicted_label"] for row in csv.DictReader(file)]
    assert labels == [LABELS[(100 + row) % 3] for row in range(20)]
    assert sorted(times_sent(pinned_server).elements()) == list(range(10, 20))


@pytest.mark.parametrize(
    ("run", "variant"), [("tune-run", "label-only"), ("variants-run", "prefilled")]
)
def test_a_stored_choice_labels_a_queue(pinned_server, tmp_path, run, variant):
    settings = {"backends": {"a": pinned_server.url}, "output": tmp_path / "labelled.csv"}
    done = evalkit.label(V2 / "job" / "queue.csv", use=V2 / run, **settings).to_dict()
    assert done["variant"] == variant
    assert done["outcomes"] == {"valid": 20}


def test_a_panel_of_several_fields_opens_and_is_frozen_again(tmp_path):
    digest = read_json(V2 / "fields-run" / "manifest.json")["items_digest"]
    columns = {"text": "text", "label": ["mood", "tags"], "label_separator": ","}
    assert evalkit.load_panel(V2 / "panel").digest == digest
    assert evalkit.freeze(V2 / "source.csv", tmp_path, **columns).digest == digest


def test_a_race_file_opens_whole():
    race = read_race(V2 / "every-key.toml", {}, arrivals=True).race
    assert (race.rate, race.deadline, race.on_time) == ([0.5, 2], 3, 0.9)
    assert race.variants["short"]["shape"] == "label-only"
    assert race.variants["own"]["task"] == str(V2 / "own-task.toml")
    hosted, *combinations = race.backends.values()
    assert (hosted.stream, hosted.client, hosted.max_per_minute) == (False, "openai", 500)
    assert hosted.price_per_million.of(prompt=2e6, output=1e6, cached=1e6) == 7
    assert [backend.start for backend in combinations] == [
        ["serve", "q8.gguf"],
        ["serve", "q8.gguf", "-fa", "on"],
        ["serve", "q4.gguf"],
        ["serve", "q4.gguf", "-fa", "on"],
    ]
