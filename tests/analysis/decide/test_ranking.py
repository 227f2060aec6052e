"""Backends against each other, and each against its own load."""

from pytest import approx

from tests.support.helpers import codes, findings


def test_crossover_too_close_and_shorter_answers_are_found(harness):
    serial = harness.simulator(slots=1, first_token_s=0.05)
    twin, terse = harness.simulator(first_token_s=0.21), harness.simulator(tokens=2, gap_s=0.2)
    report = harness.report(serial, harness.simulator(), twin, terse, concurrency=[1, 4], repeats=2)
    assert "a leads at concurrency 1, and b overtakes it at 4" in str(findings(report, "crossover"))
    assert "b, c and d are too close" in findings(report, "too_close")[0]["message"]
    assert [entry["backend"] for entry in findings(report, "shorter_answers")] == ["d"]
    verdicts = {(c["a"], c["b"], c["concurrency"]): c["verdict"] for c in report["comparisons"]}
    assert [verdicts[key] for key in [("b", "a", 1), ("b", "a", 4), ("c", "b", 4)]] == [
        "slower",
        "faster",
        "tie",
    ]


def test_a_flat_step_whose_time_is_spent_writing_is_saturation(harness):
    server = harness.simulator(first_token_s=0.01, slowdown={2: 2})
    report = harness.report(server, concurrency=[1, 2], warmup=1)
    assert report["scaling"][0]["steps"][0]["kind"] == "saturation"
    assert "queueing" not in codes(report)


def test_an_ignored_parallel_setting_shows_as_queueing(harness):
    report = harness.report(harness.simulator(slots=1), concurrency=[1, 2, 4], warmup=1)
    assert [entry["valid_per_s"] for entry in report["conditions"]] == approx([2.5] * 3)
    assert [entry["ttft_p50_s"] for entry in report["conditions"]] == approx([0.2, 0.6, 1.4])
    assert "never overlap" in findings(report, "queueing")[0]["message"]
    assert report["scaling"][0]["knee"] == 1
