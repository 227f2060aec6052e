"""Money, against a mock's own bill."""

import pytest
from pytest import approx

import evalkit
from tests.support.helpers import codes, number_of
from tests.support.hosted import PRICES, Hosted, usual_answer
from tests.support.mock import DONE, GOOD, delta


def priced(harness, script, **more):
    server = harness.mock(script)
    server.backend |= {"price_per_million": PRICES} | more
    return server


@pytest.mark.parametrize("pace", [{}, {"max_per_minute": 600}])
def test_a_limited_api_is_compared_with_a_local_server_at_its_own_bill(harness, pace):
    local = harness.mock(lambda call: call.answer(usual_answer(call)))
    local.backend["price_per_hour"] = 1.44
    api = priced(harness, hosted := Hosted(**{"Retry-After": "1"}), **pace)
    settings = {"panel": harness.panel(60), "concurrency": 8, "repeats": 2, "warmup": 2}
    checked = evalkit.check(backends={"b": api.backend}, **settings).to_dict()
    hosted.bill = 0
    report = harness.report(local, api, preflight=True, **settings)
    local_figures, api_figures = report["conditions"]
    assert local_figures["accuracy"] == api_figures["accuracy"] == approx(0.9)
    assert local_figures["cost_per_1000"] == approx(1.44 / 3600 * 1000 / 40, rel=0.01)
    assert api_figures["cost_per_1000"] == approx(hosted.scored_bill / 120 * 1000)
    assert report["backends"][1]["race_cost"] == approx(hosted.bill)
    low, high = checked["estimated_cost"]
    assert low < hosted.bill < high < 2.5 * low


def test_invalid_answers_are_paid_for_and_errors_are_not(harness):
    async def script(call):
        kind = number_of(call) % 3
        call.refuse(500) if kind == 0 else await call.answer("{" if kind == 1 else GOOD)

    cost_per_answer = (100 * 0.4 + 20 * 1.6) / 1e6
    run = harness.run(priced(harness, script))
    assert run.conditions["cost_per_1000"][0] == approx(2 * cost_per_answer * 1000)


def test_a_queues_cost_is_weighted_to_its_source(harness):
    server = priced(harness, lambda call: call.answer(prompt=1000 if number_of(call) % 3 else 100))
    run = harness.run(server, panel=harness.panel(rows={"positive": 80}))
    cost = run.report(queue=10**6).to_dict()["recommendation"]["queue_cost"]
    assert cost == approx((0.8 * 100 + 0.2 * 1000) * 0.4 + 20 * 1.6)


def test_without_token_counts_the_cost_is_absent_and_that_is_said(harness):
    server = priced(harness, lambda call: call.send(0.1, delta("stop", content=GOOD), DONE))
    report = harness.report(server)
    assert report["conditions"][0]["cost_per_1000"] is report["backends"][0]["race_cost"] is None
    assert "cost_unknown" in codes(report)
    checked = evalkit.check(panel=harness.panel(), backends={"a": server.backend})
    assert "No estimate of its cost: a counted no tokens" in str(checked)


def test_tune_and_label_give_the_cost_of_the_queue(harness, tmp_path):
    server = priced(harness, hosted := Hosted(1000))
    options = {"backends": {"a": server.backend}, "quiet": True, "concurrency": 2}
    tuned = evalkit.tune(
        panel=harness.panel(30), output=tmp_path / "t", variants=["label-only"], **options
    )
    assert tuned.to_dict()["winner"]["cost_per_1000"] == approx(0.058, rel=0.1)
    (tmp_path / "queue.csv").write_text("text\n" + "item 1 is here\n" * 20)
    hosted.bill = 0
    done = evalkit.label(
        tmp_path / "queue.csv", use=tmp_path / "t", output=tmp_path / "o.csv", **options
    )
    assert done.to_dict()["cost"] == approx(hosted.bill)


def test_a_mistyped_price_is_refused(harness):
    with pytest.raises(evalkit.InputError, match="cache"):
        harness.run(priced(harness, Hosted(), price_per_million=PRICES | {"cache": 1}))
