"""`stream = false`, and sending through the openai SDK."""

import asyncio
import time

import pytest
from pytest import approx

from tests.support.helpers import codes, number_of
from tests.support.mock import GOOD, delta, event


@pytest.mark.parametrize(
    ("engine", "client"), [(None, "evalkit"), ("ollama", "evalkit"), ("vllm", "openai")]
)
def test_an_unstreamed_answer_has_no_first_token_time(harness, engine, client):
    server = harness.mock(engine=engine)
    server.backend |= {"stream": False, "client": client}
    report = harness.report(server, preflight=True)
    condition = report["conditions"][0]
    assert (condition["valid"], condition["mean_output_tokens"]) == (12, 20)
    assert condition["latency_p50_s"] == approx(0.2)
    assert condition["ttft_p50_s"] is condition["first_answer_p50_s"] is None
    assert not codes(report) - {"one_label"}
    assert not any(call.body["stream"] or "stream_options" in call.body for call in server.calls)


def test_the_virtual_clock_stands_still_while_the_sdk_works_in_a_thread(harness, monkeypatch):
    monkeypatch.setattr("openai._base_client.get_platform", lambda: time.sleep(0.3) or "Linux")
    server = harness.mock()
    server.backend["client"] = "openai"
    condition = harness.condition(server, panel=harness.panel(1))
    assert (condition["valid"], condition["latency_p50_s"]) == (1, approx(0.2))


def test_the_sdk_sends_the_same_request_and_nothing_from_the_environment(harness, monkeypatch):
    proxy, server = harness.mock(), harness.mock(engine="llamacpp")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-someone-else")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-of-someone-else")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Owner: of-someone-else")
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    server.backend |= {"url": f"{server.url}/v1?tenant=7", "headers": {"X-Team": "blue"}}
    harness.run(server, panel=harness.panel(1))
    server.backend["client"] = "openai"
    condition = harness.condition(server, panel=harness.panel(1))
    ours, sdks = server.calls
    assert (condition["valid"], condition["ttft_p50_s"]) == (1, approx(0.1))
    assert sdks.body == ours.body
    assert sdks.request.query["tenant"] == "7"
    assert sdks.request.headers["X-Team"] == "blue"
    assert "OpenAI" in sdks.request.headers["User-Agent"]
    assert "someone-else" not in str(sdks.request.headers)
    assert "Authorization" not in sdks.request.headers
    assert proxy.hits == []


def test_the_sdk_retries_nothing_and_hides_no_failure(harness):
    async def script(call):
        await asyncio.sleep(0.01)
        match number_of(call):
            case 0:
                call.refuse(503)
            case 1:
                await call.send(delta(content=GOOD))
            case 2:
                await call.send(event(error={"message": "engine died"}))
            case 3:
                call.hang_up()
            case 4:
                await call.send(b"data: {broken\n\n")
            case 5:
                await call.send(delta(content="{"), 1000)

    server = harness.mock(script)
    server.backend["client"] = "openai"
    assert harness.run(server, panel=harness.panel(6), timeout=5).responses["outcome"].tolist() == [
        "server_error",
        "incomplete_stream",
        "server_error",
        "connection_error",
        "server_error",
        "timeout",
    ]
    assert len(server.calls) == 6


def test_the_sdk_meets_ollama_at_its_openai_routes(harness):
    server = harness.mock(engine="ollama")
    server.backend["client"] = "openai"
    assert harness.condition(server)["valid"] == 12
    assert not any(call.ollama for call in server.calls)
