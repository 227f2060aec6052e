"""`run --confidence`: what it costs, and how many errors it points to."""

import random
import re
from itertools import repeat

import pytest
from sklearn.metrics import roc_auc_score

import evalkit
from evalkit.verbs.race.confidence import area_under_roc, errors_found
from tests.support.helpers import LABELS, findings, labelled, number_of
from tests.support.logprobs import answer_with, entries_of
from tests.support.shaped import answer_correctly


def wrong_on(errors, confidence_of):
    """A model that is wrong on its first items, and takes a quarter longer with a confidence."""

    async def script(call):
        if call.canary:
            return await call.answer()
        number = int(re.search(r"item (\d+)", call.prompt)[1])
        text = labelled(LABELS[(number + (1 if number < errors else 0)) % 3])
        entries = entries_of(text, repeat(confidence_of(number)))
        return await answer_with(call, entries, wait=0.125 if "logprobs" in call.body else 0.1)

    return script


def raced(harness, script, **settings):
    settings = {"panel": harness.panel(100), "confidence": True, "repeats": 2} | settings
    return harness.run(harness.mock(script), **settings)


def test_a_race_gives_its_cost_its_area_and_the_errors_that_a_review_finds(harness):
    # Ten of the twenty errors are the least sure, and the others are the surest.
    run = raced(harness, wrong_on(20, lambda n: 0.99 if 10 <= n < 20 else 0.5 + n / 1000))
    plain, asked = run.report().to_dict()["conditions"]
    found = asked["confidence"]
    assert (plain["confidence"], asked["variant"]) == (None, "confidence")
    assert found["speed_ratio"] == pytest.approx(0.8)
    assert (found["items"], found["errors"], found["roc_auc"]) == (100, 20, 0.5)
    assert [review["errors"] for review in found["reviews"][:3]] == pytest.approx([5, 10, 10])
    assert "no better than chance" in " ".join(str(run.report()).split())
    assert sorted(run.responses["confidence"].dropna())[:2] == [0.5, 0.5]


def test_a_useful_confidence_is_not_doubted_and_has_a_chart(harness, cli):
    run = raced(harness, wrong_on(20, lambda n: 0.5 + n / 1000))
    text = " ".join(str(run.report()).split())
    assert all(cell in text for cell in ("5 (25%)", "10 (50%)"))
    assert "no better than chance" not in text
    assert (
        "Errors found by reviewing the least sure" in cli("report", run.path, "--format=html").out
    )


def test_errors_without_a_confidence_count_as_the_least_sure(harness):
    async def script(call):
        usual = wrong_on(40, lambda n: 0.5 + n / 1000)
        call.body["logprobs"] = "logprobs" in call.body and number_of(call) >= 36
        await usual(call)

    found = raced(harness, script).report().to_dict()["conditions"][1]["confidence"]
    assert (found["missing"], found["errors"], found["reviews"][1]["errors"]) == (36, 40, 10)


def test_one_error_is_too_few_to_tell(harness):
    assert "too few errors" in str(raced(harness, wrong_on(1, lambda n: 0.5 + n / 1000)).report())


def test_without_a_wrong_answer_its_use_is_not_measured(harness):
    report = raced(harness, wrong_on(0, lambda n: 0.9)).report()
    found = report.to_dict()["conditions"][1]["confidence"]
    assert (found["roc_auc"], found["better_than_chance"], found["reviews"]) == (None, None, [])
    assert "no answer is wrong" in str(report)


def test_a_task_that_has_the_key_is_also_raced_without_it(harness):
    panel = harness.panel(task="confidence = true")
    run = raced(harness, wrong_on(2, lambda n: 0.9), panel=panel, variants=["label-only"])
    conditions = run.report().to_dict()["conditions"]
    assert {c["variant"]: bool(c["confidence"]) for c in conditions} == {
        "default": True,
        "no-confidence": False,
        "label-only": True,
        "label-only+no-confidence": False,
    }
    assert conditions[0]["confidence"]["speed_ratio"] == pytest.approx(0.8)


def test_a_backend_that_gives_none_is_not_raced(harness):
    lacking, good = harness.mock(answer_correctly), harness.mock(wrong_on(2, lambda n: 0.9))
    with pytest.raises(evalkit.EvalkitError, match="it gives no log-probabilities"):
        harness.run(lacking, confidence=True, preflight=True)
    report = harness.report(lacking, good, confidence=True, preflight=True)
    assert {condition["backend"] for condition in report["conditions"]} == {"b"}
    assert "no log-probabilities" in findings(report, "unusable")[0]["message"]


def test_the_area_is_scikit_learns_and_its_interval_covers_the_truth():
    draw, covered = random.Random(0), 0
    for trial in range(400):
        right, wrong = ([draw.gauss(mean, 1) for _ in range(n)] for mean, n in ((1, 60), (0, 15)))
        low, high = area_under_roc(right, wrong)[1]
        covered += low <= 0.7602 <= high  # the normal distribution at 1 / sqrt(2)
        if trial < 20:
            right, wrong = [*map(round, right)], [*map(round, wrong)]
            theirs = roc_auc_score([1] * 60 + [0] * 15, right + wrong)
            assert area_under_roc(right, wrong)[0] == pytest.approx(theirs)
    assert 0.93 < covered / 400 < 0.995


def test_a_perfect_area_on_few_items_has_a_wide_interval():
    area, (low, high) = area_under_roc([0.9, 0.8], [0.1])
    assert (area, low < 0.5, high) == (1, True, 1)
    assert area_under_roc([0.1], [0.9, 0.8])[1] == pytest.approx((0, 1 - low))


def test_equal_confidences_find_errors_at_the_rate_of_chance():
    assert errors_found([1.0] * 90, [1.0] * 10, [0.05, 0.2]) == pytest.approx([0.5, 2])
