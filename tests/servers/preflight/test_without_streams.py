"""Servers that refuse a stream, and answer the same request whole."""

import pytest

import evalkit
from tests.label.conftest import LabelJobs
from tests.servers.preflight.test_refusals import form_of, taking
from tests.support.helpers import codes, findings
from tests.support.shaped import answer_correctly


@pytest.fixture
def jobs(harness):
    return LabelJobs(harness)


def refusing_streams(*forms, then=answer_correctly):
    async def script(call):
        if call.body["stream"] and form_of(call.body) in forms:
            return call.refuse(400, "that does not support streaming")
        return await then(call)

    return script


def says_so(result):
    return any("without streaming" in warning for warning in result.to_dict()["warnings"])


@pytest.mark.parametrize("engine", [None, "vllm"])
@pytest.mark.parametrize("forms", [["json_schema"], ["json_schema", "json_object", "prompt"]])
def test_the_schema_is_kept_and_a_resumed_job_follows(harness, jobs, engine, forms):
    server = harness.mock(refusing_streams(*forms), engine=engine)
    queue = jobs.queue()
    assert says_so(jobs.label(server, queue, limit=4))
    server.calls.clear()
    assert says_so(jobs.label(server, queue, resume=True))
    assert jobs.is_right()
    assert {(form_of(c.body), c.body["stream"]) for c in server.calls} == {("json_schema", False)}


def test_json_mode_is_kept_too(harness, jobs):
    server = harness.mock(refusing_streams("json_object", then=taking("json_object")))
    assert says_so(jobs.label(server))
    assert (jobs.is_right(), form_of(server.calls[-1].body)) == (True, "json_object")


def test_a_race_has_no_first_token_and_its_setup_is_followed(harness, jobs):
    server = harness.mock(refusing_streams("json_schema"))
    run = harness.run(server, preflight=True)
    report = run.report().to_dict()
    assert "does not support streaming" in findings(report, "field_dropped")[0]["message"]
    assert not {"schema_not_enforced", "buffered_stream"} & set(codes(report))
    assert "stream=False" in report["recommendation"]["request"]["python"]
    assert run.responses["ttft_s"].isna().all()
    assert says_so(jobs.label(server, use=run.path))
    assert jobs.is_right()


def test_a_short_outage_costs_no_streams(harness, jobs):
    async def script(call):
        if not any(earlier.body["stream"] is False for earlier in server.calls):
            return call.refuse(500, "down")
        return await answer_correctly(call)

    server = harness.mock(script)
    assert not says_so(jobs.label(server))
    assert server.calls[-1].body["stream"]


def test_a_race_of_token_speed_needs_streams(harness):
    server = harness.mock(refusing_streams("prompt", then=lambda call: call.answer()))
    with pytest.raises(evalkit.EvalkitError, match="rejects stream"):
        evalkit.decode(
            prompt_tokens=[100],
            backends={"a": server.backend},
            output=harness.folder / "d",
            quiet=True,
        )
