"""`--max-cost`, and the cost that every verb reports, against a mock's own bill."""

import asyncio
import json
import random
import subprocess
import threading
from contextlib import contextmanager

import pytest
import tomli_w
from pytest import approx

import evalkit
from evalkit import clock
from tests.support.billing import PRICES, Billing
from tests.support.helpers import EVALKIT, wait_until, write_panel
from tests.support.mock import DONE, GOOD, Mock, delta, event


def queue_in(folder, rows=150):
    (path := folder / "queue.csv").write_text(
        "text\n" + "".join(f"item {100 + n} waits\n" for n in range(rows))
    )
    return path


def work(harness, verb, server, **more):
    """Return a function that does the verb's work, and gives its JSON."""
    backend = server.backend | {"price_per_million": PRICES} | more
    settings = {"backends": {"a": backend}, "panel": harness.panel(40), "concurrency": 4}
    settings |= {"quiet": True, "output": harness.folder / "out.csv"}
    queue = queue_in(harness.folder)
    verbs = {
        "label": lambda **given: evalkit.label(queue, **settings | given),
        "run": lambda **given: evalkit.run(**settings | given).report(),
        "tune": lambda **given: evalkit.tune(
            rows=queue, variants=["label-only"], **settings | given
        ),
    }
    return verbs[verb]


VERBS = pytest.mark.parametrize("verb", ["label", "run", "tune"])


@VERBS
@pytest.mark.parametrize("seed", range(3))
def test_the_bill_stays_under_each_cap_and_is_reported_in_the_end(harness, verb, seed):
    go, stops = work(harness, verb, harness.mock(api := Billing(seed))), 0
    cap = random.Random(seed).uniform(0.001, 0.03)
    while True:
        try:
            result = go(max_cost=cap, resume=True)
            break
        except evalkit.EvalkitError as error:
            assert (error.exit_code, api.bill <= cap, api.in_hand) == (4, True, 0)
            assert f"could pass --max-cost {cap:g}" in str(error)
            stops, cap = stops + 1, cap * 2.5
    found = result.to_dict()
    assert (stops > 0, api.bill <= cap) == (True, True)
    assert (found["cost"], found["requests_cut_off"]) == (approx(api.bill), 0)
    assert " cost 0." in str(result)


@pytest.mark.usefixtures("trusted_model")
def test_a_job_uses_its_cap_to_the_last_request_and_pays_for_no_row_twice(harness):
    go = work(harness, "label", server := harness.mock(api := Billing()))
    with pytest.raises(evalkit.EvalkitError, match=r"it has cost 0\.0.*--resume"):
        go(max_cost=0.03)
    assert (0.025 < api.bill < 0.03, api.most_in_hand) == (True, 4)
    with pytest.raises(evalkit.EvalkitError):
        go(max_cost=0.03, resume=True)
    assert go(resume=True).to_dict()["cost"] == approx(api.bill)
    # Each call's preflight asks about two rows, to count their tokens.
    assert len([call for call in server.calls if "waits" in call.prompt]) == 150 + 3 * 2


def test_a_cap_that_the_preflight_reaches_is_not_spent_again_by_each_attempt(harness):
    go = work(harness, "label", harness.mock(api := Billing()))
    for _ in range(30):
        with pytest.raises(evalkit.EvalkitError):
            go(max_cost=0.0039)
    assert 0 < api.bill < 0.0039


def test_a_pass_is_never_timed_under_a_lower_load_to_fit_the_cap(harness):
    go = work(harness, "run", harness.mock(Billing()))
    with pytest.raises(evalkit.EvalkitError):
        go(max_cost=0.045)
    resumed = go(resume=True).to_dict()["conditions"][0]
    whole = go(output=harness.folder / "whole").to_dict()["conditions"][0]
    assert resumed["valid_per_s"] == approx(whole["valid_per_s"], rel=0.01)


class Reasoning:
    """Its hidden reasoning grows after so many requests. It may ignore an answer's cap."""

    def __init__(self, grows_after, *, is_capped=False, at_first=50):
        self._at_first = at_first
        self.bill, self._left, self._is_capped = 0.0, grows_after, is_capped

    async def __call__(self, call):
        self._left -= 1
        tokens = 10 + (self._at_first if self._left > 0 else 8000)
        tokens = min(tokens, call.body["max_completion_tokens"]) if self._is_capped else tokens
        self.bill += (100 * 2 + tokens * 8) / 1e6
        details = {"completion_tokens_details": {"reasoning_tokens": tokens - 10}}
        end = event(choices=[], usage={"prompt_tokens": 100, "completion_tokens": tokens} | details)
        text = '{"zq": "xyzzy"}' if call.canary else GOOD
        await call.send(0.1, delta("stop", content=text), end, DONE)


@VERBS
@pytest.mark.parametrize(("grows_after", "at_first"), [(30, 50), (80, 4)])
def test_reasoning_that_no_cap_limits_needs_the_most_that_an_answer_can_cost(
    harness, verb, grows_after, at_first
):
    server = harness.mock(api := Reasoning(grows_after, at_first=at_first))
    with pytest.raises(
        evalkit.InputError, match=r"cap of \d+: give the backend max_billed.*has cost"
    ):
        work(harness, verb, server)(max_cost=0.5, concurrency=16)
    with pytest.raises(evalkit.EvalkitError, match=r"could pass --max-cost 0\.5"):
        work(harness, verb, server, max_billed_tokens=8010)(
            max_cost=0.5, concurrency=16, resume=True
        )
    assert api.bill <= 0.5


def test_reasoning_within_the_cap_needs_nothing_more(harness):
    server = harness.mock(api := Reasoning(80, is_capped=True))
    assert work(harness, "label", server)(max_cost=0.5).to_dict()["cost"] == approx(api.bill)


@pytest.mark.parametrize("fails", ["400", "500", "hang_up"])
def test_a_request_that_fails_may_have_been_billed(harness, fails):
    async def script(call):
        if "waits" not in call.prompt or int(call.prompt.split()[-2]) % 3:
            return await api(call)
        api.bill += (100 * 2 + 256 * 8) / 1e6
        return call.hang_up() if fails == "hang_up" else call.refuse(int(fails), "content filter")

    api = Billing()
    with pytest.raises(evalkit.EvalkitError, match="with what was not counted"):
        work(harness, "label", harness.mock(script))(max_cost=0.05)
    assert api.bill <= 0.05


def test_the_cap_covers_a_job_that_its_check_stopped(harness):
    async def script(call):
        is_short = "waits" in call.prompt and "rationale" not in json.dumps(call.body)
        call.body["messages"][-1]["content"] = "item 1" if is_short else call.prompt
        await call.send(0 if "rationale" not in json.dumps(call.body) else 1)
        await api(call)

    api, server = Billing(), harness.mock(script)
    run = harness.run(server, variants=["label-only"], panel=harness.panel(60)).path
    job = {"backends": {"a": server.backend | {"price_per_million": PRICES}}, "quiet": True}
    job |= {"use": run, "output": harness.folder / "out.csv", "max_cost": 0.12}
    queue, api.bill = queue_in(harness.folder, 600), 0
    assert evalkit.label(queue, **job).exit_code == 1
    with pytest.raises(evalkit.EvalkitError, match="could pass --max-cost"):
        evalkit.label(queue, **job, resume=True, verify=False)
    assert 0.1 < api.bill <= 0.12


def test_without_an_output_the_cap_covers_every_call_on_the_same_rows(harness):
    server = harness.mock(api := Billing())
    cell = {"labels": ["positive", "negative"], "quiet": True, "max_cost": 0.02}
    cell["backends"] = {"a": server.backend | {"price_per_million": PRICES}}
    rows = [f"item {n} waits" for n in range(150)]
    for in_order in (rows, rows, rows[::-1]):
        with pytest.raises(evalkit.EvalkitError, match="could pass --max-cost"):
            evalkit.label(in_order, **cell)
    assert api.bill <= 0.02
    assert evalkit.label(rows, **cell | {"max_cost": 1}).to_dict()["cost"] == approx(api.bill)
    assert evalkit.label(["item 1 is another"], **cell).exit_code == 0


@VERBS
@pytest.mark.parametrize("wait", ["rate limit", "outage"])
def test_a_price_by_the_hour_stops_a_long_wait_in_time(harness, verb, wait):
    async def script(call):
        if len(server.calls) < 30:
            return await call.answer(wait=0.01, write=0.01)
        return (
            call.refuse(429, **{"Retry-After": "50"})
            if wait == "rate limit"
            else await call.send(900)
        )

    server, began = harness.mock(script), clock.now()
    go = work(harness, verb, server, price_per_million=None, price_per_hour=3600)
    with pytest.raises(evalkit.EvalkitError, match="could pass --max-cost 40"):
        go(max_cost=40)
    assert clock.now() - began <= 40


def test_answers_that_break_off_count_in_full_against_the_cap(harness):
    async def script(call):
        if "waits" in call.prompt and len(server.calls) % 2:
            api.bill += (100 * 2 + 256 * 8) / 1e6
            return await call.send(0.02, delta(content="{"))
        return await api(call)

    api = Billing()
    go = work(harness, "label", server := harness.mock(script))
    with pytest.raises(evalkit.EvalkitError, match="with what was not counted"):
        go(max_cost=0.1)
    assert api.bill < 0.1
    found = (result := go(resume=True)).to_dict()
    assert found["cost"] < api.bill < found["cost_at_most"]
    assert "The bill may be up to" in " ".join(str(result).split())


def test_a_gateways_timeout_may_have_been_billed(harness):
    async def script(call):
        if "waits" in call.prompt and len(server.calls) % 2:
            api.bill += (100 * 2 + 256 * 8) / 1e6
            return call.refuse(504, "Gateway Timeout")
        return await api(call)

    api = Billing()
    with pytest.raises(evalkit.EvalkitError, match="--max-cost"):
        work(harness, "label", server := harness.mock(script))(max_cost=0.06)
    assert api.bill < 0.06


def test_what_was_paid_at_one_address_keeps_its_price_at_another(harness):
    with pytest.raises(evalkit.EvalkitError):
        work(harness, "label", harness.mock(api := Billing()))(max_cost=0.02)
    free = work(harness, "label", harness.mock(Billing()), price_per_million=None, price_per_hour=0)
    assert free(resume=True).to_dict()["cost"] == approx(api.bill)


@pytest.mark.usefixtures("trusted_model")
def test_one_answer_without_counts_leaves_the_cost_of_the_others(harness):
    async def script(call):
        is_bare = call.prompt == "item 107 waits"
        await (call.send(0.1, delta("stop", content=GOOD), DONE) if is_bare else api(call))

    api = Billing()
    found = work(harness, "label", harness.mock(script))(max_cost=1).to_dict()
    assert (found["cost"], found["requests_cut_off"]) == (approx(api.bill), 1)


def test_a_cap_with_room_changes_no_rate(harness):
    go = work(harness, "run", harness.mock(Billing()), extra_body={"options": ["odd"]})
    bare = {"preflight": False, "warmup": 0, "method": "batch", "repeats": 1}
    capped, free = (
        go(max_cost=cap, output=harness.folder / f"{cap}", **bare) for cap in (10, None)
    )
    assert capped.conditions["valid_per_s"][0] == approx(free.conditions["valid_per_s"][0])


def test_the_estimate_holds_for_rows_much_longer_than_the_panels(harness):
    go = work(harness, "label", harness.mock(api := Billing()))
    rows = "".join(f"item {100 + n} {'waits on ' * 400}\n" for n in range(30))
    (harness.folder / "queue.csv").write_text(f"text\n{rows}")
    assert go().to_dict()["estimated_cost"] == approx(api.bill, rel=0.3)


def test_time_counts_too(harness):
    go = work(harness, "label", harness.mock(lambda call: call.answer(wait=2)), price_per_hour=3600)
    with pytest.raises(evalkit.EvalkitError, match=r"it has cost [23]\d\.\d"):
        go(max_cost=60)
    found = go(resume=True).to_dict()
    assert found["cost"] == approx(found["spent_s"], rel=0.01)


@VERBS
@pytest.mark.parametrize(
    ("more", "cap", "message"),
    [
        ({"price_per_million": None}, 1, "needs prices, and a has none"),
        ({}, 0, "an amount above 0"),
        ({}, float("nan"), "an amount above 0"),
        ({"omit": ["max_completion_tokens", "max_tokens"]}, 1, "a cap on each answer"),
    ],
)
def test_a_cap_that_cannot_be_kept_is_refused_before_any_request(harness, verb, more, cap, message):
    with pytest.raises(evalkit.InputError, match=message):
        work(harness, verb, server := harness.mock(), **more)(max_cost=cap)
    assert not server.calls


@VERBS
def test_a_server_that_counts_no_tokens_is_refused_after_one_answer(harness, verb):
    server = harness.mock(lambda call: call.send(0.1, delta("stop", content=GOOD), DONE))
    with pytest.raises(evalkit.InputError, match="a server that counts tokens"):
        work(harness, verb, server)(max_cost=1)
    assert len(server.calls) == 1


def test_a_job_says_first_what_its_distinct_new_rows_should_cost(harness, capsys):
    go = work(harness, "label", harness.mock(api := Billing()))
    queue = harness.folder / "queue.csv"
    queue.write_text(queue.read_text() + "item 100 waits\n" * 500)
    go(limit=50)
    before = api.bill
    found = go(resume=True, quiet=False, max_cost=1).to_dict()
    # The estimate is made after the first check of the model, which is 20 of the 140 requests.
    assert found["estimated_cost"] == approx((api.bill - before) * 120 / 140, rel=0.1)
    said = capsys.readouterr().err
    assert said.index("tokens should cost about 0.0") < said.index("Labelling")


def test_a_check_says_what_it_cost(harness):
    backend = harness.mock(api := Billing()).backend | {"price_per_million": PRICES}
    result = evalkit.check(panel=harness.panel(), backends={"a": backend}, quiet=True)
    assert (result.to_dict()["cost"], "This check cost" in str(result)) == (approx(api.bill), True)


def test_a_write_without_a_price_is_said_and_bounded(harness):
    prices = {kind: price for kind, price in PRICES.items() if kind != "cache_write"}
    result = work(harness, "label", harness.mock(api := Billing(0)), price_per_million=prices)()
    assert result.to_dict()["cost"] < api.bill <= result.to_dict()["cost_at_most"]
    assert "cache_write" in str(result)


@pytest.mark.parametrize("budget", ["20", "$20", "20.5"])
def test_a_budget_without_a_unit_names_both_flags(cli, budget):
    result = cli("tune", "--panel", "demo", "--backend", "embedded", "--budget", budget)
    assert result.code == 2
    assert "--budget 20" in result.err and "--max-cost 20" in result.err


@contextmanager
def in_a_thread(mock):
    stopped = threading.Event()

    async def serve():
        async with mock.listening(0):
            await asyncio.to_thread(stopped.wait)

    (thread := threading.Thread(target=asyncio.run, args=(serve(),))).start()
    try:
        yield wait_until(lambda: mock.backend.get("url"))
    finally:
        stopped.set()
        thread.join()


@VERBS
def test_kills_lose_no_count_and_cannot_pass_the_cap(tmp_path, verb):
    server, cap = Mock(api := Billing(5)), 0.12
    arguments = {
        "label": [queue_in(tmp_path, 400), "race.toml"],
        "run": ["race.toml", "--repeats", "6"],
        "tune": ["race.toml", "--rows", tmp_path / "queue.csv", "--variant", "label-only"],
    }
    command = [*EVALKIT, verb, *arguments[verb], "-c", "4", "-o", "out.csv", "--resume", "--json"]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with in_a_thread(server) as url:
        race = {"panel": str(write_panel(tmp_path / "panel", 40))}
        race["backends"] = {"a": {"url": url, "price_per_million": PRICES}}
        (tmp_path / "race.toml").write_text(tomli_w.dumps(race))
        for calls in (30, 60):
            with subprocess.Popen([*command, "--max-cost", str(cap)], **options) as process:
                wait_until(lambda: len(server.calls) >= calls)  # noqa: B023
                process.kill()
        assert subprocess.run([*command, "--max-cost", str(cap)], **options).returncode == 4
        assert api.bill <= cap
        found = json.loads(subprocess.run(command, **options).stdout)
    assert found["requests_cut_off"] <= 2 * 4
    assert found["cost"] - 1e-9 <= api.bill <= found["cost_at_most"] + 1e-9
