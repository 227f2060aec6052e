"""The journal is keyed by request and model, so nothing is paid for twice."""

import os
import random
import sqlite3
from contextlib import closing

import pytest

import evalkit
from tests.label.sent import rows_in, times_sent
from tests.support.helpers import LABELS
from tests.support.shaped import answer_correctly, text_for

pytestmark = pytest.mark.usefixtures("trusted_model")


def texts(numbers):
    return [f"item {100 + n} waits" for n in numbers]


@pytest.fixture
def server(harness):
    return harness.mock(answer_correctly, engine="vllm")


@pytest.mark.parametrize(("shape", "size"), [("label-only", 1), ("packed-4", 4)])
def test_equal_rows_are_sent_once_and_a_changed_file_costs_only_its_new_rows(
    label_jobs, server, shape, size
):
    draw = random.Random(0)
    numbers = [*range(600), *draw.choices(range(600), k=400)]
    draw.shuffle(numbers)
    summary = label_jobs.label(server, texts(numbers), variants=[shape]).to_dict()
    assert (summary["requests"], summary["reused"]) == (600 / size, 400)
    server.calls.clear()
    numbers = [*numbers[50:], *range(600, 700)]
    draw.shuffle(numbers)
    result = label_jobs.label(server, texts(numbers), variants=[shape], resume=True)
    assert (len(server.calls), sorted(times_sent(server))) == (100 / size, [*range(600, 700)])
    assert "Reused 950 answers" in " ".join(str(result).split())
    assert label_jobs.column("predicted_label") == [LABELS[(100 + n) % 3] for n in numbers]


def test_above_temperature_0_each_row_has_its_own_answer(harness, label_jobs, server):
    panel = harness.panel(task="temperature = 0.7")
    label_jobs.label(server, texts([1, 1, 1, 2]), panel=panel)
    label_jobs.label(server, texts([2, 1, 1, 1, 1]), panel=panel, resume=True)
    assert times_sent(server) == {1: 4, 2: 1}


def test_a_changed_task_asks_only_the_requests_that_differ(harness, label_jobs, server):
    queue = label_jobs.queue(["item 100 waits", "item 101 waits LOUDLY"])
    label_jobs.label(server, queue)
    for change, asked in [
        ({"panel": harness.panel(template="{{ text | lower }}")}, [1]),
        ({"panel": harness.panel(task="seed = 1")}, [0, 1]),
        ({"variants": ["label-only"]}, [0, 1]),
        ({"backends": {"a": server.backend | {"extra_body": {"top_p": 0.5}}}}, [0, 1]),
        ({"concurrency": 1}, []),
    ]:
        server.calls.clear()
        result = label_jobs.label(server, queue, resume=True, **change)
        assert sorted(times_sent(server)) == asked
        assert ("The request has changed" in str(result)) == (len(asked) == 2)
        assert label_jobs.is_right(2)


def test_a_raised_cap_keeps_the_valid_answers_and_a_lowered_one_does_not(harness, label_jobs):
    def script(call):
        is_cut = rows_in(call) == [3] and call.body["max_tokens"] < 500
        return call.answer(text_for(call.body), finish="length" if is_cut else "stop")

    server, queue = harness.mock(script, engine="vllm"), label_jobs.queue()
    label_jobs.label(server, queue, panel=harness.panel(task="max_tokens = 100"))
    for cap, rows in [(500, 1), (50, 20)]:
        server.calls.clear()
        label_jobs.label(
            server, queue, panel=harness.panel(task=f"max_tokens = {cap}"), resume=True
        )
        assert len(times_sent(server)) == rows


def test_outputs_share_a_journal_but_models_share_no_answer(harness, label_jobs, server):
    def label(backend, rows, name):
        shared = {"journal": label_jobs.folder / "all.journal", "output": label_jobs.folder / name}
        return label_jobs.label(backend, rows, **shared).to_dict()["reused"]

    assert label(server, 20, "week1.csv") == 0
    assert label(server, 30, "week2.parquet") == 20
    assert label(harness.mock(answer_correctly, engine="vllm"), 30, "elsewhere.csv") == 0
    assert [path.name for path in label_jobs.folder.glob("*.journal")] == ["all.journal"]


def test_resuming_without_a_journal_says_that_it_starts_anew(label_jobs, server):
    assert "There was no job to resume" in str(label_jobs.label(server, resume=True))
    assert "There was no job" not in str(label_jobs.label(server, resume=True))


def test_damage_in_a_journal_is_mended_or_named(label_jobs, server):
    def damage(statement):
        with closing(sqlite3.connect(f"{label_jobs.output}.journal")) as database, database:
            database.execute(statement)

    label_jobs.label(server, queue := label_jobs.queue())
    damage("UPDATE answers SET content = '[\"neg' WHERE content LIKE '%negative%'")
    assert "7 answers in the journal had been damaged" in str(
        label_jobs.label(server, queue, resume=True)
    )
    assert label_jobs.is_right()
    damage("UPDATE job SET head = '{'")
    with pytest.raises(evalkit.InputError, match="is damaged"):
        label_jobs.label(server, queue, resume=True)


def test_a_file_that_is_no_journal_is_left_alone(label_jobs, server):
    with closing(sqlite3.connect(theirs := label_jobs.folder / "shop.db")) as database, database:
        database.execute("CREATE TABLE orders (id)")
    for path in (theirs, queue := label_jobs.queue()):
        before = path.read_bytes()
        with pytest.raises(evalkit.InputError, match="journal"):
            label_jobs.label(server, queue, journal=path)
        assert path.read_bytes() == before


def test_a_read_only_folder_is_called_that(label_jobs, server, monkeypatch):
    queue = label_jobs.queue()
    monkeypatch.setattr(os, "access", lambda *_: False)  # a real one would not stop root
    with pytest.raises(
        evalkit.InputError, match=f"cannot write to {label_jobs.folder}: it is read-only"
    ):
        label_jobs.label(server, queue)


def test_a_second_queue_is_not_taken_for_a_race_file(label_jobs, cli):
    refused = cli(
        "label", label_jobs.queue(), label_jobs.queue(), "-o", "out.csv", "--panel", "demo"
    )
    assert (refused.code, "takes one queue at a time" in refused.err) == (2, True)


def test_a_job_that_moves_says_so_and_lends_its_answers_to_no_other(harness, label_jobs):
    here, there = harness.mock(answer_correctly), harness.mock(answer_correctly)
    shared = {"journal": label_jobs.folder / "all.journal"}
    label_jobs.label(here, 4, **shared)
    moved = label_jobs.label(there, 8, resume=True, **shared).to_dict()
    assert (moved["reused"], "began at another address" in moved["warnings"][0]) == (4, True)
    for backend, name, reused in [(here, "a.csv", 4), (there, "b.csv", 0)]:
        result = label_jobs.label(backend, 8, output=label_jobs.folder / name, **shared)
        assert result.to_dict()["reused"] == reused


def test_a_refused_resume_under_another_models_name_deletes_nothing(harness, label_jobs):
    async def script(call):
        if len(server.calls) > 40 and not is_renewed:
            return call.refuse(401)
        return await answer_correctly(call)

    server, queue, is_renewed = harness.mock(script), label_jobs.queue(100), False
    with pytest.raises(evalkit.EvalkitError, match="refuses the account"):
        label_jobs.label(server, queue)
    with pytest.raises(evalkit.InputError, match="cannot resume"):
        label_jobs.label(server, queue, resume=True, model="other")
    is_renewed = True
    assert label_jobs.label(server, queue, resume=True).to_dict()["reused"] > 25
