"""`label --batch`: no row is lost, and none is paid for twice."""

import json
import math
import random
import signal
import subprocess

import pandas as pd
import pytest
from aiohttp import web

import evalkit
from evalkit import EvalkitError, InputError
from evalkit.verbs.label import batching
from tests.support.deciding import Decider
from tests.support.helpers import EVALKIT, LABELS
from tests.support.mock import DONE, event
from tests.support.provider import PRICE, Provider, failed, in_a_thread, number_in, refusal
from tests.support.shaped import text_for

ROWS = 40


@pytest.fixture
def provider(harness):
    harness.serve(provider := Provider())
    return provider


@pytest.fixture
def job(provider, label_jobs):
    queue = label_jobs.queue(ROWS)

    def run(source=queue, **settings):
        return label_jobs.label(provider, source, **{"batch": True, "price": PRICE} | settings)

    return run


@pytest.fixture
def each_once(provider, label_jobs):
    def check(rows=ROWS):
        assert label_jobs.is_right(rows)
        assert provider.paid == dict.fromkeys(range(100, 100 + rows), 1)
        assert provider.files == {}

    return check


def test_it_labels_at_half_the_price_and_deletes_its_files(provider, job, each_once):
    summary = job().to_dict()
    each_once()
    assert summary["cost"] == pytest.approx(provider.bill) and summary["requests"] == ROWS
    assert (provider.sizes, summary["repeated_requests"], summary["reused"]) == ([ROWS], 0, 0)


def test_equal_rows_go_once_and_a_job_without_batches_reuses_the_answers(provider, job, label_jobs):
    rows = ["item 100", "", "item 100", "item 101 \u2028 b"]
    assert job(rows).to_dict()["outcomes"] == {"valid": 3, "no_text": 1} and provider.sizes == [2]
    assert job(rows, batch=False, resume=True).to_dict()["this_call"]["requests"] == 0


def test_the_rows_are_split_within_the_limits(provider, job, each_once, monkeypatch):
    monkeypatch.setattr(batching, "MAX_LINES", 16)
    job()
    each_once()
    assert provider.sizes == [16, 16, 8]


def test_a_file_is_split_by_its_size(provider, job, each_once, monkeypatch):
    monkeypatch.setattr(batching, "_MAX_FILE_BYTES", 5000)
    sizes = []
    provider.after = lambda _: sizes.extend(
        len(c) for n, c in provider.files.values() if "evalkit" in n
    )
    job()
    each_once()
    assert 4000 < max(sizes) <= 5200


def test_answers_may_come_in_any_order_twice_or_not_at_all(provider, job, each_once):
    def process(lines):
        results = [*map(provider.answer, lines[5:])]
        results += [*results[:9], failed(lines[7]), failed({"custom_id": "unknown"})]
        random.Random(0).shuffle(results)
        return "completed", results

    provider.at_first(process)
    assert job().to_dict()["cost"] == pytest.approx(provider.bill)
    each_once()
    assert provider.sizes == [ROWS, 5]


def test_an_expired_batchs_answers_are_kept_and_its_other_rows_go_again(provider, job, each_once):
    provider.at_first(provider.half_done("expired"))
    assert job().to_dict()["cost_at_most"] == pytest.approx(provider.bill)
    each_once()
    assert provider.sizes == [ROWS, ROWS // 2]


def test_a_batch_that_is_cancelled_stops_the_job_and_keeps_its_answers(provider, job, each_once):
    provider.at_first(provider.half_done("cancelled"))
    with pytest.raises(EvalkitError, match="was cancelled at the provider"):
        job()
    job(resume=True)
    each_once()


@pytest.mark.parametrize(("status", "batches"), [(500, 2), (429, 2), (402, 1), (400, 1)])
def test_if_every_line_fails_the_job_stops_and_empties_no_row(
    provider, job, each_once, label_jobs, status, batches
):
    usual = provider.process
    provider.process = lambda lines: ("completed", [failed(x, status, "no credit") for x in lines])
    with pytest.raises(
        EvalkitError, match=f"every request of batch.* failed: HTTP {status}: no credit"
    ):
        job()
    assert (len(provider.sizes), label_jobs.output.exists()) == (batches, False)
    provider.process = usual
    job(resume=True)
    each_once()


def test_credit_that_runs_out_in_a_later_batch_empties_no_row(provider, job, each_once):
    usual = provider.process
    provider.process = lambda lines: ("completed", [failed(line, 402) for line in lines])
    provider.at_first(provider.half_done("expired"))
    with pytest.raises(EvalkitError, match="HTTP 402"):
        job()
    provider.process = usual
    job(resume=True)
    each_once()


def test_a_rows_own_failures_are_retried_as_in_any_job(provider, job, label_jobs):
    errors = {
        101: (500, "oops"),
        102: (400, "filtered"),
        103: (400, "long", "context_length_exceeded"),
    }
    tried = []

    def process(lines):
        tried.extend(map(number_in, lines))
        results = (
            failed(x, *errors[n]) if (n := number_in(x)) in errors else provider.answer(x)
            for x in lines
        )
        return "completed", [*results]

    provider.process = process
    provider.text_for = lambda body: "{" if "item 104" in str(body) else text_for(body)
    assert job().exit_code == 1
    outcomes = ["valid", "server_error", "server_error", "too_long", "invalid_json", "valid"]
    assert label_jobs.column("outcome")[:6] == outcomes
    assert [tried.count(n) for n in range(100, 105)] == [1, 6, 1, 1, 2]
    assert job(resume=True).to_dict()["outcomes"]["valid"] == ROWS - 4


@pytest.mark.parametrize("lines", [50_000, 10])
def test_a_quota_on_queued_tokens_makes_it_send_less_at_once(
    provider, job, each_once, monkeypatch, lines
):
    monkeypatch.setattr(batching, "MAX_LINES", lines)
    provider.quota, provider.polls = 15, 5
    job()
    each_once()
    assert len(provider.sizes) <= 9


def test_a_quota_that_never_has_room_stops_the_job(provider, job):
    provider.quota = 0
    with pytest.raises(EvalkitError, match=r"takes no batch .*Enqueued token limit"):
        job()
    assert provider.files == {}


@pytest.mark.parametrize("call", ["create_files", "create_batches", "get_batches", "content_files"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_passing_error_at_any_step_sends_no_row_twice(provider, job, each_once, call, when):
    errors = iter([refusal(502, "gateway"), refusal(500, "again")])
    setattr(provider, when, lambda name: next(errors, None) if name == call else None)
    job()
    each_once()


def stopped_while_waiting(provider, job):
    provider.before = lambda name: refusal(401, "bad key") if name == "get_batches" else None
    with pytest.raises(EvalkitError, match=r"still has batch-2.*--resume collects"):
        job()
    provider.before = lambda name: None


def test_open_batches_are_never_forgotten(provider, job, each_once, label_jobs):
    stopped_while_waiting(provider, job)
    with pytest.raises(InputError, match="add --resume"):
        job()
    with pytest.raises(InputError, match="awaits 1 batch: add --batch"):
        job(batch=False, resume=True)
    with pytest.raises(InputError, match="the request has changed"):
        job(resume=True, panel=None, labels=LABELS)
    job(label_jobs.queue(ROWS + 5), resume=True)
    each_once(ROWS + 5)


def test_cancel_keeps_what_was_done(provider, job, each_once):
    stopped_while_waiting(provider, job)
    provider.polls = math.inf
    with pytest.raises(EvalkitError, match="cancelled 1 batch, and the journal has 20 answers"):
        job(cancel=True)
    provider.polls = 2
    job(resume=True)
    each_once()


def test_the_cap_holds_across_batches_and_calls(provider, job, each_once, label_jobs):
    queue = label_jobs.queue(400)
    with pytest.raises(EvalkitError, match=r"max-cost 0.02.*out.partial.csv has the labels of"):
        job(queue, max_cost=0.02)
    assert 0.015 < provider.bill <= 0.02
    assert job(queue, max_cost=1, resume=True).to_dict()["cost"] == pytest.approx(provider.bill)
    each_once(400)


def test_a_cap_that_is_new_counts_the_open_batches(provider, job, label_jobs):
    stopped_while_waiting(provider, job)
    provider.polls = 6
    with pytest.raises(EvalkitError, match=r"max-cost 0.02"):
        job(label_jobs.queue(400), max_cost=0.02, resume=True)
    assert 0.015 < provider.bill <= 0.02


def test_a_confidence_is_read_from_the_results(harness, provider, job, label_jobs):
    def with_tokens(text):
        before, label, after = text.partition(next(x for x in LABELS if x in text))
        other = next(x for x in LABELS if x != label)
        top = [
            {"token": label, "logprob": math.log(0.75)},
            {"token": other, "logprob": math.log(0.25)},
        ]
        sure = [
            {"token": x, "logprob": 0, "top_logprobs": [{"token": x, "logprob": 0}]}
            for x in (before, after)
        ]
        return {"content": [sure[0], top[0] | {"top_logprobs": top}, sure[1]]}

    async def chat(call):
        if not call.body.get("logprobs"):
            return await provider._chat(call)
        text = text_for(call.body)
        choice = {
            "delta": {"content": text},
            "finish_reason": "stop",
            "logprobs": with_tokens(text),
        }
        return await call.send(event(choices=[choice]), DONE)

    provider.mock.script = chat
    provider.process = lambda lines: (
        "completed",
        [provider.answer(x, logprobs=with_tokens(text_for(x["body"]))) for x in lines],
    )
    job(confidence=True)
    assert set(label_jobs.column("confidence")) == {"0.75"}


def test_a_broken_packs_rows_go_again_one_by_one(provider, job, label_jobs):
    provider.text_for = lambda body: (
        "{" if "item 101" in str(body) and "item 102" in str(body) else text_for(body)
    )
    job(variants=["packed-4"])
    assert label_jobs.is_right(ROWS) and provider.sizes == [10, 4]


def test_another_models_answers_stop_the_job(provider, job):
    def process(lines):
        results = [*map(provider.answer, lines)]
        for result in results:
            result["response"]["body"]["model"] = "other"
        return "completed", results

    provider.process = process
    provider.at_first(provider.half_done("expired"))
    for resume in (False, True):
        with pytest.raises(EvalkitError, match="other answered, not m"):
            job(resume=resume)
        assert max(provider.paid.values()) == 1 and provider.files
    with pytest.raises(EvalkitError, match="cancelled 0"):
        job(resume=True, cancel=True)
    provider.process = lambda lines: ("completed", [*map(provider.answer, lines)])
    assert job(resume=True).to_dict()["outcomes"] == {"valid": ROWS}
    assert not provider.files


@pytest.mark.parametrize("text", ["<html>", '{"custom_id": "a", "response": {"body": {"new": 1}}}'])
def test_results_that_cannot_be_read_are_kept_and_not_bought_again(provider, job, each_once, text):
    def broken(name):
        for batch in provider.batches.values():
            batch["request_counts"] = {"completed": ROWS, "failed": 0, "total": ROWS}
        return web.Response(text=text) if name == "content_files" else None

    provider.before = broken
    with pytest.raises(EvalkitError, match="cannot be read"):
        job()
    with pytest.raises(InputError, match="still at the provider"):
        job()
    moved = {"a": provider.backend["url"].replace("127.0.0.1", "localhost")}
    with pytest.raises(InputError, match="another address"):
        job(resume=True, backends=moved)
    provider.before = lambda name: None
    job(resume=True)
    each_once()


def test_a_reply_may_be_written_as_a_string_as_ogx_does(provider, job, each_once):
    answer = provider.answer

    def as_a_string(request):
        line = answer(request)
        line["response"]["body"] = json.dumps(line["response"]["body"])
        return line

    provider.answer = as_a_string
    job()
    each_once()


def test_a_batch_that_the_provider_has_lost_can_be_given_up(provider, job):
    provider.before = lambda name: refusal(404, "gone") if name == "get_batches" else None
    with pytest.raises(EvalkitError, match="gone"):
        job()
    with pytest.raises(EvalkitError, match="cancelled"):
        job(resume=True, cancel=True)
    provider.before = lambda name: None
    assert job(resume=True).to_dict()["outcomes"] == {"valid": ROWS}


@pytest.mark.parametrize(
    "settings", [{"cascade": "student"}, {"tolerance": 0.05}, {"workers": 2}, {"output": None}]
)
def test_what_cannot_work_is_refused_before_any_request(provider, job, settings):
    with pytest.raises(InputError, match="batch"):
        job(**settings)
    assert provider.mock.hits == []


def test_a_server_without_the_route_or_with_decisions_gets_no_upload(harness, label_jobs):
    for server in (harness.mock(), harness.mock(engine="ollama"), Decider(harness).mock):
        with pytest.raises(InputError, match="leave out --batch"):
            label_jobs.label(server, batch=True)
        assert "/v1/files" not in server.hits and not list(label_jobs.folder.glob("out.*"))


@pytest.mark.parametrize(
    ("when", "call", "signal_number"),
    [
        ("after", "create_files", signal.SIGKILL),
        ("before", "create_batches", signal.SIGKILL),
        ("after", "create_batches", signal.SIGKILL),
        ("after", "get_batches", signal.SIGKILL),
        ("after", "content_files", signal.SIGKILL),
        ("after", "delete_files", signal.SIGKILL),
        ("after", "get_batches", signal.SIGINT),
    ],
)
def test_a_kill_at_any_step_loses_no_row_and_pays_for_none_twice(
    tmp_path, when, call, signal_number
):
    provider, output = Provider(), tmp_path / "out.csv"
    (queue := tmp_path / "queue.csv").write_text(
        "text\n" + "".join(f"item {n}\n" for n in range(ROWS))
    )

    def kill(name):
        if name == call and process.poll() is None:
            process.send_signal(signal_number)
            process.wait(60)
            return refusal(500, "too late")
        return None

    with in_a_thread(provider) as url:
        setattr(provider, when, kill)
        flags = ["--labels", ",".join(LABELS), "--backend", url, "--batch", "--price", "2,8"]
        process = subprocess.Popen(
            [*EVALKIT, "label", queue, *flags, "-o", output],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        said = process.communicate(timeout=60)[1]
        assert process.returncode and not output.exists()
        assert (signal_number == signal.SIGINT) == ("--resume --cancel" in said)
        setattr(provider, when, lambda name: None)
        job = {"labels": LABELS, "backends": url, "batch": True, "price": PRICE, "quiet": True}
        summary = evalkit.label(queue, output=output, resume=True, **job).to_dict()
    assert list(pd.read_csv(output)["predicted_label"]) == [LABELS[n % 3] for n in range(ROWS)]
    assert (provider.paid, provider.files) == (dict.fromkeys(range(ROWS), 1), {})
    assert summary["cost"] == pytest.approx(provider.bill)


def test_a_stop_between_storing_the_answers_and_closing_the_batch_counts_them_once(
    provider, job, each_once, monkeypatch
):
    def crash(*_):
        patch.setattr("evalkit.verbs.label.output.JobRecord.save", lambda _: None)
        patch.setattr("evalkit.execution.spending.Ledger.save", lambda _: None)
        raise RuntimeError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(batching._BatchJob, "_close", crash)
        with pytest.raises(RuntimeError, match="killed"):
            job()
    assert job(resume=True).to_dict()["cost"] == pytest.approx(provider.bill)
    each_once()
