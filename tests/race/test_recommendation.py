"""The recommendation, its limits and its forecast."""

import asyncio

from pytest import approx

from tests.support.helpers import findings, number_of


def test_fast_but_often_invalid_is_not_recommended(harness):
    sloppy = harness.simulator(first_token_s=0.01, gap_s=0.01, invalid_share=0.2)
    run = harness.run(
        harness.simulator(), sloppy, concurrency=[1, 4], repeats=2, panel=harness.panel(30)
    )
    choice = run.report().to_dict()["recommendation"]
    assert choice["backend"] == "a"
    assert choice["concurrency"] == 4
    assert [entry["backend"] for entry in choice["ruled_out"]] == ["b", "b"]
    assert "valid, under 99%" in choice["ruled_out"][0]["reason"]
    assert choice["single_user"]["backend"] == "a"
    assert choice["runner_up"]["verdict"] == "faster"
    assert run.report(min_valid=0.5, tolerance=0.1).to_dict()["recommendation"]["backend"] == "b"


def test_limits_rule_out_what_breaks_them_and_what_was_not_measured(harness, cli):
    other_labels = harness.simulator(label_seed=1, first_token_s=0.1, slowdown={3: 2})
    run = harness.run(harness.simulator(slots=1), other_labels, concurrency=[1, 4], warmup=1).path

    def chosen(*limits):
        choice = cli("report", run, "--json", "--tolerance", 1, *limits).json()["recommendation"]
        return choice["backend"], choice["concurrency"]

    assert chosen() == ("b", 4)
    assert chosen("--max-p95", 0.45) == ("b", 1)
    assert chosen("--min-agreement", "95%")[0] == "a"
    report = cli("report", run, "--json", "--max-gpu-gib", 80).json()
    assert report["recommendation"] is None
    assert "GPU memory was not measured" in findings(report, "no_recommendation")[0]["message"]


def test_the_forecast_is_weighted_back_to_the_source(harness):
    server = harness.mock(lambda call: call.answer(wait=0.9 if number_of(call) % 3 == 0 else 0.1))
    server.backend["price_per_hour"] = 2
    panel = harness.panel(rows={"positive": 80, "negative": 10, "neutral": 10})
    choice = (
        harness.run(server, panel=panel, repeats=2).report(queue=3600).to_dict()["recommendation"]
    )
    hours = 0.8 * 1.0 + 0.2 * 0.2
    assert choice["queue_hours"] == approx(hours)
    assert choice["queue_cost"] == approx(2 * hours)
    assert choice["queue_hours_ci"] == approx([hours, hours])


def test_the_recommended_request_is_the_one_that_was_sent(harness):
    server = harness.mock(engine="vllm")
    request = harness.report(server, panel=harness.panel(1))["recommendation"]["request"]
    assert request["body"] == {k: v for k, v in server.calls[0].body.items() if k != "cache_salt"}
    arguments = request["sdk_arguments"]
    assert arguments.pop("extra_body") | arguments == request["body"]


def test_no_backend_stands_in_for_a_baseline_that_was_not_measured(harness):
    backends = {
        "first": {"url": harness.mock(engine="vllm").url, "model": "gone"},
        "second": harness.mock().url,
    }
    report = harness.run(backends=backends, preflight=True).report(min_agreement=0.9).to_dict()
    (condition,) = report["conditions"]
    assert report["baseline"] is None
    assert condition["speedup"] is None
    assert condition["agreement"] is None
    assert report["recommendation"] is None


def test_shedding_load_is_counted_flagged_and_never_wins(harness):
    seats = asyncio.Semaphore(2)

    async def shedding(call):
        if seats.locked():
            await asyncio.sleep(0.03)
            return call.refuse(503)
        async with seats:
            return await call.answer(wait=0.05, write=0.05)

    slow = harness.simulator(slots=1, first_token_s=0.5)
    run = harness.run(slow, harness.mock(shedding), concurrency=8, panel=harness.panel(60))
    report = run.report(min_valid=0).to_dict()
    honest, shedder = report["conditions"]
    assert shedder["attempted"] == 60 == shedder["valid"] + shedder["outcomes"]["server_error"]
    assert honest["valid_per_s"] < shedder["valid_per_s"] <= 20
    assert shedder["rate_basis"] == "wall"
    assert findings(report, "failures")[0]["backend"] == "b"
    assert report["recommendation"]["backend"] == "a"
