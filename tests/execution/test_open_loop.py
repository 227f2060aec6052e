"""Arrivals against a queue whose theory is known, on a virtual clock."""

import json
import random
from statistics import fmean

import pytest
from pytest import approx

import evalkit
from evalkit.execution.loads import OpenLoop
from tests.support.helpers import codes

SERVICE_S = 0.01
LIVE = {"concurrency": None, "warmup": 1}


def one_slot(harness):
    return harness.simulator(slots=1, first_token_s=SERVICE_S, tokens=1)


def waits_behind(gaps_s):
    wait_s = 0
    for gap_s in gaps_s:
        yield (wait_s := max(wait_s + SERVICE_S - gap_s, 0))


@pytest.mark.parametrize("load", [0.5, 0.8])
def test_the_mean_wait_is_that_of_an_m_d_1_queue(harness, load):
    panel = harness.panel(1000 if load < 0.6 else 3000)
    condition = harness.condition(
        one_slot(harness), panel=panel, rate=load / SERVICE_S, repeats=2, **LIVE
    )
    in_theory_s = load * SERVICE_S / (2 * (1 - load))
    assert condition["latency_mean_s"] - SERVICE_S == approx(in_theory_s, rel=0.1)
    assert condition["valid_per_s"] == approx(load / SERVICE_S, rel=0.01)
    assert (condition["concurrency"], condition["arrival_rate"]) == (None, load / SERVICE_S)
    assert condition["on_time_share"] is condition["holds"] is condition["speedup"] is None


def test_a_schedule_is_seeded_and_offers_exactly_its_rate():
    def first(seed):
        gaps = OpenLoop(4, 1, None, seed).gaps_s(500)
        return [next(gaps) for _ in range(500)]

    assert first("a") == first("a") != first("b")
    assert fmean(first("a")) == approx(1 / 4)
    assert sum(gap > 1 / 4 for gap in first("a")) / 500 == approx(0.368, abs=0.05)


def test_a_stalled_client_shows_as_lateness_and_hides_no_wait(harness):
    async def script(call):
        if len(server.calls) == 30:
            harness.stall(3)
        await call.answer()

    server = harness.mock(script)
    report = harness.report(server, panel=harness.panel(60), rate=5, deadline=1, **LIVE)
    (condition,) = report["conditions"]
    assert condition["lateness_max_s"] == approx(3, abs=0.7)
    assert 0.6 < condition["on_time_share"] < 0.9
    assert condition["latency_p95_s"] > 2
    assert "client_bound" in codes(report)


def test_a_growing_backlog_ends_the_pass_and_fails_that_rate(harness):
    server = one_slot(harness)
    run = harness.run(
        server, panel=harness.panel(300), rate=[40, 400], deadline=0.05, repeats=2, **LIVE
    )
    report = run.report().to_dict()
    light, heavy = report["conditions"]
    assert (light["holds"], heavy["holds"], heavy["backlog_grew"]) == (True, False, True)
    assert heavy["outcomes"]["not_sent"] > 400
    assert heavy["on_time_share"] == 0
    assert heavy["valid_per_s"] == approx(1 / SERVICE_S, rel=0.03)
    assert heavy["agreement"]["different"] == heavy["agreement"]["missing"] == 0
    assert {"backlog", "failures"} & set(codes(report)) == {"backlog"}
    assert report["recommendation"]["arrival_rate"] == 40
    assert report["recommendation"]["ruled_out"][0]["reason"] == "its backlog grew"
    assert "Use a at 40 requests/s" in run.report().render()
    assert "Requests on time" in run.report().render("html")


def test_an_overload_too_short_to_be_cut_is_not_credited(harness):
    condition = harness.condition(one_slot(harness), panel=harness.panel(60), rate=140, **LIVE)
    assert "not_sent" not in condition["outcomes"]
    assert condition["backlog_grew"]
    assert condition["valid_per_s"] == approx(1 / SERVICE_S, rel=0.15)


def test_an_invalid_answer_is_not_on_time_and_few_requests_decide_nothing(harness):
    broken = harness.simulator(invalid_share=0.3)
    a, b = harness.report(harness.simulator(), broken, rate=2, deadline=5, **LIVE)["conditions"]
    assert (a["on_time_share"], a["holds"]) == (1, None)
    assert b["on_time_share"] == b["valid"] / 12 < 1


def test_auto_ends_within_a_tenth_of_the_true_limit(harness):
    draw = random.Random(0).expovariate
    unit_gaps = [draw(1) for _ in range(100_000)]

    def holds(rate):
        waits = waits_behind(gap / rate for gap in unit_gaps)
        return fmean(wait + SERVICE_S <= 0.05 for wait in waits) >= 0.95

    limit = max(filter(holds, range(60, 80)))
    settings = {"rate": "auto", "deadline": 0.05, "repeats": 2, "auto_seconds": 100}
    report = harness.report(one_slot(harness), panel=harness.panel(400), **settings, **LIVE)
    assert report["recommendation"]["arrival_rate"] == approx(limit, rel=0.1)
    assert report["backends"][0]["search_stopped_by"] == "it was found to within 5%"


def test_replicas_get_requests_by_who_is_free(harness):
    quick, slow = harness.mock(), harness.mock(lambda call: call.answer(wait=2))
    fleet = {"fleet": {"url": [quick.url, slow.url]}}
    harness.run(backends=fleet, panel=harness.panel(100), rate=10, **LIVE)
    assert len(quick.scored) > 4 * len(slow.scored) > 0


def test_a_resumed_run_keeps_its_passes_and_its_schedule(harness):
    settings = {"panel": harness.panel(), "rate": 2, "deadline": 1, "repeats": 2, **LIVE}
    path = harness.run(server := harness.mock(), **settings).path
    before = evalkit.load_run(path).responses["sent_s"].tolist()
    last = max(path.glob("passes/*"))
    last.write_bytes(last.read_bytes()[:-30])
    again = harness.run(server, **settings, output=path, resume=True)
    assert again.responses["sent_s"].tolist() == approx(before)
    with pytest.raises(evalkit.InputError, match="deadline"):
        harness.run(server, **settings | {"deadline": 2}, output=path, resume=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rate auto", "add --deadline"),
        ("--deadline 2", "add --rate"),
        ("--rate 2 -c 4", "not both"),
        ("--rate 2 --method batch", "with the batch method"),
        ("--rate fast", "requests a second"),
    ],
)
def test_what_cannot_go_together_is_refused(cli, flags, cause):
    result = cli("run", "--panel", "demo", "--backend", "a=http://127.0.0.1:9", *flags.split())
    assert result.code == 2
    assert cause in result.err


def test_what_needs_a_servers_own_pace_refuses_arrivals(harness, cli):
    live = harness.run(server := harness.mock(), rate=2, variants=["packed-2"], **LIVE)
    assert "nothing to pack" in json.dumps(live.report().to_dict()["findings"])
    assert cli("gate", live.path, live.path, "--exact").code == 0
    (harness.folder / "queue.csv").write_text("text\nhello\n")
    backend = f"--backend=a={server.url}"
    for command in (
        ["report", live.path, "--queue", 10],
        ["gate", live.path, live.path, "--max-slowdown", 0.1],
        ["reproduce", live.path, backend],
        ["label", "queue.csv", "--use", live.path, backend, "-o", "out.csv"],
    ):
        assert cli(*command).code == 2
