"""Reaching a hosted API or a gateway: its address, its key and its list of models."""

import ssl

import pytest
import trustme
from aiohttp import web

import evalkit
from evalkit import clock
from evalkit.servers import machine as gpu
from tests.support.helpers import codes, findings


def checked(harness, backend):
    return evalkit.check(panel=harness.panel(), backends={"a": backend}, quiet=True).to_dict()


def cause_of(harness, backend):
    return findings(checked(harness, backend), "unusable")[0]["message"]


@pytest.mark.parametrize("lists", [True, False])
@pytest.mark.parametrize(
    ("typed", "prefix"),
    [
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/api/paas/v4", "/api/paas/v4"),
        ("/inference", "/inference"),
        ("/behind/a/proxy", "/behind/a/proxy/v1"),
    ],
)
def test_a_base_url_is_used_as_the_server_needs_it(harness, typed, prefix, lists):
    server = harness.mock(prefix=prefix, routes={} if lists else {f"{prefix}/models": None})
    server.backend |= {"url": server.url + typed, "model": "m"}
    assert harness.condition(server, preflight=True)["valid"] == 12


@pytest.mark.parametrize("status", [401, 403])
def test_a_key_that_may_chat_but_not_list_is_enough(harness, status):
    server = harness.mock(routes={"/v1/models": lambda: web.Response(status=status)})
    assert "--model" in cause_of(harness, server.backend)
    assert checked(harness, server.backend | {"model": "m"})["ok"]


def test_a_gateway_that_answers_500_without_its_key_gets_a_hint(harness):
    server = harness.mock(routes={"/v1/models": lambda: web.Response(status=500)})
    assert "--api-key-env" in cause_of(harness, server.backend)


def test_a_key_that_may_not_chat_is_named_as_the_cause(harness):
    async def script(call):
        call.refuse(401, "bad key")

    assert "--api-key-env" in cause_of(harness, harness.mock(script).backend)


def test_an_azure_deployment_gets_its_key_its_version_and_its_name(harness, monkeypatch):
    monkeypatch.setenv("AZURE_KEY", "0123456789abcdef")
    server = harness.mock(prefix=(prefix := "/openai/deployments/labeller"))
    server.backend |= {"url": f"{server.url}{prefix}?api-version=2", "api_key_env": "AZURE_KEY"}
    assert not codes(harness.report(server, preflight=True))
    call = server.scored[0]
    assert call.request.headers["api-key"] == "0123456789abcdef"
    assert (call.request.query["api-version"], call.body["model"]) == ("2", "labeller")


def test_geminis_prefix_is_no_other_model(harness):
    server = harness.mock(routes={"/v1/models": {"data": [{"id": "models/gemini"}, {"id": "x"}]}})
    assert not codes(checked(harness, server.backend | {"model": "gemini"}))


def test_a_chat_request_decides_on_a_model_that_is_not_listed(harness):
    async def script(call):
        if call.body["model"] == "typo":
            return call.refuse(404, "no such model")
        return await call.answer(says={"model": "m" if call.body["model"] == "any" else "big"})

    backend = harness.mock(script).backend
    aliased = checked(harness, backend | {"model": "alias"})
    assert (aliased["ok"], codes(aliased)) == (True, {"unlisted_model"})
    assert "does not list that model" in cause_of(harness, backend | {"model": "typo"})
    assert "has no model 'any'" in cause_of(harness, backend | {"model": "any"})


def test_one_429_on_the_list_hides_no_engine(harness):
    server = harness.mock(engine="vllm")
    listing = server.routes["/v1/models"]
    server.routes["/v1/models"] = lambda: (
        web.Response(status=429) if len(server.hits) % 2 and clock.now() < 5 else listing
    )
    assert checked(harness, server.backend)["backends"][0]["identity"]["engine"] == "vllm"


def test_a_server_that_is_loading_its_model_is_waited_for(harness):
    server = harness.mock(engine="llamacpp")
    listing, loading = server.routes["/v1/models"], {"error": {"message": "Loading model"}}
    server.routes["/v1/models"] = lambda: (
        listing if clock.now() > 40 else web.json_response(loading, status=503)
    )
    assert checked(harness, server.backend)["backends"][0]["identity"]["engine"] == "llamacpp"


def test_a_router_is_asked_about_the_model_itself(harness):
    routes = {
        "/v1/models": {"data": [{"id": name, "owned_by": "llamacpp"} for name in ("a", "b")]},
        "/props": {"role": "router", "model_path": "none"},
        "/props?model=b": {"model_path": "/models/b.gguf", "total_slots": 3},
    }
    backend = harness.mock(routes=routes).backend | {"model": "b"}
    identity = checked(harness, backend)["backends"][0]["identity"]
    assert (identity["source"], identity["slots"]) == ("b.gguf", 3)


def test_an_ollama_cloud_model_gets_no_gpu_credit_and_is_never_unloaded(harness, monkeypatch):
    def read_into(sample, _):
        sample.gpu_bytes = 2**30

    monkeypatch.setattr(gpu, "gpu_devices", lambda: ["one"])
    monkeypatch.setattr(gpu, "describe_gpus", dict)
    monkeypatch.setattr(gpu, "add_gpu_readings", read_into)
    tags = {"models": [{"name": "smol135", "remote_host": "https://ollama.com:443"}]}
    server = harness.mock(engine="ollama", routes={"/api/tags": tags})
    assert harness.condition(server)["gpu_gib"] is None
    assert server.unloads == 0


@pytest.mark.parametrize("model", [None, "smol135"])
def test_an_ollama_without_models_names_the_variable(harness, model):
    routes = {"/api/tags": {"models": []}, "/v1/models": {"data": None}}
    backend = {"url": harness.mock(engine="ollama", routes=routes).url, "model": model}
    assert "OLLAMA_MODELS" in cause_of(harness, backend)


@pytest.mark.parametrize("client", ["evalkit", "openai"])
def test_a_private_authority_is_named_and_then_trusted(harness, tmp_path, monkeypatch, client):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    server = harness.mock(tls=tls)
    server.backend["client"] = client
    assert "SSL_CERT_FILE" in cause_of(harness, server.backend)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert harness.condition(server)["valid"] == 12
