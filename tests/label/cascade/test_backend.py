"""`label --cascade BACKEND`, and a cascade after `--use`."""

import sqlite3
from contextlib import closing
from itertools import repeat

import pytest

import evalkit
from tests.label.cascade.queues import changed, texts
from tests.label.sent import rows_in, times_sent
from tests.label.test_verification import changing, is_default, raced
from tests.support.helpers import LABELS, labelled
from tests.support.logprobs import answer_with, entries_of
from tests.support.shaped import answer_correctly, text_for

pytestmark = pytest.mark.usefixtures("trusted_model")


async def cheap(call):
    """It is unsure of a fifth of the rows, and wrong on those. It fails every hundredth."""
    text, rows = text_for(call.body), rows_in(call)
    if len(rows) == 1 and rows[0] % 100 == 1:
        text = "no"
    elif len(rows) == 1 and rows[0] % 5 == 0:
        right = LABELS[(100 + rows[0]) % 3]
        text = text.replace(right, LABELS[LABELS.index(right) - 1])
    shares = [0.6 if row % 5 == 0 else 0.9 for row in rows] or repeat(0.9)
    await answer_with(call, entries_of(text, shares), wait=0.05)


def label(label_jobs, model, first, rows=1000, **settings):
    backends = {"cheap": first.backend, "a": model.backend}
    return label_jobs.label(model, texts(rows), backends=backends, cascade="cheap", **settings)


def test_the_cheaper_model_labels_what_it_is_sure_of(harness, label_jobs):
    model, first = harness.mock(answer_correctly), harness.mock(cheap)
    result = label(label_jobs, model, first)
    rows, summary = label_jobs.rows(), result.to_dict()
    assert (result.exit_code, changed(rows) < 0.05, "confidence" in rows[0]) == (0, True, False)
    by_the_model = {int(row["n"]) for row in rows if row["labelled_by"] == "a"}
    assert times_sent(model) == dict.fromkeys(by_the_model, 1)
    assert {*range(1, 1000, 100)} < by_the_model
    assert (
        600
        < label_jobs.column("labelled_by").count("cheap")
        == summary["cascade"]["requests_saved"]
    )
    assert all(row["predicted_rationale"] for row in rows)
    assert not any("logprobs" in call.body for call in model.calls)
    assert 0 < summary["cascade"]["first_stage_s"] < summary["cascade"]["saved_s"]


def test_a_resume_asks_neither_again(harness, label_jobs):
    model, first = harness.mock(answer_correctly), harness.mock(cheap)
    label(label_jobs, model, first)
    rows, sent = label_jobs.rows(), (times_sent(model), times_sent(first))
    label(label_jobs, model, first, resume=True)
    assert (label_jobs.rows(), (times_sent(model), times_sent(first))) == (rows, sent)


def test_each_row_has_the_confidence_of_the_model_that_labelled_it(harness, label_jobs):
    async def sure(call):
        await answer_with(call, entries_of(text_for(call.body), repeat(0.99)))

    result = label(label_jobs, harness.mock(sure), harness.mock(cheap), confidence=True)
    pairs = {(row["labelled_by"], row["confidence"]) for row in label_jobs.rows()}
    assert pairs - {("cheap", "0.6")} == {("a", "0.99"), ("cheap", "0.9")}
    assert not result.to_dict()["warnings"]


def test_both_bills_are_in_the_cost(harness, label_jobs):
    model, first = harness.mock(answer_correctly), harness.mock(cheap)
    model.backend["price_per_million"] = {"input": 10, "output": 0}
    first.backend["price_per_million"] = {"input": 1, "output": 0}
    bill = label(label_jobs, model, first).to_dict()["cost"]
    assert bill == pytest.approx((10 * len(model.calls) + len(first.calls)) * 100 / 1e6)


def test_one_without_a_confidence_is_refused_before_any_row(harness, label_jobs):
    model, first = harness.mock(answer_correctly), harness.mock(answer_correctly)
    with pytest.raises(evalkit.EvalkitError, match="cheap: it cannot give a confidence"):
        label(label_jobs, model, first)
    assert not times_sent(model) + times_sent(first)


def test_a_sure_and_wrong_one_labels_nothing(harness, label_jobs):
    async def wrong(call):
        text = (
            labelled(LABELS[(101 + rows_in(call)[0]) % 3]) if rows_in(call) else text_for(call.body)
        )
        await answer_with(call, entries_of(text, repeat(0.99)))

    result = label(label_jobs, harness.mock(answer_correctly), harness.mock(wrong), 500)
    assert changed(label_jobs.rows()) == 0
    assert "longer than without a cascade" in " ".join(str(result).split())


def test_rows_whose_first_answers_were_damaged_go_to_the_model(harness, label_jobs):
    model, first = harness.mock(answer_correctly), harness.mock(cheap)
    label(label_jobs, model, first, 500)
    with closing(sqlite3.connect(f"{label_jobs.output}.journal")) as journal, journal:
        journal.execute("UPDATE answers SET content = '[' WHERE content LIKE '%cheap%' AND id % 2")
    assert label(label_jobs, model, first, 500, resume=True).exit_code == 0
    assert 0 < label_jobs.column("labelled_by").count("cheap") < 250


def test_a_first_stage_that_fails_is_named(harness, label_jobs):
    async def script(call):
        await (call.answer("no") if rows_in(call) else cheap(call))

    with pytest.raises(evalkit.EvalkitError, match=r"^cheap: "):
        label(label_jobs, harness.mock(answer_correctly), harness.mock(script), 500)


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        (["a"], {"cascade": "studnet"}, "takes student, or the name of a cheaper backend"),
        (["a"], {"cascade": "a"}, "give the model as another backend"),
        (["student"], {"cascade": "student"}, "no backend can be named student"),
        (["student"], {"cascade": "Student"}, "no backend can be named student"),
        (["a"], {"cascade": "student", "tolerance": 0}, "tolerance between 0 and 1"),
    ],
)
def test_a_cascade_that_makes_no_sense_is_refused(harness, label_jobs, names, settings, message):
    server = harness.mock(answer_correctly)
    with pytest.raises(evalkit.InputError, match=message):
        label_jobs.label(server, backends=dict.fromkeys(names, server.backend), **settings)
    assert not server.hits


def test_with_use_the_check_and_the_cascade_share_the_tolerance(harness, label_jobs):
    model = harness.mock(answer_correctly, engine="vllm")
    result = label(label_jobs, model, harness.mock(cheap), 2000, use=raced(harness, model))
    summary = result.to_dict()
    of_the_check, of_the_cascade = (
        summary["check"]["changed_at_most"],
        summary["cascade"]["tolerance"],
    )
    assert (of_the_check <= 0.025, of_the_check + of_the_cascade) == (True, pytest.approx(0.05))
    assert summary["changed_at_most"] == pytest.approx(0.05)
    assert changed(label_jobs.rows()) <= of_the_cascade
    assert 120 < sum(map(is_default, model.calls)) <= 360
    assert " ".join(str(result).split()).count("At most") == 1


def test_a_setup_that_uses_most_of_the_tolerance_leaves_the_cascade_the_rest(harness, label_jobs):
    model = harness.mock(changing(lambda call: rows_in(call)[0] % 50 == 3), engine="vllm")
    result = label(label_jobs, model, harness.mock(cheap), 2000, use=raced(harness, model))
    assert (result.exit_code, result.to_dict()["cascade"]["tolerance"] < 0.025) == (0, True)
    assert changed(label_jobs.rows()) <= result.to_dict()["changed_at_most"] <= 0.05


def test_an_unchecked_setup_has_a_bound_against_itself_alone(harness, label_jobs):
    model = harness.mock(answer_correctly, engine="vllm")
    result = label(label_jobs, model, harness.mock(cheap), use=raced(harness, model), verify=False)
    summary = result.to_dict()
    assert (summary["changed_at_most"], summary["cascade"]["changed_at_most"]) == (None, 0.05)
    assert "The setup was not checked" in str(result)


def test_packs_are_checked_as_the_cascade_forms_them(harness, label_jobs):
    def is_mixed(call):
        return max(rows_in(call)) - min(rows_in(call)) > 3

    model = harness.mock(changing(is_mixed), engine="vllm")
    use = raced(harness, model, "packed-4")
    assert label(label_jobs, model, harness.mock(cheap), use=use).exit_code == 1
