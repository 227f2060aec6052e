"""Backends and runs that were not given the same work."""

import evalkit
from tests.support.helpers import codes, findings


def test_different_weights_are_not_like_for_like(harness):
    llama = harness.mock(engine="xllamacpp")
    assert "not_like_for_like" not in codes(harness.report(llama, harness.mock(engine="xllamacpp")))
    for other in ("ollama", "vllm"):
        assert "not_like_for_like" in codes(harness.report(llama, harness.mock(engine=other)))


def test_separate_runs_join_unpaired_and_a_different_task_is_a_finding(harness):
    first = harness.run(harness.simulator(), repeats=2)
    second = harness.run(harness.simulator(), repeats=2, panel=harness.panel(task="seed = 5"))
    report = evalkit.make_report(first, second).to_dict()
    assert [condition["backend"] for condition in report["conditions"]] == [
        f"a ({run.path.name})" for run in (first, second)
    ]
    assert report["comparisons"][0]["paired"] is False
    assert "task" in findings(report, "not_like_for_like")[0]["message"]
    assert "task: seed 0 → 5" in evalkit.gate(first, second).to_dict()["differences"]


def test_a_setting_that_was_turned_on_is_a_difference(harness):
    def sglang(**info):
        listing = {"data": [{"id": "q", "owned_by": "sglang"}]}
        info["version"] = "0.5.0"
        return harness.mock(routes={"/v1/models": listing, "/server_info": info})

    plain, tuned = sglang(), sglang(quantization="fp8", speculative_algorithm="NEXTN")
    assert "not_like_for_like" in codes(harness.report(plain, tuned))
    differences = evalkit.gate(harness.run(plain), harness.run(tuned)).to_dict()["differences"]
    assert differences == ["a: quantization none → fp8", "a: speculation none → NEXTN"]
