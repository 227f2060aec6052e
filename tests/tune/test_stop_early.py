"""A tune tries `stop-early` first, and confirms it without a sample."""

import json

import evalkit
from tests.support.helpers import LABELS
from tests.support.model import Model


def tuned(harness, model, **settings):
    rows = [f"item {n} waits" for n in range(100, 3100)]
    usual = {"panel": harness.panel(), "output": harness.folder / "tune", "quiet": True}
    return evalkit.tune(rows=rows, backends={"a": model.backend}, concurrency=4, **usual | settings)


def changes_short_answers(asked):
    return LABELS[(asked.number + asked.is_short) % 3]


def test_it_is_confirmed_at_a_tolerance_of_zero_and_a_job_needs_no_check(harness):
    model = Model(harness, changes_short_answers, honours_stop=True)
    report = tuned(harness, model, tolerance=0)
    summary = report.to_dict()
    assert (summary["verdict"], summary["winner"]["variant"]) == ("confirmed", "stop-early")
    assert summary["winner"]["changed_at_most"] == 0
    assert summary["winner"]["speedup"] > 3
    assert "The same by construction" in str(report)
    model.calls.clear()
    rows = [f"item {n} is new" for n in range(5000, 5030)]
    use = harness.folder / "tune"
    job = evalkit.label(rows, use=use, backends={"a": model.backend}, quiet=True).to_dict()
    assert (job["check"]["basis"], job["changed_at_most"]) == ("construction", 0)
    assert all("stop" in call.body for call in model.calls)


def test_a_short_budget_confirms_it_before_any_other_shape_is_tried(harness):
    model = Model(harness, changes_short_answers, honours_stop=True, seconds=0.02)
    summary = tuned(harness, model, budget="3m", variants=["label-only", "stop-early"]).to_dict()
    assert (summary["verdict"], summary["winner"]["variant"]) == ("confirmed", "stop-early")


def test_it_stands_in_for_the_baseline_while_another_shape_is_confirmed(harness):
    model = Model(harness, honours_stop=True)
    summary = tuned(harness, model, variants=["stop-early", "packed-4"]).to_dict()
    assert (summary["verdict"], summary["winner"]["variant"]) == ("confirmed", "packed-4")
    assert summary["winner"]["rows"] >= 88
    bodies = [json.dumps(call.body) for call in model.calls]
    assert (
        sum("rationale" in body and '"stop"' not in body for body in bodies)
        < summary["winner"]["rows"]
    )
