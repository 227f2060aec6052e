"""Nothing is lost or overwritten. The kills and the full disk are of real processes."""

import asyncio
import random
import resource
import subprocess
import threading
from contextlib import contextmanager

import pytest

import evalkit
from tests.label.sent import rows_in, times_sent
from tests.support.helpers import EVALKIT, wait_until
from tests.support.mock import Mock
from tests.support.shaped import answer_correctly, text_for


@pytest.mark.usefixtures("trusted_model")
def test_resuming_asks_only_for_the_failed_rows(harness, label_jobs):
    broken = {3, 11}

    async def script(call):
        await (call.answer("{") if broken & {*rows_in(call)} else answer_correctly(call))

    server, queue = harness.mock(script), label_jobs.queue()
    assert label_jobs.label(server, queue).to_dict()["outcomes"]["valid"] == 18
    broken.clear()
    server.calls.clear()
    label_jobs.label(server, queue, resume=True)
    assert label_jobs.is_right()
    assert times_sent(server) == {3: 1, 11: 1}


def test_resuming_refuses_another_model(harness, label_jobs):
    server, queue = harness.mock(answer_correctly, engine="vllm"), label_jobs.queue()
    label_jobs.label(server, queue)
    whole = label_jobs.output.read_bytes()
    with pytest.raises(evalkit.InputError, match="server has changed"):
        label_jobs.label(harness.mock(answer_correctly), queue, resume=True)
    assert label_jobs.output.read_bytes() == whole


def test_resuming_on_an_upgraded_server_goes_on_with_a_warning(harness, label_jobs):
    server, queue = harness.mock(answer_correctly, engine="vllm"), label_jobs.queue()
    label_jobs.label(server, queue)
    server.routes["/version"] = {"version": "9.9"}
    (warning,) = label_jobs.label(server, queue, resume=True).to_dict()["warnings"]
    assert "version 0.32.0 → 9.9" in warning


def test_an_existing_file_is_never_overwritten(harness, label_jobs):
    server, queue = harness.mock(answer_correctly), label_jobs.queue()
    for resume in (False, True):
        with pytest.raises(evalkit.InputError, match="already exists"):
            label_jobs.label(server, queue, output=queue, resume=resume)
    label_jobs.label(server, queue)
    with pytest.raises(evalkit.InputError, match="add --resume, or name another -o"):
        label_jobs.label(server, queue)
    label_jobs.output.write_text("my corrections")
    with pytest.raises(evalkit.InputError, match="was edited"):
        label_jobs.label(server, queue, resume=True)
    label_jobs.output.unlink()
    with pytest.raises(evalkit.InputError, match="add --resume"):
        label_jobs.label(server, queue)


def test_an_input_that_changes_during_the_job_gets_no_output(harness, label_jobs):
    async def script(call):
        if rows_in(call) == [19]:
            queue.write_text(queue.read_text().replace("item 100", "item 500"))
        await answer_correctly(call)

    queue = label_jobs.queue()
    with pytest.raises(evalkit.InputError, match="changed during the job"):
        label_jobs.label(harness.mock(script), queue)
    assert not label_jobs.output.exists()


def test_no_secret_reaches_the_journal_or_the_output(harness, label_jobs, monkeypatch):
    async def script(call):
        if rows_in(call) == [3]:
            return call.refuse(500, call.request.headers["Authorization"])
        return await answer_correctly(call)

    monkeypatch.setenv("KEY", "sk-very-secret-key")
    result = label_jobs.label(harness.mock(script), api_key_env="KEY")
    written = b"".join(path.read_bytes() for path in label_jobs.folder.glob("out*"))
    assert b"very-secret" not in written + result.render("json").encode()


@contextmanager
def in_real_time(script):
    loop, server = asyncio.new_event_loop(), Mock(script)
    listening = server.listening(0)
    loop.run_until_complete(listening.__aenter__())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(listening.__aexit__(None, None, None))
        loop.close()


def start(label_jobs, server, queue, output, **options):
    flags = ["--panel", label_jobs.panel, f"--backend=a={server.url}", "-c", "4", "-o", output]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    command = [*EVALKIT, "label", queue, *flags, "--resume"]
    return subprocess.Popen(command, cwd=label_jobs.folder, **pipes | options)


def test_failures_and_twenty_kills_change_nothing_and_repeat_only_what_was_in_flight(label_jobs):
    chance, answered, failing = random.Random(0), [], 0

    async def script(call):
        if rows_in(call) and chance.random() < failing:
            return call.refuse(503)
        if call.scored:  # A health check sends a marked copy of a row, which is not a repeat.
            answered.extend(rows_in(call))
        return await call.answer(text_for(call.body), wait=0.01 * bool(failing), write=0)

    queue, kills = label_jobs.queue(3000), 0
    with in_real_time(script) as server:
        start(label_jobs, server, queue, "calm.csv").communicate()
        answered.clear()
        failing = 0.03
        for moment in sorted(random.Random(1).sample(range(2700), 20)):
            process = start(label_jobs, server, queue, "out.csv")
            enough = max(moment, len(answered) + 1)
            wait_until(lambda enough=enough: len(answered) >= enough)
            process.kill()
            process.communicate()
            kills += not label_jobs.output.exists()
        start(label_jobs, server, queue, "out.csv").communicate()
    assert kills == 20
    assert label_jobs.output.read_bytes() == (label_jobs.folder / "calm.csv").read_bytes()
    assert len(answered) - 3000 <= (4 + 25) * kills + 25  # in flight, and checks of the model


@pytest.mark.parametrize("room", [500, 30_000, 150_000])
@pytest.mark.usefixtures("trusted_model")
def test_a_full_disk_is_named_leaves_no_part_of_an_output_and_is_resumed(label_jobs, room):
    queue = label_jobs.queue([f"item {100 + n} waits" + " long" * 400 for n in range(100)])
    limit = resource.RLIMIT_FSIZE, (room, room)

    def script(call):
        return call.answer(text_for(call.body), wait=0, write=0, prompt=600)

    with in_real_time(script) as server:
        full = start(
            label_jobs, server, queue, "out.csv", preexec_fn=lambda: resource.setrlimit(*limit)
        )
        errors = full.communicate()[1]
        assert (full.returncode, "--resume" in errors, "Traceback" in errors) == (4, True, False)
        assert [
            path for path in label_jobs.folder.glob("*out.csv*") if "journal" not in path.name
        ] == []
        start(label_jobs, server, queue, "out.csv").communicate()
    assert label_jobs.is_right(100)
    assert times_sent(server).total() <= 104 + 2 * 20  # and two checks of the model


def test_two_jobs_cannot_write_one_output(label_jobs):
    with in_real_time(lambda call: call.answer(wait=60 * bool(rows_in(call)))) as server:
        first = start(label_jobs, server, queue := label_jobs.queue(), "out.csv")
        wait_until(lambda: times_sent(server))
        errors = start(label_jobs, server, queue, "out.csv").communicate()[1]
        first.kill()
        first.communicate()
    assert "another evalkit" in errors
