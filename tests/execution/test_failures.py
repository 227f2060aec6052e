"""The failure policy, on every verb that each of its rules applies to."""

import asyncio
import json
import random
import re
import shutil
import sys

import pytest
from aiohttp import web
from pytest import approx

import evalkit
from evalkit import clock
from evalkit.execution.sender import BackendClient
from evalkit.store.passes import add_checksums, digest_of
from tests.support.faults import (
    VERBS,
    Faulty,
    Workflow,
    as_an_event,
    freezing,
    from_request,
    hanging_up,
    messages_of,
    refusing,
    writing_junk,
)
from tests.support.helpers import codes, free_port, number_of
from tests.support.shaped import answer_correctly

every_verb = pytest.mark.parametrize("verb", VERBS)
IN_MID_COURSE = 80  # a request that a tune sends while it confirms
ACCOUNT_FAULTS = {
    "key": refusing(401, "Incorrect API key"),
    "credit": refusing(402, "Insufficient credits"),
    "forbidden": refusing(403, "Key disabled"),
}


@pytest.fixture(autouse=True)
def few_ticks(monkeypatch):
    monkeypatch.setattr("evalkit.execution.sender._TICK_S", 60)


@every_verb
@pytest.mark.parametrize("fault", [refusing(503), hanging_up], ids=["503", "reset"])
def test_a_long_outage_stops_the_work_and_a_resume_finishes_it(harness, verb, fault):
    work = Workflow(verb, harness, server := from_request(IN_MID_COURSE, fault))
    assert "was not back in" in messages_of(work())
    assert (work.stored_report() or {}).get("verdict") in (None, "unconfirmed")
    server.mend()
    assert work.is_whole(work())


@every_verb
def test_a_short_outage_is_waited_for(harness, verb):
    def away(n, call):
        is_over = server.first_fault_at and clock.now() > server.first_fault_at + 10
        return refusing(502) if n >= IN_MID_COURSE and not is_over else None

    work = Workflow(verb, harness, server := Faulty(away))
    assert work.is_whole(work())


def test_a_tune_whose_server_dies_during_the_search_has_no_verdict(harness):
    work = Workflow("tune", harness, from_request(30, hanging_up))
    assert "--resume" in work().error
    assert work.stored_report()["verdict"] == "unconfirmed"


def test_a_tune_that_loses_a_rival_backend_does_not_say_to_stay_with_the_baseline(harness):
    rival = harness.mock(from_request(4, hanging_up), engine="vllm")
    work = Workflow("tune", harness, Faulty(), variants={"same": {"max_tokens": 99}})
    work.settings["backends"]["b"] = rival.url
    found = work().result
    assert found["verdict"] == "unconfirmed"
    assert "could not be measured" in json.dumps(found["opening"])


def rewrite_pass(run, source, target, change):
    lines = [json.loads(line) for line in source.read_text().splitlines()]
    target.write_text("".join(json.dumps(change(line)) + "\n" for line in lines))
    add_checksums(run, {target: digest_of(target)})


def test_a_tune_that_holds_a_pass_and_its_second_attempt_opens(harness):
    work = Workflow("tune", harness, Faulty())
    before = work().result["winner"]
    last = shutil.move(first := max((work.output / "passes").iterdir()), first.with_stem("009999"))
    add_checksums(work.output, {last: digest_of(last)})
    rewrite_pass(work.output, last, first, lambda line: line | {"server_away": True})
    assert work.stored_report()["winner"] == before


def test_passes_that_an_earlier_release_kept_despite_a_refused_key_are_redone(harness):
    def refused(line):
        spoiled = {"status": 401, "failure": "server"} if line.get("role") == "scored" else {}
        return line | spoiled | ({"version": 2} if line["type"] == "start" else {})

    work = Workflow("tune", harness, Faulty())
    work()
    for path in (work.output / "passes").iterdir():
        start = json.loads(path.read_text().partition("\n")[0])
        if (start["stage"], start["condition"]["variant"]) == ("confirm", "label-only"):
            rewrite_pass(work.output, path, path, refused)
    assert work.stored_report()["verdict"] == "unconfirmed"
    assert work.is_whole(work())


@every_verb
@pytest.mark.parametrize("name", ACCOUNT_FAULTS)
def test_a_refused_account_stops_within_seconds_and_its_work_is_redone(harness, verb, name):
    work = Workflow(verb, harness, server := from_request(IN_MID_COURSE, ACCOUNT_FAULTS[name]))
    assert "refuses the account" in messages_of(work())
    assert clock.now() - server.first_fault_at < 10
    assert server.requests < IN_MID_COURSE + 20
    server.mend()
    assert work.is_whole(work())


@every_verb
def test_the_cause_in_an_html_page_is_its_title(harness, verb):
    async def blocked(call):
        page = "<!DOCTYPE html>\n<html><head><title>Attention Required! | Cloud &amp; Co</title>"
        call.reply = web.Response(status=403, text=page, content_type="text/html")

    said = messages_of(Workflow(verb, harness, from_request(IN_MID_COURSE, blocked))())
    assert "HTTP 403: Attention Required! | Cloud & Co" in said
    assert "DOCTYPE" not in said


@every_verb
@pytest.mark.parametrize(
    "fault",
    [refusing(429, headers={"Retry-After": "5"}), as_an_event("Rate limit exceeded", code=429)],
    ids=["status", "event"],
)
def test_a_rate_limit_is_announced_and_costs_no_label(harness, capsys, verb, fault):
    work = Workflow(verb, harness, from_request(20, fault, last=22))
    assert work.is_whole(work())
    assert "for the server's rate limit" in capsys.readouterr().err


@every_verb
@pytest.mark.parametrize("status", [400, 403])
def test_rows_that_a_content_filter_refuses_hold_up_no_other(harness, verb, status):
    def filtered(n, call):  # the panel's shortest item is among them
        return refusing(status, code="content_filter") if number_of(call) % 50 == 0 else None

    work = Workflow(verb, harness, Faulty(filtered), rows=200)
    result = work().result
    if verb == "label":
        assert work.wrong_rows() == [0, 50, 100, 150]
    elif verb == "run":
        assert result["conditions"][0]["valid"] == 2 * 196
    else:
        assert result["verdict"] == "confirmed"


def test_short_rows_that_meet_a_full_cache_in_mid_stream_are_asked_again(harness):
    full = as_an_event("Context size has been exceeded.", after_text=True, code=500)
    work = Workflow("label", harness, Faulty(lambda n, call: full if n % 10 == 0 else None))
    assert work.is_whole(work())


def test_an_errors_code_shows_that_a_row_is_too_long(harness):
    long = refusing(400, "no", code="context_length_exceeded")
    work = Workflow("label", harness, Faulty(lambda n, call: number_of(call) == 77 and long))
    assert work().result["outcomes"] == {"valid": 119, "too_long": 1}


def test_two_identical_invalid_answers_at_temperature_0_are_final(harness):
    server = Faulty(
        lambda n, call: number_of(call) % 20 and "waits" in call.prompt and writing_junk
    )
    work = Workflow("label", harness, server)
    assert work().result["requests"] == 6 + 2 * 114
    assert server.requests < 1.15 * (6 + 2 * 114)


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize(
    "fault",
    [writing_junk, freezing, refusing(404), ACCOUNT_FAULTS["key"]],
    ids=["junk", "frozen", "404", "401"],
)
def test_the_sound_replica_takes_over_from_a_sick_one(harness, fault, concurrency):
    sick, began = from_request(20, fault), clock.now()
    work = Workflow("label", harness, sick, Faulty(), concurrency=concurrency)
    assert work.is_whole(work())
    assert clock.now() - began < 240


@pytest.mark.parametrize("fault", [writing_junk, freezing], ids=["junk", "frozen"])
def test_a_job_whose_only_server_is_sick_stops_and_empties_no_row(harness, fault):
    work = Workflow("label", harness, server := from_request(20, fault))
    assert "--resume" in work().error
    assert "--resume" in work().error  # the journal's rows show that it is still sick
    server.mend()
    assert work.is_whole(work())


@pytest.mark.parametrize("verb", ["tune", "label"])
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_request_that_is_never_answered_is_named_and_holds_nothing_up(
    harness, capsys, verb, concurrency
):
    def once(n, call):
        return freezing if n >= 30 and call.scored and not server.first_fault_at else None

    work = Workflow(verb, harness, server := Faulty(once), concurrency=concurrency)
    began, ended = clock.now(), work()
    assert clock.now() - began < 300
    assert server.requests < 400
    assert re.search(r"No answer in \d+ s for item", capsys.readouterr().err)
    assert "stalled_request" in codes(ended.result) if verb == "tune" else work.is_whole(ended)
    assert ended.result.get("verdict") in (None, "confirmed")


def test_filler_is_capped_while_a_request_stalls_and_the_rate_is_of_the_steady_time(harness):
    async def script(call):
        await asyncio.sleep(20 if call.scored and len(server.scored) == 50 else 0)
        await call.answer()

    server = harness.mock(script)
    report = harness.report(server, panel=harness.panel(60), concurrency=8, warmup=1)
    assert len(server.calls) <= 1 + 8 + 60 + 2 * 60
    assert report["conditions"][0]["valid_per_s"] == approx(7 / 0.2, rel=0.05)
    assert "stalled_request" in codes(report)


@every_verb
@pytest.mark.parametrize("client", ["lean", "aiohttp", "openai"])
def test_a_request_that_met_a_closed_connection_is_sent_again(harness, monkeypatch, verb, client):
    used = set()

    def closes_kept_connections(n, call):
        is_kept = call.request.transport in used
        used.add(call.request.transport)
        return hanging_up if is_kept else None

    monkeypatch.setattr("evalkit.client.endpoint.Endpoint.transport", client)
    work = Workflow(verb, harness, Faulty(closes_kept_connections), rows=60)
    assert work.is_whole(work())


def test_a_setting_that_hangs_at_its_start_gets_a_share_of_the_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    port = free_port()
    simulate = f"-m evalkit simulate --port {port} --first-token 0.01 --tokens 1 --lifetime 120"
    (tmp_path / "serve.py").write_text(
        "import os, sys, time\n"
        "time.sleep(120 if sys.argv[1] == 'hangs' else 0)\n"
        f"os.execv(sys.executable, [sys.executable, *{simulate.split()}])"
    )
    backend = {
        "url": f"http://127.0.0.1:{port}",
        "start": [sys.executable, "serve.py", "{mode}"],
        "settings": {"mode": ["first", "hangs", "last"]},
    }
    settings = {"variants": {"same": {"max_tokens": 99}}, "concurrency": 1, "budget": 40}
    found = evalkit.tune(
        panel="reviews", backends={"a": backend}, output="run", **settings
    ).to_dict()
    assert {"mode": "hangs"} in [rejected["setting"] for rejected in found["rejected"]]
    assert {"mode": "last"} in [tried["setting"] for tried in found["tried"]]


@pytest.mark.parametrize("seed", range(5))
def test_a_row_that_crashes_the_server_empties_no_other(harness, seed):
    down_until, in_flight, chance = 0, set(), random.Random(seed)

    async def script(call):
        nonlocal down_until
        in_flight.add(call)
        await asyncio.sleep(0.05)
        if number_of(call) == 118:
            down_until = clock.now() + 20
            for other in chance.sample(
                sorted(in_flight, key=lambda c: number_of(c) or 0), len(in_flight)
            ):
                other.request.transport and other.hang_up()
        await (hanging_up if clock.now() < down_until else answer_correctly)(call)
        in_flight.discard(call)

    work = Workflow("label", harness, script, concurrency=8)
    work()
    assert work.wrong_rows() == [118]


def test_a_server_that_freezes_before_the_first_row_stops_the_job(harness):
    server = Faulty(lambda n, call: (server.first_fault_at or "waits" in call.prompt) and freezing)
    began = clock.now()
    assert "went away" in Workflow("label", harness, server)().error
    assert clock.now() - began < 300


def test_a_gateways_stored_answers_do_not_hide_an_outage(harness):
    stored = set()

    def behind_a_cache(n, call):
        if n < IN_MID_COURSE:
            stored.add(call.prompt)
        return None if call.prompt in stored else refusing(502)

    assert "went away" in Workflow("label", harness, Faulty(behind_a_cache))().error


def test_a_row_that_alone_is_over_the_rate_limit_does_not_stop_the_job(harness):
    server = Faulty(lambda n, call: number_of(call) == 77 and refusing(429, "Request too large"))
    work = Workflow("label", harness, server, concurrency=1)
    work()
    assert work.wrong_rows() == [77]


class Killed(Exception):
    pass


SCATTERED = [
    refusing(500),
    hanging_up,
    as_an_event("out of memory", after_text=True),
    refusing(429, headers={"Retry-After": "2"}),
    as_an_event("slow down", code=429),
    freezing,
]
LASTING = [refusing(503), hanging_up, writing_junk, freezing, *ACCOUNT_FAULTS.values()]


def random_faults(draw):
    """Scattered faults throughout, and two spells in which every request fails."""
    starts = sorted(draw.sample(range(8, 200), 2))
    spells, began = {n: (draw.choice(LASTING), draw.choice([3, 20, 500])) for n in starts}, {}

    def choose(n, call):
        if n in spells:
            began[n] = clock.now()
        lasting = [spells[at][0] for at in began if clock.now() < began[at] + spells[at][1]]
        return next(
            iter(lasting), draw.choice(SCATTERED) if n > 8 and draw.random() < 0.02 else None
        )

    return Faulty(choose)


@every_verb
@pytest.mark.parametrize("seed", range(6))
def test_random_faults_kills_and_resumes_lose_nothing(harness, monkeypatch, verb, seed):
    draw, send, sends_left = random.Random(seed), BackendClient.send, 0

    async def mortal_send(*arguments):
        nonlocal sends_left
        if (sends_left := sends_left - 1) == 0:
            raise Killed
        await send(*arguments)

    monkeypatch.setattr(BackendClient, "send", mortal_send)
    servers = [random_faults(draw) for _ in range(draw.choice([1, 2]))]
    work = Workflow(verb, harness, *servers, concurrency=draw.choice([2, 4]), timeout=60, rows=90)
    began = clock.now()
    for _ in range(3):
        sends_left = draw.randint(5, 250)
        try:
            work()
        except Killed:
            harness.stall(1)
        report = work.stored_report() or {}
        if report.get("verdict") == "baseline":
            assert "label-only" in [tried["variant"] for tried in report["tried"]]
    assert clock.now() - began < 3600
    sends_left = 0
    for server in servers:
        server.mend()
    ended = work()
    if verb == "label":
        assert work.is_whole(ended)
    elif verb == "run":
        assert [condition["passes"] for condition in ended.result["conditions"]] == [2]
        statuses = evalkit.load_run(work.output).responses.groupby("pass")["status"]
        assert all(list(column).count(200) > 0 for _, column in statuses)
    else:
        assert ended.result["searched_all"] or ended.result["verdict"] != "baseline"
