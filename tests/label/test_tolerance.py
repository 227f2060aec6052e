"""`label --tolerance`: the job finds the fastest way that keeps its labels."""

import json
import random
import re
from statistics import fmean

import pytest

import evalkit
from benchmarks import job_bound
from evalkit import clock
from tests.support.helpers import LABELS, SCHEMA
from tests.support.model import Model, by_number


def short_answers_change(share):
    """Every request but the task's own changes the labels of a share of the rows."""

    def label_of(asked):
        is_changed = asked.is_short and random.Random(asked.number).random() < share
        return LABELS[(asked.number + is_changed) % 3]

    return label_of


def changed(label_jobs):
    given = label_jobs.column("predicted_label")
    return fmean(label != LABELS[(100 + n) % 3] for n, label in enumerate(given))


@pytest.fixture
def no_student(monkeypatch):
    monkeypatch.setattr("evalkit.verbs.label.trials._takes_a_student", lambda _: False)


def test_without_a_tolerance_the_request_is_the_tasks_own_and_a_long_job_names_the_flag(
    harness, label_jobs
):
    model = Model(harness, honours_stop=True)
    result = label_jobs.label(model, 320)
    assert not any("stop" in call.body for call in model.calls)
    assert label_jobs.column("predicted_rationale")[0].startswith("because")
    assert "With --tolerance 5%, shorter answers might save up to" in " ".join(str(result).split())
    label_jobs.output = label_jobs.folder / "short.csv"
    assert "might save" not in " ".join(str(label_jobs.label(model, 20)).split())


def test_no_saving_is_guessed_where_answers_come_in_one_piece(harness, label_jobs):
    server = harness.mock(lambda call: call.answer(wait=1, write=0))
    summary = " ".join(str(label_jobs.label(server, 70, concurrency=1)).split())
    assert "or a student might save time" in summary and "up to" not in summary


def test_a_tolerance_of_zero_only_stops_the_tasks_own_request_early(harness, label_jobs):
    model = Model(harness, short_answers_change(1), honours_stop=True)
    summary = label_jobs.label(model, 400, tolerance=0).to_dict()
    assert (summary["variant"], summary["changed_at_most"]) == ("stop-early", 0)
    assert (summary["check"]["basis"], summary["no_longer_given"]) == (
        "construction",
        ["rationale"],
    )
    assert (changed(label_jobs), summary["reused"]) == (0, 0)
    sent = [call.body for call in model.calls if not call.canary]
    assert all(body["response_format"]["json_schema"]["schema"] == SCHEMA for body in sent[2:])


def test_a_server_that_ignores_stop_gets_the_whole_request(harness, label_jobs):
    summary = label_jobs.label(Model(harness), 30, tolerance=0).to_dict()
    assert (summary["variant"], summary["changed_at_most"]) == ("default", 0)
    assert summary["tried"][0]["reason"] == "the server ignores stop sequences"
    assert "predicted_rationale" in label_jobs.rows()[0]


@pytest.mark.usefixtures("no_student")
def test_it_switches_to_a_confirmed_shape_and_keeps_the_baselines_answers(harness, label_jobs):
    model = Model(harness, short_answers_change(0.01))
    result = label_jobs.label(model, 2000, tolerance=0.05)
    summary = result.to_dict()
    assert summary["variant"] != "default"
    assert 0 < changed(label_jobs) <= summary["changed_at_most"] < 0.05
    assert str(result).strip().endswith("labels differ, with 95% confidence.")
    in_full = [call for call in model.calls if "rationale" in json.dumps(call.body)]
    numbers = {int(n) for call in in_full for n in re.findall(r"item (\d{3,})", call.prompt)}
    labels = label_jobs.column("predicted_label")
    assert 120 <= len(numbers) < 1200
    assert all(labels[number - 100] == LABELS[number % 3] for number in numbers)
    assert summary["reused"] == 0


@pytest.mark.usefixtures("no_student")
def test_shapes_that_change_a_fifth_cost_a_twentieth_at_most(harness, label_jobs):
    times = []
    for settings in ({}, {"tolerance": 0.05}):
        began, label_jobs.output = clock.now(), label_jobs.folder / f"out{len(times)}.csv"
        result = label_jobs.label(Model(harness, short_answers_change(0.2)), 1500, **settings)
        times.append(clock.now() - began)
    summary = result.to_dict()
    assert (summary["variant"], summary["changed_at_most"], changed(label_jobs)) == (
        "default",
        0,
        0,
    )
    assert any(tried["changed"] for tried in summary["tried"])
    assert times[1] < 1.05 * times[0]


@pytest.mark.usefixtures("no_student", "trusted_model")
def test_a_job_that_stops_at_its_cap_resumes_without_asking_twice(harness, label_jobs):
    model = Model(harness, short_answers_change(0.01))
    backend = model.backend | {"price_per_million": {"input": 100, "output": 100}}
    queue = label_jobs.queue(1500)
    for cap in (2, 4, 10):
        with pytest.raises(evalkit.EvalkitError, match="max-cost"):
            label_jobs.label(backend, queue, tolerance=0.05, max_cost=cap, resume=True)
        assert len(model.calls) * 0.012 <= cap
    summary = label_jobs.label(backend, queue, tolerance=0.05, max_cost=100, resume=True).to_dict()
    assert summary["variant"] != "default"
    assert changed(label_jobs) <= summary["changed_at_most"] < 0.05
    assert len(model.calls) < 1500 + summary["check"]["rows"] + 150
    model.calls.clear()
    again = label_jobs.label(backend, queue, tolerance=0.05, max_cost=100, resume=True).to_dict()
    assert (model.calls, again["changed_at_most"]) == ([], summary["changed_at_most"])


@pytest.mark.usefixtures("no_student", "trusted_model")
def test_a_file_that_has_grown_keeps_its_labels_and_costs_few_requests(harness, label_jobs):
    model = Model(harness, short_answers_change(0.005))
    label_jobs.label(model, 1500, tolerance=0.05)
    before = label_jobs.column("predicted_label")
    model.calls.clear()
    summary = label_jobs.label(model, 1560, tolerance=0.05, resume=True).to_dict()
    assert label_jobs.column("predicted_label")[:1500] == before
    assert len(model.calls) < 120
    assert changed(label_jobs) <= summary["changed_at_most"] < 0.05


@pytest.mark.usefixtures("trusted_model")
def test_answers_from_before_the_flag_was_added_are_kept(harness, label_jobs):
    model, queue = Model(harness, honours_stop=True), label_jobs.queue(50)
    label_jobs.label(model, queue, limit=30)
    model.calls.clear()
    summary = label_jobs.label(model, queue, tolerance=0, resume=True).to_dict()
    assert (sorted(model.rows_asked), summary["reused"]) == ([*range(130, 150)], 30)
    assert label_jobs.is_right(50)


def test_a_retrained_model_is_noticed_in_the_answers_of_a_shape(harness, label_jobs):
    model, queue = Model(harness, honours_stop=True), label_jobs.queue(80)
    label_jobs.label(model, queue, tolerance=0, limit=60)
    model.label_of = lambda asked: LABELS[(asked.number + 1) % 3]
    with pytest.raises(evalkit.InputError, match="the model has changed"):
        label_jobs.label(model, queue, tolerance=0, resume=True)


def test_a_student_takes_what_is_left_of_the_tolerance(harness, label_jobs):
    words = ("splendid great", "awful broken", "plain usual")
    texts = [f"item {n} is {words[n % 3]}" for n in range(100, 2100)]
    model = Model(harness, by_number, honours_stop=True)
    summary = label_jobs.label(model, texts, tolerance=0.05, concurrency=1).to_dict()
    assert summary["cascade"]["first_stage_rows"] > 500
    assert changed(label_jobs) <= summary["changed_at_most"] <= 0.05
    assert set(label_jobs.column("labelled_by")) == {"a", "student"}


def test_a_property_that_the_user_needs_is_dropped_only_for_a_named_shape(harness, label_jobs):
    properties = SCHEMA["properties"] | {"summary": {"type": "string"}}
    panel = harness.panel(schema=SCHEMA | {"properties": properties})
    model = Model(harness, honours_stop=True)
    result = label_jobs.label(model, 30, panel=panel, tolerance=0.05)
    assert "predicted_summary" in label_jobs.rows()[0]
    assert "would have no summary" in result.to_dict()["notes"][0]
    label_jobs.output = label_jobs.folder / "named.csv"
    named = label_jobs.label(model, 30, panel=panel, tolerance=0, variants=["stop-early"])
    assert named.to_dict()["no_longer_given"] == ["rationale", "summary"]


def test_a_tolerance_that_keeps_nothing_is_refused(harness, label_jobs):
    with pytest.raises(evalkit.InputError, match="would keep no label"):
        label_jobs.label(Model(harness), tolerance=1)


def test_the_bound_holds_where_every_shape_is_just_over_the_tolerance():
    jobs = job_bound.simulate((0.06, 0.06, 0.06), True, 40)
    assert sum(job.changed > job.bound for job in jobs) <= 2
