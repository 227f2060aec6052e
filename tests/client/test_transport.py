"""Ways in which an HTTP client has distorted a benchmark."""

import asyncio

import pytest
from pytest import approx

from tests.support.helpers import number_of

pytestmark = pytest.mark.usefixtures("each_transport")


@pytest.mark.parametrize(("status", "headers"), [(503, {}), (307, {"Retry-After": "0"})])
def test_nothing_is_retried_or_redirected(harness, status, headers):
    async def script(call):
        await asyncio.sleep(0.01)
        call.refuse(status, Location="/v1/chat/completions", **headers)

    server = harness.mock(script)
    assert harness.condition(server)["outcomes"] == {"server_error": 12}
    assert len(server.calls) == 12


def test_no_connection_pool_caps_the_concurrency(harness):
    barrier = asyncio.Barrier(128)

    async def script(call):
        await barrier.wait()
        await call.answer()

    settings = {"concurrency": 128, "method": "batch", "timeout": 5}
    condition = harness.condition(harness.mock(script), panel=harness.panel(128), **settings)
    assert condition["valid"] == condition["client"]["peak_concurrency"] == 128


def test_our_deadline_ends_a_stall_and_a_drip_and_their_time_counts(harness):
    async def script(call):
        if number_of(call) == 0:
            await asyncio.sleep(1000)
        while number_of(call) == 1:
            await call.send(b": still here\n\n", 0.5)
        await call.answer()

    report = harness.report(harness.mock(script), timeout=4)
    assert report["conditions"][0]["outcomes"] == {"timeout": 2, "valid": 10}
    assert report["conditions"][0]["valid_per_s"] == approx(10 / (2 * 4 + 10 * 0.2))
    assert "client timeout" in report["examples"][0]["cause"]
    assert report["runs"][0]["timeout_s"] == 4


def test_a_request_may_take_longer_than_the_libraries_defaults(harness, monkeypatch):
    monkeypatch.setattr("evalkit.execution.sender._TICK_S", 60)
    server = harness.mock(lambda call: call.answer(wait=700, write=700))
    assert harness.condition(server, panel=harness.panel(1))["valid"] == 1


def test_a_proxy_is_used_only_where_the_backend_names_it(harness, monkeypatch):
    proxy, server = harness.mock(), harness.mock()
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
        monkeypatch.setenv(name, proxy.url)
    harness.run(server, preflight=True)
    assert len(server.scored) == 12
    assert proxy.hits == []
    server.backend["proxy"] = proxy.url
    run = harness.run(server)
    assert len(proxy.scored) == 12
    assert proxy.url in (run.path / "manifest.json").read_text()
