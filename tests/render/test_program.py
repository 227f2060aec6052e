"""The exported program sends the measured request, and reads the labels that evalkit read."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import evalkit
from tests.support.helpers import write_panel
from tests.support.mock import DONE, captures, delta, ndjson
from tests.support.shaped import text_for

SECRETS = {"API_KEY": "key-0123456789", "HEADER_X_TEAM": "team-blue", "QUERY_SIG": "sig-0123456789"}


class Guarded(BaseHTTPRequestHandler):
    """It needs a key, a header and a query. The program blocks, so this has a thread of its own."""

    def do_GET(self):
        self.reply(self.server.routes.get(self.path.partition("?")[0], {}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not body.get("messages"):
            return self.reply({})
        self.server.bodies.append({key: body[key] for key in body if key != "cache_salt"})
        if "refuse" in json.dumps(body["messages"]):
            return self.send_error(400)
        text = text_for(body)
        if "/api/chat" in self.path:
            return self.reply(ndjson(message={"content": text}, done=True))
        if body["stream"]:
            return self.reply(delta("stop", content=text) + DONE, "text/event-stream")
        return self.reply({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})

    def reply(self, content, kind="application/json"):
        is_allowed = (
            self.headers["Authorization"] == f"Bearer {SECRETS['API_KEY']}"
            and self.headers["X-Team"] == SECRETS["HEADER_X_TEAM"]
            and f"version=2&sig={SECRETS['QUERY_SIG']}" in self.path
        )
        self.send_response(200 if is_allowed else 401)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def guarded():
    with ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("engine", "shape", "stream"),
    [
        ("openai", "default", True),
        ("openai", "letter", False),
        ("vllm", "prefilled", True),
        ("vllm", "packed-2", False),
        ("ollama", "letter", True),
        ("ollama", "packed-2", False),
    ],
)
def test_it_is_the_measured_request_with_its_secrets_as_variables(
    guarded, tmp_path, cli, monkeypatch, engine, shape, stream
):
    monkeypatch.setenv("API_KEY", SECRETS["API_KEY"])
    guarded.routes = {"/api/tags": captures("ollama")["get_api_tags"]["body"]}
    backend = {
        "url": f"http://127.0.0.1:{guarded.server_port}/v1?version=2&sig={SECRETS['QUERY_SIG']}",
        "headers": {"X-Team": SECRETS["HEADER_X_TEAM"]},
        "api_key_env": "API_KEY",
        "max_per_minute": 60_000,
    } | {"engine": engine, "model": "smol135", "stream": stream}
    text, template = "item {} ''' \"\"\" {{ 7*7 }}\n\\", "Text: {{ fields.text }}"
    panel = write_panel(
        tmp_path / "panel", 3, task=f'shape = "{shape}"', text=text, template=template
    )
    settings = {"concurrency": 1, "repeats": 1, "warmup": 0, "preflight": False, "quiet": True}
    run = evalkit.run(panel=panel, backends={"a": backend}, output=tmp_path / "run", **settings)
    assert cli("report", run.path, "-o", "label.py").code == 0
    source = (tmp_path / "label.py").read_text()
    assert not any(secret in source for secret in SECRETS.values())

    command = [sys.executable, "label.py"]
    printed = subprocess.check_output(command, env=os.environ | SECRETS, text=True).splitlines()
    assert guarded.bodies[-1] == run.report().to_dict()["recommendation"]["request"]["body"]
    labels = [json.loads(line)["label"] for line in printed]
    assert labels == run.responses["label"].tolist()[: 2 if shape == "packed-2" else 1]

    def with_items(items):
        edited = re.sub(r"(?ms)^items = .*?(?=^ids = )", lambda _: f"items = {items}\n", source)
        (tmp_path / "label.py").write_text(edited)
        return subprocess.run(command, env=os.environ | SECRETS, text=True, capture_output=True)

    if shape == "letter":
        done = with_items([{"id": "x", "text": "item 1 refuse"}, {"text": "item 2"}])
        assert list(map(json.loads, done.stdout.splitlines())) == [
            {"id": "x", "error": "HTTP 400"},
            {"id": 1, "label": "neutral"},
        ]
        sent, misnamed = len(guarded.bodies), with_items([{"text": "item 1"}, {"txt": "item 2"}])
        assert "Item 1 does not fit the template" in misnamed.stderr
        assert (misnamed.returncode, len(guarded.bodies)) == (1, sent)


@pytest.mark.parametrize("engine", ["vllm", "ollama"])
@pytest.mark.parametrize("is_too_early", [False, True])
def test_it_asks_again_in_full_where_an_answer_ended_too_early(
    guarded, tmp_path, monkeypatch, capsys, engine, is_too_early
):
    def stopped(body):
        text = whole_text(body)
        if body.get("options", body).get("stop"):
            return text[:5] if is_too_early else text.partition(",")[0]
        return text

    whole_text = text_for
    monkeypatch.setitem(globals(), "text_for", stopped)
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    guarded.routes = {"/api/tags": captures("ollama")["get_api_tags"]["body"]}
    backend = {
        "url": f"http://127.0.0.1:{guarded.server_port}/v1?version=2&sig={SECRETS['QUERY_SIG']}",
        "headers": {"X-Team": SECRETS["HEADER_X_TEAM"]},
        "api_key_env": "API_KEY",
    } | {"engine": engine, "model": "smol135"}
    panel = write_panel(tmp_path / "panel", 3, task='shape = "stop-early"')
    settings = {"concurrency": 1, "repeats": 1, "warmup": 0, "preflight": False, "quiet": True}
    run = evalkit.run(panel=panel, backends={"a": backend}, output=tmp_path / "run", **settings)
    guarded.bodies.clear()
    exec(run.report().render("python"), {})
    assert json.loads(capsys.readouterr().out) == {"id": 0, "label": "positive"}
    assert len(guarded.bodies) == 1 + is_too_early
