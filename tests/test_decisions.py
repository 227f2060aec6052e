"""The recommendation, joined runs and the gate, as users ask for them."""

import pytest
from pytest import approx

import evalkit
from tests.support.helpers import codes, findings, labelled, number_of


def test_fast_but_often_invalid_is_not_recommended(lab):
    sloppy = lab.simulator(first_token_s=0.01, gap_s=0.01, invalid_share=0.2)
    run = lab.run(lab.simulator(), sloppy, concurrency=[1, 4], repeats=2, panel=lab.panel(30))
    choice = run.report().to_dict()["recommendation"]
    assert (choice["backend"], choice["concurrency"]) == ("a", 4)
    assert [one["backend"] for one in choice["ruled_out"]] == ["b", "b"]
    assert "valid, under 99%" in choice["ruled_out"][0]["reason"]
    assert (choice["single_user"]["backend"], choice["runner_up"]["verdict"]) == ("a", "faster")
    assert run.report(min_valid=0.5).to_dict()["recommendation"]["backend"] == "b"


def test_limits_rule_out_what_breaks_them_and_what_was_not_measured(lab, cli):
    other_labels = lab.simulator(label_seed=1, first_token_s=0.1, slowdown={3: 2})
    run = lab.run(lab.simulator(slots=1), other_labels, concurrency=[1, 4], warmup=1).path

    def chosen(*limits):
        choice = cli("report", run, "--json", *limits).json()["recommendation"]
        return choice["backend"], choice["concurrency"]

    assert chosen() == ("b", 4)
    assert chosen("--max-p95", 0.45) == ("b", 1)
    assert chosen("--min-agreement", "95%")[0] == "a"
    report = cli("report", run, "--json", "--max-gpu-gib", 80).json()
    assert report["recommendation"] is None
    assert "GPU memory was not measured" in findings(report, "no_recommendation")[0]["message"]


def test_the_forecast_is_weighted_back_to_the_source(lab):
    server = lab.mock(lambda call: call.answer(wait=0.9 if number_of(call) % 3 == 0 else 0.1))
    server.backend["price_per_hour"] = 2
    panel = lab.panel(rows={"positive": 80, "negative": 10, "neutral": 10})
    choice = lab.run(server, panel=panel, repeats=2).report(queue=3600).to_dict()["recommendation"]
    hours = 0.8 * 1.0 + 0.2 * 0.2
    assert (choice["queue_hours"], choice["queue_cost"]) == approx((hours, 2 * hours))
    assert choice["queue_hours_ci"] == approx([hours, hours])


def test_the_recommended_request_is_the_one_that_was_sent(lab):
    server = lab.mock(engine="vllm")
    request = lab.report(server, panel=lab.panel(1))["recommendation"]["request"]
    assert request["body"] == {k: v for k, v in server.calls[0].body.items() if k != "cache_salt"}
    arguments = request["sdk_arguments"]
    assert arguments.pop("extra_body") | arguments == request["body"]


def test_crossover_too_close_and_shorter_answers_are_found(lab):
    serial = lab.simulator(slots=1, first_token_s=0.05)
    twin, terse = lab.simulator(first_token_s=0.21), lab.simulator(tokens=2, gap_s=0.2)
    report = lab.report(serial, lab.simulator(), twin, terse, concurrency=[1, 4], repeats=2)
    assert "a leads at concurrency 1, and b overtakes it at 4" in str(findings(report, "crossover"))
    assert "b and c are too close" in findings(report, "too_close")[0]["message"]
    assert [one["backend"] for one in findings(report, "shorter_answers")] == ["d"]
    verdicts = {(c["a"], c["b"], c["concurrency"]): c["verdict"] for c in report["comparisons"]}
    assert [verdicts[key] for key in [("b", "a", 1), ("b", "a", 4), ("c", "b", 4)]] == [
        "slower",
        "faster",
        "tie",
    ]


def test_a_flat_step_whose_time_is_spent_writing_is_saturation(lab):
    server = lab.simulator(first_token_s=0.01, slowdown={2: 2})
    report = lab.report(server, concurrency=[1, 2], warmup=1)
    assert report["scaling"][0]["steps"][0]["kind"] == "saturation"
    assert "queueing" not in codes(report)


def test_different_weights_are_not_like_for_like(lab):
    llama = lab.mock(engine="xllamacpp")
    assert "not_like_for_like" not in codes(lab.report(llama, lab.mock(engine="xllamacpp")))
    for other in ("ollama", "vllm"):
        assert "not_like_for_like" in codes(lab.report(llama, lab.mock(engine=other)))


def test_separate_runs_join_unpaired_and_a_different_task_is_a_finding(lab):
    first = lab.run(lab.simulator(), repeats=2)
    second = lab.run(lab.simulator(), repeats=2, panel=lab.panel(task="seed = 5"))
    report = evalkit.make_report(first, second).to_dict()
    assert [one["backend"] for one in report["conditions"]] == [
        f"a ({run.path.name})" for run in (first, second)
    ]
    assert report["comparisons"][0]["paired"] is False
    assert "task" in findings(report, "not_like_for_like")[0]["message"]
    assert "task: seed 0 → 5" in evalkit.gate(first, second).to_dict()["differences"]


@pytest.mark.parametrize("verb", ["report", "gate"])
def test_runs_on_different_items_are_refused(lab, cli, verb):
    runs = [lab.run(lab.simulator(), panel=lab.panel(size)).path for size in (3, 4)]
    result = cli(verb, *runs)
    assert (result.code, "different items" in result.err) == (2, True)


def changing(lab, *changed, name="a", wait=0.02, **settings):
    async def script(call):
        label = "negative" if number_of(call) in changed else "positive"
        await call.answer(labelled(label, f"so {label}"), wait=wait, write=0)

    settings = {"repeats": 3, "concurrency": 8, "panel": lab.panel(60)} | settings
    return lab.run(backends={name: lab.mock(script).url}, **settings).path


def test_the_gates_verdicts_and_exit_codes(lab, cli):
    before = changing(lab)
    same, one, many = changing(lab, name="renamed"), changing(lab, 5), changing(lab, *range(6))
    assert [cli("gate", before, after).code for after in (same, one, many)] == [0, 3, 1]
    assert [cli("gate", before, after, "--exact").code for after in (same, one)] == [0, 1]
    assert cli("gate", before, one, "--tolerance", 0.1).code == 0
    result = cli("gate", before, many, "--json").json()
    assert (result["verdict"], result["changed"]) == ("fail", [f"i00{n}" for n in range(6)])
    assert result["changes"][0]["after_rationale"] == "so negative"
    assert "- before: positive" in cli("gate", before, many, "--format", "md").out


def test_a_slowdown_fails_only_when_asked_about(lab, cli):
    before, slower = changing(lab), changing(lab, wait=0.03)
    assert cli("gate", before, slower).code == 0
    assert cli("gate", before, slower, "--max-slowdown", 0.2).code == 1
    assert cli("gate", before, slower, "--max-slowdown", 0.4).code == 0


def test_a_backend_that_the_candidate_could_not_measure_is_no_pass(lab, cli):
    panel, working = lab.panel(60), lab.simulator(first_token_s=0.01, gap_s=0)
    before = lab.run(working, working, panel=panel)
    broken = {"a": working.backend, "b": working.backend | {"model": "gone"}}
    after = lab.run(backends=broken, panel=panel, preflight=True)
    result = cli("gate", before.path, after.path, "--json")
    assert (result.code, result.json()["unmeasured"]) == (3, ["b at concurrency 1"])


def test_runs_with_no_level_in_common_are_bad_input(lab, cli):
    result = cli("gate", changing(lab), changing(lab, concurrency=4))
    assert (result.code, "share no backend and concurrency" in result.err) == (2, True)


def test_no_backend_stands_in_for_a_baseline_that_was_not_measured(lab):
    backends = {"first": {"url": lab.mock().url, "model": "gone"}, "second": lab.mock().url}
    report = lab.run(backends=backends, preflight=True).report(min_agreement=0.9).to_dict()
    (condition,) = report["conditions"]
    assert [report["baseline"], condition["speedup"], condition["agreement"]] == [None] * 3
    assert report["recommendation"] is None


def test_an_interrupted_candidate_does_not_pass(lab, cli):
    before, after = changing(lab), changing(lab)
    max((after / "passes").iterdir()).unlink()
    assert cli("gate", before, after).code == 3


def test_a_setting_that_was_turned_on_is_a_difference(lab):
    def sglang(**info):
        listing = {"data": [{"id": "q", "owned_by": "sglang"}]}
        return lab.mock(routes={"/v1/models": listing, "/server_info": info})

    plain, tuned = sglang(), sglang(quantization="fp8", speculative_algorithm="NEXTN")
    assert "not_like_for_like" in codes(lab.report(plain, tuned))
    differences = evalkit.gate(lab.run(plain), lab.run(tuned)).to_dict()["differences"]
    assert differences == ["a: quantization none → fp8", "a: speculation none → NEXTN"]
