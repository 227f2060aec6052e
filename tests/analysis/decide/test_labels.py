"""A recommendation that knows the labels."""

import random

import pytest

import evalkit
from evalkit.analysis.decide.labels import LabelJudge
from evalkit.analysis.scoring.columns import Column
from evalkit.record.conditions import Condition, Load
from evalkit.task.fields import Field
from tests.support.helpers import LABELS, SCHEMA, codes, findings
from tests.support.stored import answer, right


def wrong_on(numbers, seconds):
    def script(asked):
        return answer(LABELS[(asked.number + (asked.number in numbers)) % 3], seconds=seconds)

    return script


def test_a_fast_but_inaccurate_backend_is_chosen_only_if_that_is_tolerated(shelf, cli):
    run = shelf.run(wrong_on(range(12), 0.2), wrong_on(range(49), 0.1), panel=shelf.panel(100))
    choice = cli("report", run, "--json").json()["recommendation"]
    assert choice["backend"] == "a"
    assert choice["ruled_out"][0]["reason"].startswith("51% accurate, against 88% for a")
    lenient = cli("report", run, "--json", "--tolerance", "50%").json()
    assert lenient["recommendation"]["backend"] == "b"
    assert "label for 37 of 100 items" in findings(lenient, "labels_differ")[0]["message"]
    floor = cli("report", run, "--json", "--tolerance", "50%", "--min-accuracy", "80%").json()
    assert floor["recommendation"]["backend"] == "a"


def test_a_panel_that_cannot_tell_says_how_many_items_would(shelf):
    report = shelf.report(right, wrong_on({1, 2}, 0.1), panel=shelf.panel(24))
    assert report["recommendation"]["backend"] == "b"
    assert "About 50 items would tell" in findings(report, "panel_too_small")[0]["message"]
    assert not codes(shelf.report(right, wrong_on((), 0.1))) & {"panel_too_small", "labels_differ"}


@pytest.mark.parametrize(("changed", "winner"), [(0, "b"), (2, "b"), (20, "a")])
@pytest.mark.parametrize("repeats", [1, 3])
def test_without_references_the_baselines_labels_are_kept(
    shelf, tmp_path, changed, winner, repeats
):
    (tmp_path / "rows.csv").write_text("text\n" + "\n".join(f"item {n}" for n in range(60)))
    panel = evalkit.freeze(tmp_path / "rows.csv", tmp_path / "p", text="text", schema=SCHEMA)
    report = shelf.report(
        wrong_on((), 0.2), wrong_on(range(changed), 0.1), panel=panel, repeats=repeats
    )
    assert report["recommendation"]["backend"] == winner


@pytest.mark.parametrize(("items", "rivals"), [(60, 2), (200, 2), (100, 8)])
def test_equally_accurate_backends_are_seldom_ruled_out(items, rivals):
    draw, alarms = random.Random(1).random, 0
    conditions = [Condition(str(n), "default", Load(1)) for n in range(rivals)]
    for _ in range(400):
        columns = {
            one: [
                Column(Field("label"), [["ab"[draw() < 0.2] for _ in range(items)]], ["a"] * items)
            ]
            for one in conditions
        }
        alarms += bool(
            LabelJudge(columns, conditions[0], 0.05).objections(conditions)[conditions[0]]
        )
    assert alarms / 400 < 0.05


def test_of_tied_loads_the_lightest_is_chosen(shelf):
    def saturated(asked):
        return answer(
            asked.reference, seconds={1: 0.2, 4: 0.2, 8: 0.39, 16: 0.775}[asked.concurrency]
        )

    choice = shelf.report(saturated, concurrency=[1, 4, 8, 16], panel=shelf.panel(48))[
        "recommendation"
    ]
    assert choice["concurrency"] == 4


def test_a_model_that_gives_everything_one_label_is_named(shelf):
    report = shelf.report(right, lambda _: "neutral", panel=shelf.panel(30))
    assert [one["message"] for one in findings(report, "one_label")] == [
        "b labels 100% of items neutral."
    ]


def test_python_has_each_labels_results_and_each_items_text(shelf):
    run = evalkit.load_run(shelf.run(wrong_on({0, 3}, 0.1)))
    labels = run.labels.set_index("label")
    assert labels.loc["positive", "recall"] == 0.5
    assert labels.loc["negative", "precision"] == pytest.approx(4 / 6)
    assert run.responses["item_text"][3] == "item 3 is here"


def test_labels_are_still_held_to_something_where_the_first_backend_failed(lab, tmp_path):
    (tmp_path / "rows.csv").write_text("text\n" + "\n".join(f"item {n}" for n in range(30)))
    panel = evalkit.freeze(tmp_path / "rows.csv", tmp_path / "p", text="text", schema=SCHEMA)
    quick = lab.simulator(label_seed=1, first_token_s=0.01)
    backends = {
        "gone": {"url": lab.mock(engine="vllm").url, "model": "gone"},
        "a": lab.simulator().backend,
        "b": quick.backend,
    }
    assert (
        lab.report(backends=backends, panel=panel, preflight=True)["recommendation"]["backend"]
        == "a"
    )


def test_of_two_that_tie_at_one_load_the_more_accurate_is_chosen(shelf):
    report = shelf.report(wrong_on((), 0.2), wrong_on({1, 2, 3}, 0.195), panel=shelf.panel(48))
    assert report["recommendation"]["backend"] == "a"
