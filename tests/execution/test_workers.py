"""Ray workers, on a real two-node cluster in a network namespace that holds just loopback."""

import json
import os
import subprocess
import sys

import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import evalkit
from benchmarks.cluster import can_isolate, isolated
from evalkit.execution.loads import ClosedLoop, OpenLoop
from tests.support.helpers import ROOT


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """Run the scenario once, however many test processes ask for it."""
    if not can_isolate():
        pytest.skip("this user may not make a network namespace")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ray"
    command = isolated(sys.executable, "-m", "tests.support.ray_scenario", folder)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            subprocess.run(command, cwd=ROOT, check=True, timeout=500)
    return folder, json.loads((folder / "facts.json").read_text())


@pytest.mark.parametrize("name", ["local", "cluster"])
def test_workers_give_the_same_items_labels_and_counts_as_one_process(scenario, name):
    folder, _ = scenario
    columns = ["concurrency", "pass", "id", "outcome", "label", "text", "output_tokens"]
    alone, spread = (evalkit.load_run(folder / run_name) for run_name in ("alone", name))
    assert len(spread.responses) == 160
    assert spread.responses[columns].equals(alone.responses[columns])
    assert spread.report().to_dict()["runs"][0]["workers"] == 2


def test_workers_stop_at_the_cap_and_count_the_same_cost(scenario):
    (code, message), (spread, alone) = scenario[1]["at_the_cap"], scenario[1]["costs"]
    assert (code, "could pass --max-cost 0.005" in message) == (4, True)
    assert spread == pytest.approx(alone * 340 / 320, rel=0.05)  # the resume checks the model


def test_workers_label_a_queue_as_one_process_does(scenario):
    alone, spread = ((scenario[0] / name).read_text() for name in ("alone.csv", "cluster.csv"))
    assert spread == alone
    assert spread.count(",valid") == 300


def test_workers_share_arrivals(scenario):
    alone, live = (
        evalkit.load_run(scenario[0] / run_name).responses for run_name in ("alone", "live")
    )
    assert live[["id", "label"]].equals(alone[["id", "label"]][:40])
    assert set(live["arrival_rate"]) == {40}


def test_no_request_is_sent_twice(scenario):
    assert scenario[1]["requests_in_batches"] == 160


def test_a_ray_that_we_start_does_not_look_for_a_cloud(scenario):
    assert scenario[1]["looks_for_a_cloud"] is False


def test_a_lost_worker_voids_its_pass_and_loses_nothing_finished(scenario):
    _, facts = scenario
    assert facts["nodes_with_a_worker"] == 2
    assert facts["exit_code"] == 4
    assert facts["first_pass_kept"] is True
    assert "a worker was lost" in facts["message"]


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 20))
def test_every_item_and_slot_is_in_exactly_one_share(items, slots, workers):
    requests = list(range(items))
    arrivals = OpenLoop(8, 1, None, "").split(items, workers)
    assert [request for _, part in arrivals for request in requests[part]] == requests
    assert sum(load.rate for load, _ in arrivals) == pytest.approx(8)
    parts = ClosedLoop(slots).split(items, workers)
    assert [request for _, part in parts for request in requests[part]] == requests
    assert [slot for load, _ in parts for slot in load.slots] == list(range(slots))
    assert all(requests[part] and load.slots for load, part in parts)


def test_without_ray_the_flag_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli("run", "--panel", "demo", "--backend", "a=127.0.0.1:1", "--workers", 2)
    assert result.code == 2
    assert "pip install ray" in result.err
