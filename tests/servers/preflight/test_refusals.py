"""Servers that refuse the schema, some rows, or every request."""

import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import evalkit
from evalkit.task.schema import unfenced
from tests.label.conftest import LabelJobs
from tests.support.helpers import LABELS, SCHEMA, codes, findings, labelled, number_of, write_panel
from tests.support.mock import DONE, delta
from tests.support.shaped import answer_correctly

UNAVAILABLE = "This response_format type is unavailable now"
NO_CREDIT = "Your balance is too low. " + "See the page on plans and billing. " * 9 + "Top it up."


@pytest.fixture
def jobs(harness):
    return LabelJobs(harness)


def form_of(body):
    if "format" in body:
        return "json_object" if body["format"] == "json" else "json_schema"
    return body.get("response_format", {}).get("type", "prompt")


def by_the_prompt(body, fence="```json\n{}\n```"):
    """What a model writes that nothing constrains. It knows only what its messages say."""
    told = json.dumps(body["messages"])
    numbers = [int(n) for n in re.findall(r"item (\d+)", body["messages"][-1]["content"])]
    if not all(label in told for label in LABELS):
        text = '{"sentiment": "good"}'
    elif "<item key" in told:
        text = json.dumps({str(key): LABELS[n % 3] for key, n in enumerate(numbers, 1)})
    elif "Each label has a letter" in told:
        text = json.dumps({"letter": "ABC"[numbers[0] % 3]})
    else:
        text = labelled(LABELS[numbers[0] % 3])
    return text if form_of(body) == "json_object" else fence.format(text)


def taking(*forms, status=400, **style):
    async def script(call):
        form = form_of(call.body)
        if form not in (*forms, "prompt"):
            return call.refuse(status, UNAVAILABLE)
        if form == "json_schema":
            return await answer_correctly(call)
        if form == "json_object" and "json" not in str(call.body["messages"]):
            return call.refuse(400, "'messages' must contain the word 'json'")
        return await call.answer(by_the_prompt(call.body, **style))

    return script


def filtering(is_refused, script=answer_correctly, status=400):
    async def filtered(call):
        if any(map(is_refused, map(int, re.findall(r"item (\d+)", str(call.body["messages"]))))):
            return call.refuse(status, "Input data may contain inappropriate content")
        return await script(call)

    return filtered


def forms_for_rows(server):
    return {form_of(call.body) for call in server.calls if "waits" in call.prompt}


def says_so(result):
    return sum("schema is not enforced" in warning for warning in result.to_dict()["warnings"]) == 1


@pytest.mark.parametrize(
    ("engine", "status"), [(None, 400), (None, 404), (None, 500), ("vllm", 422), ("ollama", 400)]
)
def test_a_race_falls_back_to_json_mode_and_a_job_sends_the_same(harness, jobs, engine, status):
    server = harness.mock(taking("json_object", status=status), engine=engine)
    run = harness.run(server, preflight=True)
    report = run.report().to_dict()
    assert (report["conditions"][0]["accuracy"], codes(report)) == (1, {"schema_not_enforced"})
    assert re.search(f"JSON mode.*{UNAVAILABLE}", report["findings"][0]["message"])
    stored = json.loads((run.path / "manifest.json").read_text())["backends"]["a"]
    assert stored["schema_fallback"] == "json_object"
    server.calls.clear()
    assert says_so(jobs.label(server, use=run.path))
    assert jobs.is_right()
    assert {form_of(call.body) for call in server.calls} == {"json_object"}


def test_check_and_tune_say_that_the_schema_is_not_enforced(harness):
    settings = {"backends": {"a": harness.mock(taking("json_object")).backend}, "concurrency": 2}
    checked = evalkit.check(panel=harness.panel(), **settings).to_dict()
    assert (codes(checked), checked["backends"][0]["usable"]) == ({"schema_not_enforced"}, True)
    tuned = evalkit.tune(panel=harness.panel(), output=harness.folder / "tune", **settings)
    assert "schema_not_enforced" in codes(tuned.to_dict())


@pytest.mark.parametrize("shape", ["default", "packed-3", "letter"])
@pytest.mark.parametrize("forms", [["json_object"], []])
def test_a_job_labels_every_row_and_resumes_in_the_same_form(harness, jobs, forms, shape):
    server = harness.mock(taking(*forms))
    queue = jobs.queue()
    assert says_so(jobs.label(server, queue, variants=[shape], limit=9))
    server.calls.clear()
    assert says_so(jobs.label(server, queue, variants=[shape], resume=True))
    assert jobs.is_right()
    assert {form_of(call.body) for call in server.calls} == {*(forms or ["prompt"])}


def test_a_race_repairs_no_fence_and_its_remedy_labels_the_rows(harness, jobs):
    server = harness.mock(taking())
    report = harness.report(server, preflight=True)
    assert report["conditions"][0]["outcomes"] == {"invalid_json": 12}
    assert "`evalkit label`" in findings(report, "schema_not_enforced")[0]["remedy"]
    assert "omit" not in str(report["findings"])
    jobs.label(server)
    assert jobs.is_right()


@pytest.mark.parametrize(
    ("fence", "outcome"),
    [
        ("\n```\n{}\n```\n", "valid"),
        ("```JSON {} ```", "valid"),
        ("Here it is:\n```json\n{}\n```", "invalid_json"),
        ("```json\n{0}\n```\n```json\n{0}\n```", "invalid_json"),
        ("```json\n[{}]\n```", "schema_violation"),
    ],
)
def test_only_one_whole_fenced_value_is_read_and_it_is_validated(harness, jobs, fence, outcome):
    jobs.label(harness.mock(taking(fence=fence)), 3)
    assert jobs.column("outcome") == [outcome] * 3


@pytest.mark.parametrize("text", ["`" * 200_000, "```" + " " * 200_000, "```a" + "`` " * 70_000])
def test_a_runaway_fence_is_read_quickly(text):
    assert unfenced(text) == text


def test_a_schema_that_is_refused_for_a_keyword_falls_back_too(harness, jobs):
    async def script(call):
        if "minLength" in str(call.body.get("response_format")):
            return call.refuse(400, "Invalid schema: minLength is not permitted")
        return await taking("json_schema", "json_object")(call)

    rationale = {"rationale": {"type": "string", "minLength": 1}}
    panel = harness.panel(schema=SCHEMA | {"properties": SCHEMA["properties"] | rationale})
    result = jobs.label(server := harness.mock(script), panel=panel)
    assert "minLength is not permitted" in result.to_dict()["warnings"][0]
    assert (jobs.is_right(), forms_for_rows(server)) == (True, {"json_object"})


def test_json_mode_is_found_where_an_answer_that_the_cap_cuts_is_refused(harness, jobs):
    async def script(call):
        cap = call.body.get("max_tokens", 0)
        if not cap or (form_of(call.body) == "json_object" and cap < 50):
            return call.refuse(400, "Failed to generate JSON")
        return await taking("json_object")(call)

    jobs.label(server := harness.mock(script))
    assert (jobs.is_right(), forms_for_rows(server)) == (True, {"json_object"})


@pytest.mark.parametrize("failures", range(1, 12))
def test_a_passing_failure_costs_no_schema(harness, jobs, failures):
    async def script(call):
        if len(server.calls) <= failures:
            return call.refuse(500, "oops")
        return await taking("json_schema", "json_object")(call)

    jobs.label(server := harness.mock(script), 3)
    assert forms_for_rows(server) == {"json_schema"}


def without_a_rubric(panel):
    task = panel / "task.toml"
    task.write_text(task.read_text().replace("Label it.", ""))
    return panel


def test_a_users_own_request_is_never_rewritten_and_its_remedy_works(harness):
    asked = {"type": "json_schema", "json_schema": {"name": "mine", "schema": SCHEMA}}
    lines = [
        {
            "custom_id": str(n),
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {
                "model": "m",
                "messages": [{"role": "user", "content": f"item {n} waits"}],
                "response_format": asked,
            },
        }
        for n in range(6)
    ]
    (batch := harness.folder / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    server = harness.mock(taking("json_object"))
    settings = {"backends": {"a": server.backend}, "quiet": True}
    with pytest.raises(evalkit.EvalkitError, match=r"rejects response_format.*sent as written"):
        evalkit.label(batch, **settings)
    assert not any("JSON Schema" in str(call.body["messages"]) for call in server.calls)
    for line in lines:
        del line["body"]["response_format"]
        line["body"]["messages"].insert(0, {"role": "system", "content": f"One of {LABELS}"})
    batch.write_text("\n".join(map(json.dumps, lines)))
    server.script = lambda call: call.answer('```json\n{"label": "neutral"}\n```')
    rows = evalkit.label(batch, labels=LABELS, **settings).to_pandas()
    assert list(rows["predicted_label"]) == ["neutral"] * 6


def test_credit_that_runs_out_in_the_preflight_costs_no_variant(harness):
    async def script(call):
        if any("<item key" in earlier.prompt for earlier in server.calls):
            return call.refuse(400, NO_CREDIT)
        return await answer_correctly(call)

    server = harness.mock(script)
    with pytest.raises(evalkit.EvalkitError, match="Top it up"):
        harness.run(server, variants=["packed-3"], preflight=True)


class JsonOnly(BaseHTTPRequestHandler):
    """The program blocks, so this has a thread of its own."""

    def do_GET(self):
        self.reply(200, b'{"data": [{"id": "m"}]}' if self.path == "/v1/models" else b"{}")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if form_of(body) not in self.server.forms:
            return self.reply(400, UNAVAILABLE.encode())
        self.server.bodies.append(body)
        text = by_the_prompt(body, self.server.fence)
        return self.reply(200, delta("stop", content=text) + DONE)

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("form", "shape"), [("json_object", "packed-2"), ("prompt", "default")])
def test_the_exported_program_sends_the_same_form(tmp_path, form, shape):
    panel = without_a_rubric(write_panel(tmp_path / "panel", 4, task=f'shape = "{shape}"'))
    with ThreadingHTTPServer(("127.0.0.1", 0), JsonOnly) as server:
        server.forms, server.bodies, server.fence = {form, "prompt"}, [], "{}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            backends = {"a": f"http://127.0.0.1:{server.server_port}"}
            settings = {"concurrency": 1, "repeats": 1, "warmup": 0, "quiet": True}
            run = evalkit.run(panel=panel, backends=backends, output=tmp_path / "run", **settings)
            request = run.report().to_dict()["recommendation"]["request"]
            server.fence = "```json\n{}\n```"
            program = [sys.executable, "-c", request["python"]]
            printed = subprocess.run(program, capture_output=True, check=True, timeout=60).stdout
        finally:
            server.shutdown()
    assert (server.bodies[-1], form_of(request["body"])) == (request["body"], form)
    assert json.loads(printed.splitlines()[0])["label"] == LABELS[0]


@pytest.mark.parametrize("status", [400, 403, 451])
@pytest.mark.parametrize("answered", [range(1, 12), range(9, 12), [3]], ids=len)
def test_rows_that_a_filter_refuses_say_nothing_of_the_request(harness, jobs, answered, status):
    async def script(call):
        if "max_completion_tokens" in call.body:
            return call.refuse(400, "unsupported parameter")
        return await answer_correctly(call)

    server = harness.mock(filtering(lambda n: n < 100 and n not in answered, script, status))
    assert jobs.label(server).to_dict()["warnings"] == []
    assert (jobs.is_right(), forms_for_rows(server)) == (True, {"json_schema"})


@pytest.mark.parametrize("shape", ["letter", "prefilled", "packed-4"])
def test_a_filter_costs_no_shape(harness, jobs, shape):
    server = harness.mock(filtering(lambda n: n < 100 and n % 4 != 3), engine="vllm")
    assert jobs.label(server, variants=[shape]).to_dict()["warnings"] == []
    assert jobs.is_right()
    assert ("structured_outputs" in server.calls[-1].body) == (shape != "packed-4")


def test_a_refused_schema_is_found_behind_refused_rows(harness, jobs):
    server = harness.mock(filtering(lambda n: n < 90, taking("json_object")))
    assert says_so(jobs.label(server, panel=harness.panel(100)))
    assert (jobs.is_right(), forms_for_rows(server)) == (True, {"json_object"})


@pytest.mark.parametrize(
    ("is_refused", "code"),
    [
        (lambda call: number_of(call) == 11, "failures"),
        (lambda call: len(call.prompt) > len("12345678 item 9 is here"), "prompt_truncated"),
    ],
)
def test_the_longest_item_is_too_long_only_if_other_text_of_its_size_is(harness, is_refused, code):
    async def script(call):
        return call.refuse(400, "Bad request") if is_refused(call) else await call.answer()

    backends = {"a": harness.mock(script).backend}
    assert codes(evalkit.check(panel=harness.panel(), backends=backends).to_dict()) == {code}


@pytest.mark.parametrize("answers", [0, 1, 2, 3])
@pytest.mark.parametrize("forms", [["json_schema"], ["json_object"]])
@pytest.mark.parametrize("confidence", [False, True])
def test_spent_credit_is_quoted_whole_without_advice(harness, jobs, answers, forms, confidence):
    async def script(call):
        if (
            sum(
                earlier.reply is not None and earlier.reply.status == 200
                for earlier in server.calls
            )
            >= answers
        ):
            return call.refuse(400, NO_CREDIT)
        return await taking(*forms)(call)

    server = harness.mock(script)
    with pytest.raises(evalkit.EvalkitError) as raised:
        jobs.label(server, confidence=confidence)
    assert str(raised.value).endswith(NO_CREDIT)
    assert not re.search("rejects|confidence|omit", str(raised.value))
    assert len(server.calls) < 100


def test_a_tune_of_private_rows_exports_the_schema_in_the_prompt(harness, jobs):
    backends = {"a": harness.mock(taking("json_object")).backend}
    settings = {"concurrency": 2, "output": harness.folder / "tune", "quiet": True}
    evalkit.tune(rows=jobs.queue(80), text="text", labels=LABELS, backends=backends, **settings)
    assert "JSON Schema" in evalkit.make_report(settings["output"]).render("python")
