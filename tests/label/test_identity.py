"""A model that was trained again under the same name is noticed, and an unchanged one is not."""

import asyncio
import json
import random

import pytest

import evalkit
from benchmarks.model_check import alarms
from evalkit import clock
from tests.support.helpers import LABELS
from tests.support.model import Model, by_number


def retrained(asked):
    """A third of the rows, in every label, get the next one."""
    return LABELS[(asked.number + (random.Random(asked.number).random() < 0.335)) % 3]


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def after(model, requests, act):
    """Do something when the model gets so many requests. It may return that it dealt with one."""
    model.before_answering = lambda call: len(model.calls) == requests and act()


def retrain(model):
    model.label_of = retrained


def repeats(model):
    return len(model.rows_asked) - len(set(model.rows_asked))


def tuned(label_jobs, model, queue, **settings):
    usual = {"panel": label_jobs.panel, "concurrency": 8, "variants": ["label-only"], "quiet": True}
    output = label_jobs.folder / "tune"
    evalkit.tune(rows=queue, backends={"a": model.backend}, output=output, **usual | settings)
    return output


@pytest.mark.parametrize("shape", ["label-only", "packed-4"])
def test_a_model_that_was_retrained_after_the_tune_is_refused(harness, label_jobs, shape):
    model, queue = Model(harness, engine="llamacpp"), label_jobs.queue(1500)
    use = tuned(label_jobs, model, queue, variants=[shape])
    retrain(model)
    model.calls.clear()
    with pytest.raises(evalkit.InputError, match="not have the model that the run measured"):
        label_jobs.label(model, queue, use=use)
    assert (len(model.calls) <= 25, label_jobs.output.exists()) == (True, False)


def test_a_swap_at_a_restart_stops_the_job_and_leaves_none_of_its_labels(harness, label_jobs):
    model, queue, down_until = Model(harness), label_jobs.queue(1200), []

    def restart(call):
        if len(model.calls) == 400:
            down_until.append(clock.now() + 8)
            retrain(model)
        if is_down := bool(down_until) and clock.now() < down_until[0]:
            call.hang_up()
        return is_down

    model.before_answering = restart
    with pytest.raises(evalkit.EvalkitError, match=r"the model has changed: \d+ of") as stop:
        label_jobs.label(model, queue)
    assert (stop.value.exit_code, len(set(model.rows_asked)) < 450) == (4, True)
    model.label_of = by_number
    label_jobs.label(model, queue, resume=True)
    assert label_jobs.is_right(1200)


def test_a_swap_without_an_outage_is_noticed_before_writing(harness, label_jobs):
    after(model := Model(harness), 200, lambda: retrain(model))
    with pytest.raises(evalkit.EvalkitError, match="Deleted 600 answers that arrived after"):
        label_jobs.label(model, 600)
    assert not label_jobs.output.exists()


@pytest.mark.parametrize("limit", [20, 300])
def test_a_resume_with_a_retrained_model_is_refused_and_loses_nothing(harness, label_jobs, limit):
    model, queue = Model(harness), label_jobs.queue(600)
    label_jobs.label(model, queue, limit=limit)
    retrain(model)
    with pytest.raises(evalkit.InputError, match="labels would be of two models"):
        label_jobs.label(model, queue, resume=True)
    model.label_of = by_number
    assert label_jobs.label(model, queue, resume=True).to_dict()["reused"] == limit


def test_a_shared_journal_keeps_the_answers_of_each_model_apart(harness, label_jobs):
    model, queue = Model(harness), label_jobs.queue(200)

    def reused(name):
        paths = {"journal": harness.folder / "all.journal", "output": harness.folder / name}
        return label_jobs.label(model, queue, **paths).to_dict()["reused"]

    assert [reused("a.csv"), reused("b.csv")] == [0, 200]
    retrain(model)
    assert [reused("c.csv"), reused("d.csv")] == [0, 200]
    model.label_of = by_number
    assert reused("e.csv") == 200


def cancel_the_job():
    for task in asyncio.all_tasks():
        if task.get_coro().__qualname__ in ("_Job.run", "_run_within_budget"):
            task.cancel()


def ollama_with_digest(model, digest):
    tags = json.loads(model.mock.routes["/api/tags"])
    for entry in tags["models"]:
        entry["digest"] = digest
    model.mock.routes["/api/tags"] = json.dumps(tags)


@pytest.mark.parametrize("engine", ["ollama", None])
def test_another_models_answers_before_a_ctrl_c_are_asked_again(harness, label_jobs, engine):
    model, queue = Model(harness, engine=engine, seconds=0.001), label_jobs.queue(500)

    def use(label_of, digest):
        model.label_of = label_of
        if engine:
            ollama_with_digest(model, digest)

    def swap_and_stop(call):
        {100: lambda: use(retrained, "b"), 340: cancel_the_job}.get(len(model.calls), int)()

    use(by_number, "a")
    model.before_answering = swap_and_stop
    with pytest.raises(asyncio.CancelledError):
        label_jobs.label(model, queue)
    use(by_number, "a")
    label_jobs.label(model, queue, resume=True)
    assert label_jobs.is_right(500)


@pytest.mark.parametrize(("engine", "cost"), [("ollama", 0), ("llamacpp", 20)])
def test_an_unchanged_model_costs_20_requests_a_check_and_none_with_a_digest(
    harness, label_jobs, engine, cost
):
    model, queue = Model(harness, engine=engine), label_jobs.queue(400)
    after(model, 200, cancel_the_job)
    with pytest.raises(asyncio.CancelledError):
        label_jobs.label(model, queue)
    label_jobs.label(model, queue, resume=True)
    assert 2 * cost <= repeats(model) <= 2 * cost + 4  # and those that were in flight
    model.calls.clear()
    label_jobs.label(model, queue, resume=True)
    assert len(model.calls) == cost


@pytest.mark.parametrize("seed", range(3))
def test_labels_that_differ_under_a_lighter_load_are_no_other_model(harness, label_jobs, seed):
    def by_load(asked):
        return LABELS[(asked.number + (asked.in_flight < 20 and asked.number % 10 < 3)) % 3]

    random.seed(seed)
    model = Model(harness, by_load)
    assert label_jobs.label(model, 600, concurrency=64).exit_code == 0


def test_labels_that_need_a_heavy_load_are_no_other_model_at_use_or_resume(harness, label_jobs):
    def by_load(asked):
        return LABELS[(asked.number + (asked.in_flight > 14 and asked.number % 2)) % 3]

    model, queue = Model(harness, by_load), label_jobs.queue(1500)
    use = tuned(label_jobs, model, queue, concurrency=48)
    for settings in ({}, {"resume": True}, {"resume": True, "concurrency": 4}):
        assert label_jobs.label(model, queue, use=use, verify=False, **settings).exit_code == 0


def test_a_swap_is_noticed_in_a_task_that_samples(harness, label_jobs):
    panel = harness.panel(task="temperature = 1")
    for number in range(4):
        after(model := Model(harness), 200, lambda: retrain(model))
        with pytest.raises(evalkit.EvalkitError, match="the model has changed"):
            label_jobs.label(model, 300, panel=panel, output=harness.folder / f"{number}.csv")


def test_a_fact_that_only_one_side_reports_is_no_difference(harness, label_jobs):
    model, queue = Model(harness, engine="llamacpp"), label_jobs.queue(40)
    whole = model.mock.routes["/v1/models"]
    model.mock.routes["/v1/models"] = whole.replace('"meta"', '"other"')
    label_jobs.label(model, queue, limit=20)
    model.mock.routes["/v1/models"] = whole
    assert label_jobs.label(model, queue, resume=True).to_dict()["reused"] == 20


def test_a_tune_is_not_resumed_on_a_retrained_model(harness, label_jobs):
    model, queue = Model(harness), label_jobs.queue(1500)
    after(model, 200, cancel_the_job)
    with pytest.raises(asyncio.CancelledError):
        tuned(label_jobs, model, queue)
    retrain(model)
    with pytest.raises(evalkit.EvalkitError, match="the model has changed"):
        tuned(label_jobs, model, queue, resume=True)


def test_a_race_drops_a_backend_that_comes_back_with_another_model(harness):
    model, down_until = Model(harness), []

    def restart(call):
        if len(model.calls) == 90:
            down_until.append(clock.now() + 30)
            retrain(model)
        if is_down := bool(down_until) and clock.now() < down_until[0]:
            call.hang_up()
        return is_down

    model.before_answering = restart
    report = harness.report(model, panel=harness.panel(60), repeats=3)
    assert (report["conditions"][0]["passes"], report["conditions"][0]["accuracy"]) == (1, 1)
    assert "The model has changed" in json.dumps(report["findings"])


def test_it_seldom_stops_a_noisy_server_and_mostly_a_retrained_one():
    stops, most_requests = alarms(noise=0.05, changed=0, jobs=400)
    assert (stops < 0.015, most_requests <= 25) == (True, True)
    assert alarms(noise=0, changed=0.335, jobs=100)[0] > 0.9
    assert alarms(noise=0, changed=0, jobs=10) == (0, 20)


@pytest.mark.parametrize("rows", [20, 80])  # without an earlier check of its noise, and with one
def test_a_new_model_that_is_itself_noisy_is_not_taken_for_the_old_one(harness, label_jobs, rows):
    model, draw = Model(harness), random.Random(1)
    label_jobs.label(model, queue := label_jobs.queue(rows))
    model.label_of = lambda _: draw.choice(LABELS)
    with pytest.raises(evalkit.InputError, match="the model has changed"):
        label_jobs.label(model, queue, resume=True)


def test_a_model_that_was_noisy_all_along_is_the_same_one(harness, label_jobs):
    draw = random.Random(1)
    model = Model(harness, lambda _: draw.choice(LABELS))
    label_jobs.label(model, queue := label_jobs.queue(80))
    assert label_jobs.label(model, queue, resume=True).to_dict()["reused"] == 80
