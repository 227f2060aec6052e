"""Servers that refuse the system role."""

import json
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest

import evalkit
from evalkit.task.request import Request
from evalkit.task.task import Decoding
from tests.label.conftest import LabelJobs
from tests.servers.preflight.test_refusals import JsonOnly, by_the_prompt, form_of, taking
from tests.servers.preflight.test_without_streams import refusing_streams
from tests.support.helpers import LABELS, write_panel
from tests.support.mock import DONE, delta, event
from tests.support.shaped import answer_correctly


@pytest.fixture
def jobs(harness):
    return LabelJobs(harness)


def without_the_role(then=answer_correctly, status=400):
    async def script(call):
        if call.body["messages"][0]["role"] == "system":
            return call.refuse(status, "Developer instruction is not enabled")
        return await then(call)

    return script


def says_so(result):
    return any("refuses the system role" in warning for warning in result.to_dict()["warnings"])


@pytest.mark.parametrize(
    ("script", "engine"),
    [
        (without_the_role(), None),
        (without_the_role(status=500), "llamacpp"),
        (without_the_role(taking()), None),
        (without_the_role(refusing_streams("json_schema")), None),
    ],
)
def test_the_rubric_is_moved_and_a_resumed_job_follows(harness, jobs, script, engine):
    server = harness.mock(script, engine=engine)
    queue = jobs.queue()
    assert says_so(jobs.label(server, queue, limit=4))
    server.calls.clear()
    assert says_so(jobs.label(server, queue, resume=True))
    assert jobs.is_right()
    assert all(call.prompt.startswith("Label it.\n\n") for call in server.calls)


def test_a_runs_setup_is_followed(harness, jobs):
    server = harness.mock(without_the_role())
    assert says_so(jobs.label(server, use=harness.run(server, preflight=True).path))
    assert jobs.is_right()


def test_the_rubric_stays_ahead_of_examples():
    request = Request(("1",), "Rubric", "Item", None, Decoding(), earlier=(("Q", "A"),))
    texts = [message["content"] for message in request.with_rubric_in_prompt().messages()]
    assert texts == ["Rubric\n\nQ", "A", "Item"]


def test_a_users_own_request_is_never_rewritten(harness):
    system = {"role": "system", "content": "Label it."}
    bodies = [
        {"model": "m", "messages": [system, {"role": "user", "content": f"item {n}"}]}
        for n in range(4)
    ]
    lines = [json.dumps({"custom_id": str(n), "body": body}) for n, body in enumerate(bodies)]
    (batch := harness.folder / "batch.jsonl").write_text("\n".join(lines))
    server = harness.mock(without_the_role())
    with pytest.raises(evalkit.EvalkitError, match="move your requests' system message"):
        evalkit.label(batch, labels=LABELS, backends={"a": server.backend}, quiet=True)


class UserOnly(JsonOnly):
    """It also ends each stream with the whole message, which the program must pass over."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body["messages"][0]["role"] == "system" or form_of(body) != "prompt":
            return self.reply(400, b"Bad request")
        self.server.bodies.append(body)
        text = by_the_prompt(body, "{}")
        end = event(choices=[{"message": {"content": text}, "finish_reason": "stop"}])
        return self.reply(200, delta(content=text) + end + DONE)


@pytest.mark.parametrize("shape", ["default", "packed-2"])
def test_the_exported_program_sends_the_same(tmp_path, shape):
    panel = write_panel(tmp_path / "panel", 4, task=f'shape = "{shape}"')
    with ThreadingHTTPServer(("127.0.0.1", 0), UserOnly) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            backends = {"a": f"http://127.0.0.1:{server.server_port}"}
            settings = {"concurrency": 1, "repeats": 1, "warmup": 0, "quiet": True}
            run = evalkit.run(panel=panel, backends=backends, output=tmp_path / "run", **settings)
            request = run.report().to_dict()["recommendation"]["request"]
            program = [sys.executable, "-c", request["python"]]
            printed = subprocess.run(program, capture_output=True, check=True, timeout=60).stdout
        finally:
            server.shutdown()
    assert server.bodies[-1] == request["body"]
    assert json.loads(printed.splitlines()[0])["label"] == LABELS[0]
