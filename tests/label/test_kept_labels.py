"""Labels that change are never reported as kept: under noise, for a rare label, or by load."""

import json
import random
from collections import Counter

import pytest

import evalkit
from benchmarks.file_check import simulated_check, with_a_wavering_label
from tests.support.helpers import LABELS, SCHEMA, write_panel
from tests.support.model import Model, by_number


def tune(label_jobs, model, queue, **settings):
    usual = {"panel": label_jobs.panel, "concurrency": 8, "variants": ["packed-4"], "quiet": True}
    output = label_jobs.folder / "tune"
    return evalkit.tune(
        rows=queue, backends={"a": model.backend}, output=output, **usual | settings
    )


def schema_with(**properties):
    every = SCHEMA["properties"] | properties
    return SCHEMA | {"properties": every, "required": list(every)}


def wavering(draw, is_steady):
    """On 30% of the rows it says positive or negative, 60 to 40, unless it `is_steady`."""

    def label_of(asked):
        if asked.number < 100 or asked.number % 10 >= 3:
            return by_number(asked)
        return "positive" if is_steady(asked) or draw.random() < 0.6 else "negative"

    return label_of


def test_a_shape_that_always_gives_a_noisy_rows_commoner_label_is_not_confirmed(
    harness, label_jobs
):
    model = Model(harness, wavering(random.Random(0), lambda asked: asked.is_packed))
    result = tune(label_jobs, model, label_jobs.queue(3000)).to_dict()
    packed = result["tried"][1]
    assert (result["verdict"], packed["standing"]) == ("baseline", "labels")
    assert packed["disagreement"] > 0.08


def test_a_job_stops_for_a_shift_that_noise_hides_and_shows_both(harness, label_jobs):
    model = Model(harness, wavering(random.Random(1), lambda asked: asked.is_short))
    run = harness.run(model, variants=["label-only"], panel=harness.panel(60)).path
    result = label_jobs.label(model, 3000, use=run)
    check = result.to_dict()["check"]
    assert (result.exit_code, label_jobs.output.exists()) == (1, False)
    assert check["shift"] == pytest.approx(0.12, abs=0.05)
    assert min(check["disagreement"], check["baseline_noise"]) > 0.05
    assert "differs from itself on" in " ".join(str(result).split())


def test_a_gate_and_a_race_do_not_pass_a_shift_that_noise_hides(fake_runs):
    draw = random.Random(2)

    def steady(asked):
        return "positive" if asked.number % 10 < 3 else asked.reference

    def noisy(asked):
        return "negative" if asked.number % 10 < 3 and draw.random() < 0.4 else steady(asked)

    race = {"panel": fake_runs.panel(300), "repeats": 3}
    gate = evalkit.gate(fake_runs.run(noisy, **race), fake_runs.run(steady, **race))
    check = gate.to_dict()["pairs"][0]["fields"]["label"]
    assert (gate.verdict, check["upper_bound"] > 0.12) == ("fail", True)
    assert "Before allowing for noise" in str(gate)


def with_fraud(asked):
    """One row in a hundred is fraud, which a pack never says."""
    is_fraud = asked.number % 100 == 57 and not asked.is_packed
    return "fraud" if is_fraud and asked.number >= 100 else by_number(asked)


@pytest.fixture
def fraud_panel(harness):
    schema = schema_with(label={"type": "string", "enum": [*LABELS, "fraud"]})
    return write_panel(harness.folder / "fraud", 60, schema=schema)


def test_a_tune_rejects_a_shape_that_loses_a_label_of_1_percent(harness, label_jobs, fraud_panel):
    model, queue = Model(harness, with_fraud), label_jobs.queue(4000)
    result = tune(label_jobs, model, queue, panel=fraud_panel).to_dict()
    assert result["verdict"] == "baseline"
    assert [lost["label"] for lost in result["tried"][1]["lost_labels"]] == ["fraud"]


def test_a_job_stops_before_it_loses_a_label_of_1_percent(harness, label_jobs, fraud_panel):
    model = Model(harness, with_fraud)
    run = harness.run(model, variants=["packed-4"], panel=fraud_panel).path
    result = label_jobs.label(model, 4000, use=run)
    assert (result.exit_code, "The label fraud is lost" in str(result)) == (1, True)


def test_a_tune_with_too_few_rows_for_a_rare_label_leaves_it_to_the_job(
    harness, label_jobs, fraud_panel
):
    model, queue = Model(harness), label_jobs.queue(300)
    assert (
        tune(label_jobs, model, queue, panel=fraud_panel, variants=["label-only"]).verdict
        == "confirmed"
    )
    check = label_jobs.label(model, queue, use=label_jobs.folder / "tune").to_dict()["check"]
    assert (check["basis"], check["verdict"], check["rows"]) == ("rows", "kept", 300)


def under_load(most):
    """A quarter of the queue's rows get another label where over so many requests are out."""

    def label_of(asked):
        is_moved = asked.in_flight > most and asked.number >= 100 and asked.number % 4 == 0
        return LABELS[(asked.number + is_moved) % 3]

    return label_of


def test_a_provisional_concurrency_is_checked(harness, label_jobs):
    model = Model(harness, under_load(1))
    run = harness.run(model, concurrency=[1, 4])
    assert run.report().to_dict()["recommendation"]["confirmed"] is False
    result = label_jobs.label(model, 1000, use=run.path)
    assert (result.exit_code, result.to_dict()["check"]["reference"]["concurrency"]) == (1, 1)


@pytest.mark.parametrize(("concurrency", "code"), [(64, 1), (200, 1), (16, 0)])
def test_another_concurrency_than_the_tunes_is_checked_under_its_whole_load(
    harness, label_jobs, concurrency, code
):
    model = Model(harness, under_load(max(0.75 * concurrency, 32)))
    queue = label_jobs.queue(1500)
    tune(label_jobs, model, queue, variants=[])
    result = label_jobs.label(model, queue, use=label_jobs.folder / "tune", concurrency=concurrency)
    assert (result.exit_code, result.to_dict()["check"]["basis"]) == (code, "rows")


def test_a_resume_at_another_concurrency_is_not_checked_by_the_earlier_answers(harness, label_jobs):
    model, use = Model(harness, under_load(32)), label_jobs.folder / "tune"
    tune(label_jobs, model, label_jobs.queue(700), variants=["label-only"])
    queue = label_jobs.queue(1500)
    assert label_jobs.label(model, queue, use=use).exit_code == 0
    assert label_jobs.label(model, queue, use=use, concurrency=64, resume=True).exit_code == 1


def test_a_label_that_a_server_gives_by_chance_is_seldom_called_lost():
    checks = [simulated_check(with_a_wavering_label(1500), seed)[0] for seed in range(20)]
    assert sum(found.verdict == "fail" for found in checks) <= 2


def test_a_concurrency_that_the_race_confirmed_is_not_called_the_baseline(harness, label_jobs):
    model = Model(harness)
    run = harness.run(model, concurrency=[1, 4], panel=harness.panel(60)).path
    result = label_jobs.label(model, use=run)
    assert result.to_dict()["check"]["basis"] == "confirmed_concurrency"
    assert "baseline itself" not in str(result)


def test_a_more_accurate_winner_is_not_called_the_baseline_and_keeps_its_own_labels(
    harness, label_jobs
):
    poor = Model(harness, lambda asked: LABELS[(asked.number + (asked.number % 5 < 2)) % 3])
    good = Model(harness, under_load(4))
    settings = {
        "use": harness.run(poor, good, panel=harness.panel(120)).path,
        "backends": {"b": good.backend},
    }
    result = label_jobs.label(good, **settings)
    assert result.to_dict()["check"]["basis"] == "chosen_for_accuracy"
    assert "chosen for its accuracy" in " ".join(str(result).split())
    busier = label_jobs.label(
        good, 500, concurrency=16, output=label_jobs.folder / "b.csv", **settings
    )
    assert busier.exit_code == 1


@pytest.mark.parametrize(
    ("more", "columns"),
    [
        (
            {"order_id": {"type": "string"}, "score": {"type": "number"}},
            ["label", "rationale", "order_id", "score"],
        ),
        ({"Reasoning": {"type": "string"}}, ["label"]),
    ],
)
def test_by_itself_a_tune_drops_only_an_explanation(harness, label_jobs, more, columns):
    model, queue = Model(harness), label_jobs.queue(600)
    panel = write_panel(harness.folder / "more", schema=schema_with(**more))
    result = tune(label_jobs, model, queue, panel=panel, variants=None)
    job = label_jobs.label(model, queue, use=label_jobs.folder / "tune")
    assert job.to_dict()["added_columns"] == [*(f"predicted_{name}" for name in columns), "outcome"]
    opening = json.dumps(result.to_dict()["opening"]["points"])
    assert (
        ("Its answers have no" in opening)
        == ("Its answers have no" in " ".join(str(job).split()))
        == (len(columns) == 1)
    )


@pytest.mark.parametrize("through_a_rerun", [False, True])
def test_a_job_labels_the_column_that_was_tuned_on(harness, label_jobs, through_a_rerun):
    model, queue, use = Model(harness), harness.folder / "two.csv", harness.folder / "tune"
    rows = [f"item {101 + n} waits,item {100 + n} waits" for n in range(600)]
    queue.write_text("\n".join(["text,message", *rows]))
    tune(label_jobs, model, queue, text="message")
    if through_a_rerun:
        rerun = {"backends": {"a": model.backend}, "repeats": 1, "quiet": True}
        use = evalkit.run(use=use, output=harness.folder / "again", **rerun).path
    label_jobs.label(model, queue, use=use)
    assert label_jobs.is_right(600)
    other = label_jobs.label(model, 30, use=use, output=harness.folder / "other.csv")
    assert Counter(other.to_dict()["labels"]["label"]) == Counter(LABELS * 10)
    assert "the tune read --text message" in other.to_dict()["warnings"][0]


@pytest.mark.parametrize(
    "names", [["label", "urgent", "topic"], ["topic", "label", "spam", "urgent"]]
)
def test_a_variant_with_its_fields_in_another_order_changes_no_row(harness, label_jobs, names):
    parts = {
        name: {"enum": [f"{name} {n}" for n in range(2)]} for name in ("topic", "urgent", "spam")
    }
    panel = write_panel(
        harness.folder / "fields", schema=schema_with(topic=parts["topic"], urgent=parts["urgent"])
    )
    parts["label"] = SCHEMA["properties"]["label"]
    reordered = SCHEMA | {"properties": {name: parts[name] for name in names}, "required": names}
    (harness.folder / "other.json").write_text(json.dumps(reordered))
    variants = {"other": {"schema": str(harness.folder / "other.json")}}
    result = tune(label_jobs, Model(harness), label_jobs.queue(600), panel=panel, variants=variants)
    found = result.to_dict()
    assert (found["verdict"], found["winner"]["changed"], found["changes"]) == ("confirmed", 0, [])
