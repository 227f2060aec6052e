"""A failure is judged by what the server does with other requests, and not by its code."""

import json

import pytest
from aiohttp import web

import evalkit
from evalkit import clock
from evalkit.client.stream import error_message, record_error_body
from evalkit.store.facts import Response
from tests.support.faults import (
    VERBS,
    Faulty,
    Workflow,
    as_an_event,
    from_request,
    messages_of,
    refusing,
    writing_junk,
)
from tests.support.helpers import LABELS, number_of

every_verb = pytest.mark.parametrize("verb", VERBS)


@pytest.fixture(autouse=True)
def few_ticks(monkeypatch):
    monkeypatch.setattr("evalkit.execution.sender._TICK_S", 60)


def with_labels(work):
    """Give the job a task that evalkit writes, in place of the panel's."""
    del work.settings["panel"]
    work.settings["labels"] = LABELS
    return work


@pytest.mark.parametrize("has_a_panel", [True, False])
@pytest.mark.parametrize("fault", [refusing(400, "filtered"), refusing(451), writing_junk])
def test_the_rest_are_labelled_where_the_first_rows_all_fail(harness, fault, has_a_panel):
    server = Faulty(lambda n, call: "waits" in call.prompt and number_of(call) < 120 and fault)
    work = Workflow("label", harness, server, rows=600, concurrency=8)
    assert (work if has_a_panel else with_labels(work))().result["outcomes"]["valid"] == 480
    assert work.wrong_rows() == list(range(120))


def test_a_job_that_can_label_no_row_stops_early_with_the_remedy(harness):
    server = Faulty(lambda n, call: "waits" in call.prompt and writing_junk)
    error = Workflow("label", harness, server, rows=5000)().error
    assert "Turn on structured output" in error
    assert "same command" not in error
    assert server.requests < 300


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize("wait", [None, "0", "7", "60", "86400"])
def test_rows_over_the_accounts_limit_hold_up_no_other(harness, concurrency, wait):
    too_large = refusing(429, "Request too large", headers={"Retry-After": wait} if wait else None)
    answered_at = []

    def choose(n, call):
        if "waits" in call.prompt and number_of(call) % 40 == 7:
            return too_large
        return answered_at.append(clock.now()) if call.scored else None

    work = Workflow("label", harness, Faulty(choose), rows=400, concurrency=concurrency)
    ended = work()
    assert work.wrong_rows() == list(range(7, 400, 40))
    assert "limit on tokens" in ended.result["examples"][0]["remedy"]
    assert ended.result["worth_retrying"] == 0
    undisturbed_s = 390 * 1.2 / concurrency
    assert answered_at[389] - answered_at[0] < 1.15 * undisturbed_s + 9


class TokenBucket:
    """An account with so many tokens a minute. Every 25th row needs half of them."""

    def __init__(self, tells_the_wait):
        self.tokens, self.at, self.tells_the_wait = 100, clock.now(), tells_the_wait

    def __call__(self, n, call):
        self.tokens = min(self.tokens + (clock.now() - self.at) * 100 / 60, 100)
        self.at = clock.now()
        needed = 50 if number_of(call) % 25 == 7 else 1
        if needed <= self.tokens:
            self.tokens -= needed
            return None
        wait = {"Retry-After": f"{(needed - self.tokens) * 0.6 + 0.01:.3f}"}
        return refusing(429, headers=wait if self.tells_the_wait else None)


@pytest.mark.parametrize(
    ("verb", "tells_the_wait"), [("label", True), ("label", False), ("run", True)]
)
def test_a_large_row_that_fits_the_limit_gets_its_turn(harness, verb, tells_the_wait):
    work = Workflow(verb, harness, Faulty(TokenBucket(tells_the_wait)), concurrency=4)
    assert work.is_whole(work())


@every_verb
@pytest.mark.parametrize(
    "fault",
    [
        refusing(400, "Your credit balance is too low"),
        refusing(404, "Your credit balance is too low"),
        refusing(424, "Your credit balance is too low"),
        as_an_event("Your credit balance is too low", code=402),
    ],
    ids=["400", "404", "424", "event"],
)
def test_any_refusal_of_every_request_is_the_accounts(harness, verb, fault):
    work = Workflow(verb, harness, server := from_request(80, fault))
    said = messages_of(work())
    assert "refuses the account" in said
    assert "credit balance is too low" in said
    assert clock.now() - server.first_fault_at < 10
    server.mend()
    assert work.is_whole(work())


@every_verb
@pytest.mark.parametrize(
    "fault",
    [
        refusing(429, "Allocated quota exceeded", code="insufficient_quota"),
        refusing(403, "Slow down", headers={"Retry-After": "5"}),
        refusing(503, "Overloaded", headers={"Retry-After": "5"}),
    ],
    ids=["quota", "403", "503"],
)
def test_a_throttle_is_waited_for_whatever_its_code(harness, verb, fault):
    def for_a_while(n, call):
        is_over = server.first_fault_at and clock.now() > server.first_fault_at + 20
        return fault if n >= 80 and not is_over else None

    work = Workflow(verb, harness, server := Faulty(for_a_while))
    assert work.is_whole(work())


@every_verb
def test_a_throttle_that_outlasts_a_minute_stops_the_work_and_is_quoted(harness, verb):
    spent = refusing(429, "You exceeded your current quota", code="insufficient_quota")
    work = Workflow(verb, harness, server := from_request(80, spent))
    assert "You exceeded your current quota" in messages_of(work())
    assert 60 < clock.now() - server.first_fault_at < 100
    server.mend()
    assert work.is_whole(work())


UPSTREAM = json.dumps({"error": {"message": "Invalid schema", "code": "bad_schema"}})


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            {"message": "Provider error", "metadata": {"raw": UPSTREAM}},
            "Provider error: Invalid schema",
        ),
        ({"message": "Provider error", "metadata": {"raw": "No key"}}, "Provider error: No key"),
        ({"message": "Filtered", "innererror": {"message": "Hate"}}, "Filtered: Hate"),
        ({"message": "Bad", "details": [{"message": "No such field"}]}, "Bad: No such field"),
        ({"message": UPSTREAM}, "Invalid schema"),
        ({"message": "Bad key", "detail": "Bad key"}, "Bad key"),
    ],
)
def test_a_message_includes_the_causes_nested_in_it(error, message):
    assert error_message(json.dumps({"error": error}).encode()) == message


@pytest.mark.parametrize(
    ("error", "wait_s"),
    [
        ({"message": "Quota", "details": [{"@type": "x/RetryInfo", "retryDelay": "57s"}]}, 57),
        ({"message": "Limit 30000. Please try again in 1m2.5s. Visit"}, 62.5),
        ({"message": "Please try again in 250ms"}, 0.25),
        ({"message": "Please retry after 6 seconds."}, 6),
        ({"message": "Slow down", "retry_after": 12}, 12),
        ({"message": "Please retry later. You may send 5 messages"}, None),
    ],
)
def test_a_wait_is_read_from_the_body(error, wait_s):
    response = Response(role="scored", status=429)
    record_error_body(response, json.dumps([{"error": error}]).encode())
    assert response.retry_after_s == wait_s


def test_the_wait_in_a_body_is_kept_and_announced(harness, capsys):
    async def throttled(call):
        details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "57s"}]
        error = {"code": 429, "message": "Quota exceeded", "details": details}
        call.reply = web.json_response([{"error": error}], status=429)

    def for_57_s(n, call):
        is_over = server.first_fault_at and clock.now() >= server.first_fault_at + 57
        refusals.extend([n] * (n >= 40 and not is_over))
        return throttled if n >= 40 and not is_over else None

    refusals = []
    work = Workflow("label", harness, server := Faulty(for_57_s))
    assert work.is_whole(work())
    assert "Waiting 57 s" in capsys.readouterr().err
    assert len(refusals) <= 3


def test_a_resumed_job_gives_this_calls_figures_first(harness):
    work = Workflow("label", harness, Faulty())
    first = evalkit.label(work.queue, limit=100, **work.settings).to_dict()
    again = evalkit.label(work.queue, **work.settings)
    found = again.to_dict()
    assert (first["this_call"]["requests"], found["this_call"]["requests"]) == (100, 20)
    assert found["this_call"]["spent_s"] == pytest.approx(found["spent_s"] - first["spent_s"])
    text = " ".join(str(again).split())
    assert "Sent 20 (a at concurrency 2). With earlier calls, that is 120." in text


@pytest.mark.parametrize(("status", "is_advised"), [(400, False), (500, True)])
def test_resuming_is_advised_only_for_a_failure_that_may_pass(harness, status, is_advised):
    message = f"{'Because ' * 60}of the policy"
    fault = refusing(status, message)
    work = Workflow("label", harness, Faulty(lambda n, call: number_of(call) == 77 and fault))
    text = " ".join(str(evalkit.label(work.queue, **work.settings)).split())
    assert ("The same command with --resume" in text) == is_advised
    assert message in text
    assert "Remedy" in text
