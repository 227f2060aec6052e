"""Answers that open with a thinking block."""

import pytest

from evalkit.task.answers import AFTER_THINKING
from evalkit.task.schema import unfenced
from tests.label.test_confidence import confidences
from tests.support.helpers import labelled
from tests.support.logprobs import answer_with, entries_of
from tests.support.shaped import text_for

EMPTY = "<think>\n\n</think>\n\n{}"


def wrapping(form):
    return lambda call: call.answer(form.format(text_for(call.body)))


@pytest.mark.parametrize(
    ("form", "shape"),
    [
        (EMPTY, "default"),
        (EMPTY, "packed-3"),
        (EMPTY, "letter"),
        ('<think>{{"label": "neutral"}}?</think>```json\n{}\n```', "default"),
        ("Let me see.\n</think>\n{}", "default"),
        ("<reasoning>Hm.</reasoning>{}", "default"),
        ("[THINK]Hm.[/THINK]{}", "default"),
    ],
)
def test_a_job_reads_the_json_after_it(harness, label_jobs, form, shape):
    result = label_jobs.label(harness.mock(wrapping(form)), variants=[shape])
    assert label_jobs.is_right()
    assert ("one answer only" in str(result.to_dict()["warnings"])) == ("```" in form)


def test_the_schema_is_still_validated(harness, label_jobs):
    server = harness.mock(lambda call: call.answer(EMPTY.format(labelled("unheard of"))))
    assert set(label_jobs.label(server, 2).to_pandas()["outcome"]) == {"schema_violation"}


@pytest.mark.parametrize(
    "text",
    ['<think>{"label": "a"}', '<think>{"label": "a"}</think>\n', ' {"why": "</think> {}"}'],
)
def test_nothing_else_is_taken_for_the_answer(text):
    assert unfenced(text) == text


def test_the_confidence_is_that_of_the_answer(harness, label_jobs):
    entries = entries_of(f"<think>{labelled('neutral')}</think>", [0.9])
    entries += entries_of(labelled("neutral"), [0.7])
    label_jobs.label(harness.mock(lambda call: answer_with(call, entries)), 2, confidence=True)
    assert confidences(label_jobs) == pytest.approx([0.7, 0.7])


def test_a_race_repairs_nothing_and_names_the_block(harness):
    report = harness.report(harness.mock(wrapping(EMPTY)), preflight=True)
    assert report["conditions"][0]["valid"] == 0
    assert AFTER_THINKING in str(report)
    assert "reads the JSON after a thinking block" in str(report)
    assert "an empty <think> block" in str(report)
