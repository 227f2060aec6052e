"""`report --history`: the order of the runs, and the first at which something moved."""

import csv
import io
import json
import shutil

import pytest
from pytest import approx

import evalkit
from tests.promises.pinned import FIXTURES
from tests.support.shaped import answer_correctly
from tests.support.stored import Scripted, answer, failure, weekly


def at(seconds=0.2, changed=0, failed=0, **identity):
    def script(asked):
        if asked.number < failed:
            return failure()
        label = "neutral" if asked.number < changed else asked.reference
        return answer(label, seconds=seconds * (1 + asked.round / 200))

    return Scripted(script, identity={"version": "1"} | identity)


def history(runs, **limits):
    return evalkit.make_report(*runs, history=True, **limits).to_dict()


def test_runs_are_sorted_by_time_and_each_is_gated_against_the_first(fake_runs):
    q8, q4 = {"quantization": "Q8_0"}, {"quantization": "Q4_0"}
    runs = weekly(fake_runs, [at(**q8), at(**q8), at(0.1, 30, **q4), at(0.1, 30, **q4), at(**q8)])
    found = history(runs[::-1])
    entries = found["history"]
    assert [entry["run"] for entry in entries] == [run.name for run in runs]
    assert [entry["verdict"] for entry in entries] == [None, "pass", "fail", "fail", "pass"]
    assert [entry["changed_items"] for entry in entries] == [None, 0, 20, 20, 0]
    assert [entry["valid_per_s"] for entry in entries] == approx([5, 5, 10, 10, 5], rel=0.02)
    assert [entry["moved"] for entry in entries[2:]] == [
        ["labels", "faster", "server"],
        ["labels", "faster"],
        ["server"],
    ]
    assert entries[2]["differences"] == ["a: quantization Q8_0 → Q4_0"]
    assert found["first_moved"] == "week-3"
    assert found["opening"]["headline"].startswith("First change at week-3: labels changed")
    for run, entry in zip(runs[1:], entries[1:], strict=True):
        assert entry["reason"] == evalkit.gate(runs[0], run).to_dict()["reason"]


@pytest.mark.parametrize(
    ("script", "moved"),
    [
        (at(0.21), []),
        (at(0.3), ["slower"]),
        (at(failed=20), ["labels", "validity"]),
        (at(version="2"), ["server"]),
    ],
)
def test_what_counts_as_a_move(fake_runs, script, moved):
    found = history(weekly(fake_runs, [at(), at(), script]))
    assert [move for move in found["history"][2]["moved"] if move != "faster"] == moved
    assert found["first_moved"] == ("week-3" if moved else None)


def test_undecided_runs_are_not_called_unchanged(fake_runs):
    found = history(weekly(fake_runs, [at(), at()], items=12))
    assert found["opening"]["tone"] == "unsure"
    assert "not every run rules one out" in found["opening"]["headline"]
    assert (
        history(weekly(fake_runs, [at(), at()], items=12), tolerance=0.3)["opening"]["tone"]
        == "good"
    )


def test_a_run_without_a_pass_has_no_figures(fake_runs):
    runs = weekly(fake_runs, [at(), at(), at()])
    for path in (runs[1] / "passes").iterdir():
        path.unlink()
    report = evalkit.make_report(*runs, history=True)
    rows = list(csv.DictReader(io.StringIO(report.render("csv"))))
    assert [row["verdict"] for row in rows] == ["", "inconclusive", "pass"]
    assert [row["variant"] for row in rows] == ["default", "", "default"]
    assert (rows[1]["changed"], rows[1]["valid_per_s"], rows[1]["valid_share"]) == ("", "", "")
    assert "did not finish" in report.render("html")


def test_a_long_history_fits_a_screen_and_shows_where_it_turned(fake_runs):
    runs = weekly(fake_runs, [at(changed=30 * (n >= 17)) for n in range(30)], repeats=2)
    report = evalkit.make_report(*runs, history=True)
    assert len(str(report).splitlines()) < 25
    assert "week-18 " in str(report).partition("Runs\nrun")[2]
    assert report.render(full=True).count("\nweek-") == 30


def test_a_simulated_run_is_named_in_every_chart(fake_runs, tmp_path):
    report = evalkit.make_report(*weekly(fake_runs, [at(), at(simulated=True)]), history=True)
    charts = [path for path in report.save_charts(tmp_path / "charts") if path.suffix == ".svg"]
    assert len(charts) == 2 and all("SIMULATED" in path.read_text() for path in charts)


def test_what_is_no_history_is_refused(fake_runs, cli):
    first, second = weekly(fake_runs, [at(), at()])
    for arguments, message in [
        ([first], "two runs or more"),
        ([first, first], "named twice"),
        ([first, second, "--queue", 10], "only limit is --tolerance"),
        ([first, second, fake_runs.run(at())], "does not fit this history"),
    ]:
        refused = cli("report", *arguments, "--history")
        assert refused.code == 2 and message in refused.err


def test_a_tune_of_release_2_starts_a_history(harness, cli):
    tune, server = FIXTURES / "v2" / "tune-run", harness.mock(answer_correctly, engine="vllm")
    for name in ("one", "two"):
        cli("run", "--use", tune, "--backend", server.url, "-o", name)
    entries = cli("report", "one", "two", tune, "--history", "--json").json()["history"]
    assert [(entry["run"], entry["verdict"]) for entry in entries] == [
        ("tune-run", None),
        ("one", "pass"),
        ("two", "pass"),
    ]
    assert entries[1]["speed_ratio"] == approx(1, abs=0.05)


@pytest.mark.parametrize(("last", "repeats"), [(at(2), 1), (at(failed=90), 3)])
def test_a_rate_that_is_far_off_is_never_called_steady(fake_runs, last, repeats):
    opening = json.dumps(history(weekly(fake_runs, [at(), last], repeats=repeats))["opening"])
    assert "Nothing has changed" not in opening and "within 10%" not in opening


def test_the_speed_of_every_setup_is_followed(fake_runs):
    race = {"panel": fake_runs.panel(90), "repeats": 3}
    found = history([fake_runs.run(at(0.1), at(seconds), **race) for seconds in (0.3, 2)])
    assert found["history"][1]["moved"] == ["slower"]
    assert "b at concurrency 1 has 0.150 times" in found["opening"]["points"][2]["text"]


def test_a_server_that_changed_is_named_though_its_run_has_no_pass(fake_runs):
    runs = weekly(fake_runs, [at(), at(model="other")])
    shutil.rmtree(runs[1] / "passes")
    assert history(runs)["history"][1]["differences"] == ["a: model m → other"]
