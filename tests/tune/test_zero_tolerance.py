"""A tolerance of 0, which no sample can confirm."""

import pytest

import evalkit
from tests.support.tuned import Upgradable, tune_on_a_queue


@pytest.fixture
def server(harness):
    return Upgradable(harness)


@pytest.fixture
def tune(harness, server):
    return tune_on_a_queue(harness, server, tolerance=0)


def test_it_keeps_the_task_at_its_best_concurrency_and_says_why(server, tune):
    report = evalkit.make_report(tune)
    assert report.verdict == "baseline"
    assert "No sample of rows can show" in " ".join(str(report).split())
    assert [(row["variant"], row["concurrency"]) for row in report.to_dict()["tried"]] == [
        ("default", 16)
    ]
    assert len(server.mock.calls) < 600


def test_no_other_backend_is_asked(harness, server):
    other = Upgradable(harness, slowdown=0.1)
    backends = {"a": server.url, "b": other.url}
    report = evalkit.tune(
        panel=harness.panel(300), backends=backends, tolerance=0, output=harness.folder / "tune"
    )
    assert report.verdict == "baseline"
    assert not other.mock.calls


def test_equal_accuracy_is_not_confirmed(harness, server):
    report = evalkit.tune(
        panel=harness.panel(300),
        backends={"a": server.url},
        variants=["label-only"],
        keep="accuracy",
        tolerance=0,
        output=harness.folder / "tune",
    )
    assert report.verdict == "unconfirmed"


def test_its_queue_is_labelled(harness, server, tune):
    job = evalkit.label(
        harness.folder / "queue.csv", use=tune, backends={"a": server.url}, limit=50
    )
    assert job.exit_code == 0


@pytest.mark.parametrize(("rows", "exit_code"), [(100, 0), (7000, 3)])
def test_another_concurrency_passes_only_on_the_whole_queue(server, tune, rows, exit_code):
    server.mock.calls.clear()
    texts = [f"item {n} waits" for n in range(rows)]
    job = evalkit.label(texts, use=tune, backends={"a": server.url}, concurrency=32)
    assert job.exit_code == exit_code
    assert len(server.mock.calls) < 1400


@pytest.mark.parametrize(("every", "verdict"), [(None, "pass"), (50, "fail")])
def test_its_gate_allows_no_change(harness, server, tune, every, verdict):
    if every:
        server.upgrade(lambda number: number % every == 0)
    run = evalkit.run(use=tune, backends={"a": server.url}, output=harness.folder / "again")
    gate = evalkit.gate(tune, run)
    assert gate.verdict == verdict
    assert gate.to_dict()["rules"]["tolerance"] == 0
    assert evalkit.make_report(tune, run, history=True).render("html")
