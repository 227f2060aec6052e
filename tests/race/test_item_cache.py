"""No rate comes from an item whose own text was cached, and no one else's server is disturbed."""

import random
from dataclasses import replace
from itertools import cycle

import pytest
from pytest import approx

import evalkit
from evalkit.client.endpoint import Endpoint
from tests.support.helpers import LABELS, codes, labelled, number_of


def caching(*, counts=True, keeps=10**6, fails=lambda call: False):
    """200 ms for a new prompt and 80 ms for a repeat. A marked prompt gets another label."""
    seen = []

    async def script(call):
        is_repeat = call.prompt in seen[-keeps:]
        seen.append(call.prompt)
        if fails(call):
            return call.refuse(500)
        text = None if call.canary else labelled(LABELS[(number_of(call) + (not call.scored)) % 3])
        cached = (99 if is_repeat else 0) if counts else None
        return await call.answer(text, wait=0.03 if is_repeat else 0.15, write=0.05, cached=cached)

    return script


async def constant(call):
    text = None if call.canary else labelled(LABELS[number_of(call) % 3])
    await call.answer(text, wait=0.08, write=0.05)


@pytest.mark.parametrize(
    ("engine", "counts", "preflight"),
    [
        (None, True, True),
        (None, False, True),
        (None, True, False),
        ("llamacpp", True, True),
        ("ollama", False, True),
    ],
)
def test_a_server_that_is_quick_only_on_repeats_does_not_win(harness, engine, counts, preflight):
    servers = harness.mock(caching(counts=counts), engine=engine), harness.mock(constant)
    run = harness.run(*servers, repeats=3, concurrency=[1, 3], preflight=preflight, warmup=1)
    report = run.report().to_dict()
    assert list(run.conditions["valid_per_s"]) == approx([5, 15, 1 / 0.13, 3 / 0.13])
    assert list(run.conditions["latency_p95_s"]) == approx([0.2, 0.2, 0.13, 0.13])
    assert list(run.conditions["accuracy"]) == [1] * 4
    assert report["recommendation"]["backend"] == "b"
    assert [backend["timed_on_copies"] for backend in report["backends"]] == [True, False]
    assert not preflight or not codes(report) & {"cache_reuse", "replayed_answers"}


def test_a_server_that_holds_the_panel_from_an_earlier_run_is_timed_as_on_fresh_rows(harness):
    server, panel = harness.mock(caching(counts=False)), harness.panel()
    runs = [harness.run(server, panel=panel, preflight=True) for _ in range(2)]
    assert [run.conditions["valid_per_s"][0] for run in runs] == approx([5, 5])
    assert runs[1].responses["timed_on_a_copy"].all()
    assert list(runs[1].responses["latency_s"]) == approx([0.2] * 12)
    assert evalkit.gate(*runs, exact=True).verdict == "pass"


@pytest.mark.parametrize("script", [constant, caching(keeps=1)], ids=["no cache", "last prompt"])
def test_a_server_that_reuses_nothing_gets_no_copies_and_no_caveat(harness, script):
    server = harness.mock(script)
    report = harness.report(server, repeats=3, preflight=True, panel=harness.panel(30))
    assert len(server.scored) == 90
    assert len(server.calls) - 90 < 25
    assert "cache_reuse" not in codes(report)


@pytest.mark.parametrize("replicas", [2, 3, 4])
def test_caches_behind_a_load_balancer_are_found(harness, replicas):
    turns = cycle([caching(counts=False) for _ in range(replicas)])
    run = harness.run(harness.mock(lambda call: next(turns)(call)), repeats=4, preflight=True)
    assert run.conditions["valid_per_s"][0] == approx(5)


def test_noisy_timings_are_seldom_taken_for_a_cache(harness):
    draw = random.Random(0).lognormvariate
    server, panel = (
        harness.mock(lambda call: call.answer(wait=0.2 * draw(0, 0.3))),
        harness.panel(2),
    )
    reports = [harness.report(server, preflight=True, panel=panel) for _ in range(30)]
    assert sum(report["backends"][0]["timed_on_copies"] for report in reports) <= 4


@pytest.mark.parametrize(
    ("failing_copies", "failing_items", "valid"), [({0, 1}, set(), 10), ({0}, {1}, 11)]
)
def test_failures_count_as_in_the_worse_of_the_two_sendings(
    harness, failing_copies, failing_items, valid
):
    def fails(call):
        return len(server.calls) > 13 and number_of(call) in (
            failing_items if call.scored else failing_copies
        )

    server = harness.mock(caching(fails=fails))
    condition = harness.condition(server, preflight=True)
    assert (condition["valid"], condition["unanswered"]) == (valid, 12 - valid)


def test_arrivals_are_timed_on_copies_too(harness):
    settings = {"concurrency": None, "rate": [5], "deadline": 0.1, "repeats": 2}
    condition = harness.condition(harness.mock(caching()), preflight=True, **settings)
    assert (condition["on_time_share"], condition["accuracy"]) == (0, 1)


def test_a_tune_times_the_baseline_on_rows_that_its_finalist_has_just_sent(harness):
    backends = {"a": harness.mock(caching(), engine="llamacpp").url}
    settings = {"variants": {"capped": {"max_tokens": 50}}, "concurrency": 1, "quiet": True}
    found = evalkit.tune(
        panel=harness.panel(90), backends=backends, output=harness.folder / "t", **settings
    )
    assert [tried["valid_per_s"] for tried in found.to_dict()["tried"]] == approx([5, 5])


@pytest.mark.parametrize(("started_here", "unloads"), [(False, 0), (True, 3)])
def test_only_an_ollama_that_evalkit_started_is_unloaded(
    harness, monkeypatch, started_here, unloads
):
    if started_here:
        monkeypatch.setattr(
            "evalkit.servers.server.Endpoint",
            lambda **fields: replace(Endpoint(**fields), started_here=True),
        )
    server = harness.mock(constant, engine="ollama")
    assert "cache_reuse" not in codes(harness.report(server, repeats=2, preflight=True))
    assert server.unloads == unloads
