"""Every remedy is followed on a mock, and the work then succeeds.

A case sets up a fault and yields. The command must then print the remedy, with the case's words.
The rest of the case follows those words, and the same command must succeed without that remedy.
"""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd
import psutil
import pytest
import tomli_w

from evalkit import clock
from evalkit.analysis import remedies
from evalkit.analysis.finding import CODES, Finding
from evalkit.servers.machine import CpuTimes
from tests.support.faults import hanging_up, refusing, writing_junk
from tests.support.helpers import LABELS, SCHEMA, codes, findings, free_port, labelled
from tests.support.hosted import PRICES
from tests.support.managed import managed, race_file
from tests.support.mock import DONE, delta, ndjson, usage
from tests.support.shaped import text_for
from tests.support.stored import right

BOTH = ("run", "label")
ROWS = 12
# These ask for no action, or for a judgement that no command can show.
NO_ACTION = {
    "simulated",
    "variant_skipped",
    "only_decides",
    "example_in_panel",
    "unused_answers",
    "field_dropped",
    "one_label",
    "label_lost",
    "not_like_for_like",
    "shorter_answers",
    "crossover",
}


class User:
    """Runs one verb again and again. `label` has --labels, unless a case gives it the panel."""

    def __init__(self, verb, harness, cli, monkeypatch):
        self.verb = verb
        self.harness = harness
        self.cli = cli
        self.monkeypatch = monkeypatch
        self.backends = {}
        self.runs = 0
        self.queue = "queue.csv"
        self.in_flight = 0  # as the server sees it
        self.panel = harness.panel(ROWS)
        self.write_queue()
        self.flags = {"-c": 1}
        if verb == "label":
            self.flags |= {"--labels": ",".join(LABELS), "--resume": True, "--min-valid": 0.5}
        if verb == "tune":
            self.flags |= {"--labels": ",".join(LABELS), "--rows": "queue.csv"}
            self.flags |= {"--tolerance": 0.3, "--variant": "label-only"}
            self.write_queue(rows=60)
        if verb == "run":
            self.flags |= {"--repeats": 1, "--warmup": 1}

    def write_queue(self, text=lambda n: f"item {n} waits", rows=ROWS):
        lines = ["text", *map(text, range(rows))]
        (self.harness.folder / "queue.csv").write_text("\n".join(lines))

    def serve(self, script=None, name="a", **options):
        async def counting(call):
            self.in_flight += 1
            try:
                await (script or answer)(call)
            finally:
                self.in_flight -= 1

        self.server = self.harness.mock(counting, **options)
        self.backend = self.backends[name] = self.server.backend

    def fail(self, fault, when, **options):
        """Serve with a fault on the requests for which `when` holds."""
        self.serve(lambda call: (fault if when(call) else answer)(call), **options)

    def fail_until_mended(self, fault, when=lambda call: number(call) == 4, **options):
        """Return the means to mend a fault that is the server's own."""
        faults = [fault]
        self.fail(fault, lambda call: faults and when(call), **options)
        return faults.clear

    def edit_task(self, old, new):
        task = self.panel / "task.toml"
        task.write_text(task.read_text().replace(old, new))

    def add_to_task(self, line):
        self.edit_task("rubric =", f"{line}\nrubric =")

    def set_schema(self, **properties):
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        (self.panel / "schema.json").write_text(json.dumps(schema))

    def report_with(self, *limits):
        self.verb = "report"
        self.limits = limits

    def __call__(self, *more):
        if self.verb == "report":
            return self.cli("report", self.output, *self.limits, *more)
        (self.harness.folder / "race.toml").write_text(tomli_w.dumps({"backends": self.backends}))
        if "--resume" not in self.flags:
            self.runs += 1
        self.output = "out.csv" if self.verb == "label" else f"run-{self.runs}"
        words = [self.verb, "race.toml", "-o", self.output]
        if self.verb == "label":
            words.insert(1, self.queue)
        if self.verb == "check":
            del words[2:]
        if self.panel and "--labels" not in self.flags:
            words += ["--panel", self.panel]
        for flag, value in self.flags.items():
            words += [flag] if value is True else [flag, value]
        return self.cli(*words, *more)

    def assert_success(self, ended):
        assert ended.code == 0, ended.out + ended.err
        result = ended.json()
        if self.verb == "label":
            assert result["outcomes"] == {"valid": ROWS}
        elif self.verb == "tune":
            assert result["winner"]["invalid"] == 0
        elif self.verb == "check":
            assert result["ok"]
        else:
            assert result["recommendation"]
            assert all(row["valid"] == row["attempted"] for row in result["conditions"])
            assert not codes(result) & {"failures", "unusable", "incomplete_run"}


@dataclass
class Case:
    name: str
    remedy: str
    words: str
    verb: str
    steps: Callable


CASES = []


def case(remedy, words, verbs):
    def register(steps):
        CASES.extend(Case(steps.__name__, remedy, words, verb, steps) for verb in verbs)
        return steps

    return register


def row(outcome, words, verbs=BOTH, cause=""):
    return case(remedies.remedy_of(outcome, cause), words, verbs)


def finding(code, words, verbs=("run",)):
    return case(CODES[code][1], words, verbs)


def advice(words, verbs=BOTH):
    return case(words, words, verbs)


def answer(call, wait=0.02, write=0.02, **options):
    return call.answer(text_for(call.body), wait=wait, write=write, **options)


def number(call):
    return int(re.search(r"item (\d+)", call.prompt)[1])


def cap(call):
    body = call.body
    return body.get("max_tokens") or body.get("max_completion_tokens")


def said(call):
    return " ".join(str(message["content"]) for message in call.body["messages"])


def saying(text, **options):
    return lambda call: call.answer(text, **options)


def cut_off(call):
    return call.answer('{"label": "' + " " * cap(call), finish="length", completion=cap(call))


async def thinking(call):
    await call.send(delta(reasoning="hmm"))
    await answer(call)


# Rows without a valid answer.


@row("timeout", "raise --timeout")
def a_slow_row(user):
    user.fail(lambda call: answer(call, wait=1), lambda call: number(call) == 4)
    user.flags["--timeout"] = 0.5
    yield
    user.flags["--timeout"] = 20


@row("timeout", "Lower the concurrency")
def a_row_that_is_slow_in_a_crowd(user):
    yield from crowded(user, lambda call: answer(call, wait=1), {"--timeout": 0.5})


def crowded(user, fault, flags=()):
    """One row fails where it comes with over two others, and its retries fail for a while."""
    failing_until = 0

    async def script(call):
        nonlocal failing_until
        await asyncio.sleep(0.01)
        if number(call) == 4 and user.in_flight > 2:
            failing_until = clock.now() + 100
        await (fault if number(call) == 4 and clock.now() < failing_until else answer)(call)

    user.serve(script)
    user.flags |= {"-c": 4, **dict(flags)}
    yield
    user.harness.stall(100)
    user.flags["-c"] = 2


@row("server_error", "try a lower concurrency")
def an_error_in_a_crowd(user):
    yield from crowded(user, refusing(500, "internal error"))


@row("server_error", "Lower the concurrency", cause="CUDA out of memory")
def no_memory_in_a_crowd(user):
    yield from crowded(user, refusing(500, "CUDA out of memory"))


@row("connection_error", "accepts that many connections")
def a_dropped_connection(user):
    mend = user.fail_until_mended(hanging_up)
    yield
    mend()


@row("incomplete_stream", "check any proxy's timeout")
def a_proxy_that_ends_slow_streams(user):
    mend = user.fail_until_mended(lambda call: call.send(delta(content="{"), 1))
    yield
    mend()


@row("refused", "Reword the rubric (--prompt, with --labels)")
def a_refusal(user):
    def refuse(call):
        return call.send(0.1, delta("stop", refusal="I cannot help"), usage(), DONE)

    user.fail(refuse, lambda call: number(call) == 4 and "moderation" not in said(call))
    yield
    if user.verb == "label":
        user.flags["--prompt"] = "Label this text for moderation."
    user.edit_task("Label it.", "Label it for moderation.")


@row("truncated", "Raise --max-tokens")
def a_long_answer(user):
    user.fail(cut_off, lambda call: number(call) == 4 and cap(call) < 600)
    yield
    user.flags["--max-tokens"] = 600


@row("truncated", "Raise --max-tokens", ("run", "label", "tune", "check"))
def only_long_answers(user):
    user.fail(cut_off, lambda call: not call.canary and cap(call) < 600)
    yield
    user.flags["--max-tokens"] = 600


@row("empty", "Check the model's chat template")
def an_empty_answer(user):
    mend = user.fail_until_mended(saying(""))
    yield
    mend()


@row("invalid_json", "Turn on structured output in the server")
def an_answer_that_is_no_json(user):
    mend = user.fail_until_mended(writing_junk)
    yield
    mend()


@row("schema_violation", "upgrade it")
def an_enum_that_is_not_enforced(user):
    upgrade = user.fail_until_mended(saying(labelled("splendid")))
    yield
    upgrade()


@row("schema_violation", "Simplify the schema", ["run"])
@finding("schema_not_enforced", "simplify the schema")
def a_length_that_is_not_enforced(user):
    user.serve()
    user.set_schema(label={"enum": LABELS}, rationale={"type": "string", "maxLength": 9})
    yield
    user.set_schema(**SCHEMA["properties"])


@row("invalid_json", "`evalkit label` with --panel or --labels", ["run"], remedies.IN_A_FENCE)
@finding("schema_not_enforced", "`evalkit label` with --panel or --labels")
def fenced_json(user):
    user.serve(lambda call: call.answer(f"```json\n{text_for(call.body)}\n```"))
    yield
    user.verb = "label"
    user.flags = {}


@row("invalid_json", "reads the JSON after a thinking block", ["run"], remedies.AFTER_THINKING)
def json_after_a_thinking_block(user):
    user.serve(lambda call: call.answer(f"<think>Hm.</think>{text_for(call.body)}"))
    yield
    user.verb = "label"
    user.flags = {}


@row("too_long", "--context")
@finding("prompt_truncated", "Raise --context")
def a_row_over_the_context_that_ollama_is_asked_for(user):
    def script(call):
        if len(call.prompt.split()) > call.body["options"]["num_ctx"]:
            return refusing(400, "the input length exceeds the context length")(call)
        return answer(call, prompt=100 + len(call.prompt.split()))

    user.serve(script, engine="ollama")
    user.write_queue(lambda n: f"item {n}" + " word" * 700 * (n == 4))
    user.edit_task("{{ text }}", "{{ text }}{% if ' 4 ' in text %}" + " word" * 700 + "{% endif %}")
    user.flags["--context"] = 512
    yield
    user.flags["--context"] = 2048


@row("server_error", "Raise the server's context length", cause="maximum context length")
def a_row_over_the_servers_context(user):
    restart = user.fail_until_mended(refusing(400, "the maximum context length is 64 tokens"))
    yield
    restart()


@row("server_error", "shorten them", ["label"], "HTTP 429")
def a_row_over_the_limit_on_tokens(user):
    user.fail(refusing(429, "too many tokens a minute"), lambda call: len(call.prompt) > 900)
    user.write_queue(lambda n: f"item {n}" + " word" * 400 * (n == 4))
    yield
    user.write_queue()


@row("server_error", "have the limit raised", cause="HTTP 429")
def a_low_limit_on_tokens(user):
    raise_limit = user.fail_until_mended(refusing(429, "too many tokens a minute"))
    yield
    raise_limit()


@row("server_error", "send them to another backend", cause="HTTP 400")
def a_content_filter(user):
    user.fail(refusing(400, "filtered"), lambda call: number(call) == 4)
    yield
    user.serve()


@row("template_error", "Make the task's template work", ["label"])
def a_template_that_needs_a_third_word(user):
    user.serve()
    user.write_queue(lambda n: f"item {n}" + " waits" * (n != 4))
    user.edit_task("{{ text }}", "{{ text }} {{ text.split()[2] }}")
    del user.flags["--labels"]
    yield
    user.edit_task(" {{ text.split()[2] }}", "")


# Requests that are refused from the start.


@advice("name the variable that holds its key with --api-key-env")
def no_key(user):
    user.fail(refusing(401), lambda call: "sk-right" not in str(call.request.headers))
    yield
    user.monkeypatch.setenv("THE_KEY", "sk-right")
    user.flags["--api-key-env"] = "THE_KEY"


@advice("it does not list that model")
def a_wrong_model(user):
    user.fail(refusing(404, "no such model"), lambda call: call.body["model"] != "m")
    user.flags["--model"] = "mm"
    yield
    user.flags["--model"] = "m"


@advice("give the whole URL of its chat route")
def a_chat_route_elsewhere(user):
    user.serve()
    user.server.chat_paths = ("/ai/chat/completions",)
    user.flags["--model"] = "m"
    yield
    user.backend["url"] += "/ai/chat/completions"


@advice("to the backend's omit list")
def a_fixed_temperature(user):
    user.fail(refusing(400, "unsupported value"), lambda call: "temperature" in call.body)
    yield
    user.backend["omit"] = ["temperature"]


@advice("it takes 64")
def a_cap_over_the_servers(user):
    user.fail(refusing(400, "unsupported value"), lambda call: cap(call) > 64)
    user.flags["--max-tokens"] = 256
    yield
    user.flags["--max-tokens"] = 64


@advice("take it out of them", ["label"])
def a_response_format_in_written_requests(user):
    def write_requests(**more):
        with (user.harness.folder / "batch.jsonl").open("w") as batch:
            for n in range(ROWS):
                asking = {
                    "role": "user",
                    "content": f'Answer like {{"label": "neutral"}}: item {n}',
                }
                body = {"model": "m", "messages": [asking], **more}
                line = {"custom_id": str(n), "url": "/v1/chat/completions", "body": body}
                print(json.dumps(line), file=batch)

    def script(call):
        if "response_format" in call.body:
            return refusing(400, "unsupported")(call)
        return call.answer('{"label": "neutral"}')

    user.serve(script)
    write_requests(response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}})
    user.queue = "batch.jsonl"
    user.panel = None
    del user.flags["--labels"]
    yield
    write_requests()
    user.flags["--labels"] = ",".join(LABELS)


# Findings about runs and servers.


@finding("unusable", "run again with --resume")
def a_server_that_is_down(user):
    user.serve(name="b")
    mend = user.fail_until_mended(refusing(500), lambda call: True)
    yield
    mend()
    user.flags["--resume"] = True


@finding("incomplete_run", "again with --resume")
@finding("rate_limited", "goes on with --resume, once the limit allows")
def a_quota_that_runs_out(user):
    spent = refusing(429, "quota", {"Retry-After": "86400"})
    renew = user.fail_until_mended(spent, lambda call: len(user.server.scored) > ROWS + 2)
    user.flags["--repeats"] = 2
    yield
    renew()
    user.flags["--resume"] = True


def paced(user, status):
    """The server takes a request every second, and asks those that come sooner to wait."""
    admitted = [-1.0]

    def script(call):
        if clock.now() - admitted[-1] < 0.95:
            return refusing(status, "slow down", {"Retry-After": "1"})(call)
        admitted.append(clock.now())
        return answer(call)

    user.serve(script)
    yield
    user.harness.stall(2)
    user.backend["max_per_minute"] = 60


@finding("rate_limited", "a new run with the backend's max_per_minute")
def a_rate_limit(user):
    yield from paced(user, 429)


@finding("rate_limited", "a new run with the backend's max_per_minute")
def a_rate_limit_with_another_status(user):
    yield from paced(user, 503)


@finding("failures", "raise --timeout", ["check"])
def a_check_that_times_out(user):
    user.fail(lambda call: answer(call, wait=2), lambda call: number(call) == 11)
    user.flags["--timeout"] = 1
    yield
    user.flags["--timeout"] = 10


@finding("unlisted_model", "Check that the name is the one you meant")
def a_misspelt_model(user):
    user.serve()
    user.flags["--model"] = "mm"
    yield
    user.flags["--model"] = "m"


@finding("outage", "Find out why")
def a_server_that_restarts(user):
    began = clock.now()
    mend = user.fail_until_mended(refusing(502), lambda call: 0.2 < clock.now() - began < 4)
    user.flags["--no-preflight"] = True
    yield
    mend()


@finding("no_recommendation", "loosen the limit (such as `evalkit report")
def a_limit_that_nothing_meets(user):
    user.serve()
    user()
    user.report_with("--max-p95", 0.01)
    yield
    user.report_with("--max-p95", 1)


@finding("replayed_answers", "bypass it with headers")
def a_response_cache(user):
    seen = set()

    def script(call):
        if call.prompt in seen and call.request.headers.get("Cache-Control") != "no-cache":
            call.headers = {"X-Cache": "HIT"}
        seen.add(call.prompt)
        return answer(call)

    user.serve(script)
    user.flags |= {"--repeats": 2, "--no-preflight": True}
    yield
    user.backend["headers"] = {"Cache-Control": "no-cache"}


@finding("other_model", "use a concurrency that does not trigger it")
def a_fallback_under_load(user):
    user.serve(lambda call: answer(call, says={"model": "tiny" if user.in_flight > 2 else "m"}))
    user.flags["-c"] = 4
    yield
    user.flags["-c"] = 2


@finding("client_bound", "lower the concurrency")
def a_client_on_a_full_core(user):
    with_slots(user, 12)
    user.monkeypatch.setattr(clock, "cpu_time", lambda: 0.018 * len(user.server.calls))
    user.flags["-c"] = 12
    yield
    user.flags["-c"] = 1


def with_slots(user, count, seconds=0.2, **options):
    seats = asyncio.Semaphore(count)

    async def script(call):
        async with seats:
            await answer(call, wait=seconds / 2, write=seconds / 2)

    user.serve(script, **options)


@finding("backlog", "Stay below that rate")
def arrivals_that_outrun_the_server(user):
    with_slots(user, 1, seconds=0.02)
    user.panel = user.harness.panel(60)
    del user.flags["-c"]
    user.flags |= {"--rate": 200, "--deadline": 0.3, "--on-time": 0.5}
    yield
    user.flags["--rate"] = 20


@finding("queueing", "Give the server more slots")
def too_few_slots(user):
    with_slots(user, 1)
    user.flags["-c"] = "1,4"
    yield
    with_slots(user, 4)


@finding("kv_cache_full", "Give the cache more memory")
def a_full_kv_cache(user):
    def serve(room):
        def metrics():
            running = min(user.in_flight, room)
            gauges = {
                "num_requests_waiting": user.in_flight - running,
                "kv_cache_usage_perc": running / room,
            }
            return "".join(f"vllm:{name} {value}\n" for name, value in gauges.items())

        listing = {"data": [{"id": "m", "owned_by": "vllm"}]}
        with_slots(user, room, routes={"/v1/models": listing, "/metrics": metrics})

    serve(room=2)
    user.panel = user.harness.panel(24)
    user.flags["-c"] = "2,8"
    yield
    serve(room=16)


@finding("cache_reuse", "Race again with the preflight")
def a_cache_that_nothing_reports(user):
    seen = set()

    def script(call):
        wait = 0.03 if call.prompt in seen else 0.3
        seen.add(call.prompt)
        return answer(call, wait=wait)

    user.serve(script)
    user.flags |= {"--repeats": 2, "--no-preflight": True}
    yield
    del user.flags["--no-preflight"]


@finding("rubric_not_cached", "make the rubric fill a block")
def a_rubric_shorter_than_a_block(user):
    def script(call):
        rubric = len(call.body["messages"][0]["content"].split())
        return answer(call, prompt=rubric + 150, cached=rubric // 500 * 500)

    user.serve(script, engine="vllm")
    user.edit_task("Label it.", "Label it. " + "Be fair. " * 150)
    yield
    user.edit_task("Label it.", "Label it. " + "For example. " * 101)


@finding("stalled_request", "Look for it in the server's log")
def a_request_that_stalls(user):
    def is_the_one(call):
        return call.scored and len(user.server.scored) == 9

    mend = user.fail_until_mended(lambda call: answer(call, wait=40), is_the_one)
    yield
    mend()


@finding("machine_busy", "set local = false for the backend")
def a_model_behind_a_proxy_on_this_machine(user):
    def cpu_times(serving):
        return CpuTimes(2, 2 * clock.now(), 0, {1: 0}) if serving else None

    user.serve(lambda call: answer(call, wait=0.2))
    user.monkeypatch.setattr("evalkit.servers.machine.listeners", lambda _: [psutil.Process()])
    user.monkeypatch.setattr("evalkit.verbs.race.runner.read_cpu_times", cpu_times)
    yield
    user.backend["local"] = False


@finding("model_reloaded", "keep the warm-ups")
def a_model_that_loads_on_first_use(user):
    def script(call):
        load_s = 4 if len(user.server.calls) == 1 else 0.01
        end = {"done": True, "load_duration": int(load_s * 1e9)}
        return call.send(load_s, ndjson(message={"content": text_for(call.body)}, **end))

    user.serve(script, engine="ollama")
    user.flags |= {"--warmup": 0, "--no-preflight": True}
    yield
    user.serve(script, engine="ollama")
    user.flags["--warmup"] = 3


def streaming(user, parts):
    """The server writes a stream as `parts` gives it, and any other answer as usual."""
    user.fail(lambda call: call.send(*parts(text_for(call.body))), lambda call: call.body["stream"])


@finding("cost_unknown", "stream = false")
def a_stream_without_counts(user):
    streaming(user, lambda text: [0.1, delta("stop", content=text), DONE])
    user.backend["price_per_million"] = PRICES
    yield
    user.backend["stream"] = False


@finding("buffered_stream", "set stream = false")
def a_proxy_that_buffers(user):
    def at_once(text):
        return [
            0.5,
            b"".join([*(delta(content=one) for one in text), delta("stop"), usage(), DONE]),
        ]

    streaming(user, at_once)
    yield
    user.backend["stream"] = False


@finding("unsteady_rate", "several times more items than the concurrency")
def a_panel_smaller_than_the_concurrency(user):
    user.serve(lambda call: answer(call, wait=0.1 + number(call) % 3 / 10))
    user.flags["-c"] = 16
    yield
    user.panel = user.harness.panel(96)


@finding("drift", "Look for heat, throttling")
def a_server_that_heats_up(user):
    cool = user.fail_until_mended(
        lambda call: answer(call, wait=0.1), lambda call: len(user.server.scored) > ROWS
    )
    user.flags["--repeats"] = 2
    yield
    cool()


@finding("too_close", "run more repeats")
def a_small_lead(user):
    for name, wait in {"a": 0.02, "b": 0.0236}.items():
        user.serve(lambda call, wait=wait: answer(call, wait=wait), name, engine="vllm")
    yield
    user.flags["--repeats"] = 4


# Findings about the task and its answers.


def thinks_unless_told(user):
    def is_not_told(call):
        return call.body.get("chat_template_kwargs", {}).get("enable_thinking") is not False

    user.fail(thinking, is_not_told)


@finding("thinking_on", "Set the backend's engine", ("run", "tune"))
def an_engine_behind_a_gateway(user):
    thinks_unless_told(user)
    yield
    user.backend["engine"] = "vllm"


@finding("thinking_on", "the switch that this server reads, in extra_body")
def a_switch_of_the_servers_own(user):
    thinks_unless_told(user)
    yield
    user.backend["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}


@finding("thinking_on", 'raise --max-tokens, and set thinking = "low"')
def a_model_that_cannot_stop_thinking(user):
    def think_until_cut_off(call):
        return call.send(0.1, delta("length", reasoning="hmm"), usage(100, cap(call)), DONE)

    user.serve(lambda call: (thinking if cap(call) > 500 else think_until_cut_off)(call))
    yield
    user.add_to_task('thinking = "low"')
    user.flags["--max-tokens"] = 1000


@finding("thinking_off", "send the model's own switch in extra_body")
def a_model_with_a_switch_of_its_own(user):
    user.fail(thinking, lambda call: call.body.get("reasoning") == {"enabled": True})
    user.add_to_task("thinking = true")
    yield
    user.backend["extra_body"] = {"reasoning": {"enabled": True}}


@finding("answer_in_reasoning", "Turn off the server's separate reasoning field")
def an_answer_in_the_reasoning_field(user):
    def misplace(call):
        return call.send(0.1, delta("stop", reasoning=text_for(call.body)), usage(), DONE)

    turn_off = user.fail_until_mended(misplace, lambda call: True)
    yield
    turn_off()


def silent_without_a_level(user):
    async def script(call):
        if call.body["think"] != "low" or call.body["options"]["num_predict"] < 500:
            return await call.answer("")
        await call.send(ndjson(message={"thinking": "hmm"}, done=False))
        return await answer(call)

    user.serve(script, engine="ollama")


@finding("empty_answers", 'a higher --max-tokens, and thinking = "low" in task.toml')
def a_level_in_the_task(user):
    silent_without_a_level(user)
    yield
    user.add_to_task('thinking = "low"')
    user.flags["--max-tokens"] = 1000


@finding("empty_answers", 'With --labels, put think = "low" (Ollama)', ["tune"])
def a_level_in_the_backend(user):
    silent_without_a_level(user)
    yield
    user.backend["extra_body"] = {"think": "low"}
    user.flags["--max-tokens"] = 1000


@finding("rubric_dropped", 'move the rubric into its template instead, with rubric = ""')
def a_template_without_a_system_message(user):
    user.serve(lambda call: answer(call, prompt=8 + len(call.prompt.split())), engine="vllm")
    rubric = "Label it well. " * 10
    user.edit_task("Label it.", rubric)
    yield
    user.edit_task(rubric, "")
    user.edit_task("{{ text }}", rubric + "{{ text }}")


@finding("no_label", "Make the label a required property")
def an_optional_label(user):
    def leaves_it_out(call):
        schema = call.body["response_format"]["json_schema"]["schema"]
        return number(call) == 4 and not call.canary and "label" not in schema["required"]

    user.fail(saying('{"rationale": "why"}'), leaves_it_out)
    (user.panel / "schema.json").write_text(json.dumps(SCHEMA | {"required": ["rationale"]}))
    yield
    (user.panel / "schema.json").write_text(json.dumps(SCHEMA))


@finding("unreachable_labels", "Add them to the schema's enum")
def an_enum_that_lacks_a_label(user):
    user.serve()
    user.set_schema(label={"enum": LABELS[:2]})
    yield
    user.set_schema(label={"enum": LABELS})


def with_a_faster_backend_that_changes_a_label(user):
    def script(call):
        if number(call) == 1 and not call.canary:
            return call.answer(labelled("neutral"), wait=0.002, write=0.02)
        return answer(call, wait=0.002)

    user.serve(engine="vllm")
    user.serve(script, "b", engine="vllm")
    user.panel = user.harness.panel(60)
    user.flags["-c"] = 8


@finding("labels_differ", "`evalkit report --min-agreement` limits how many may")
def a_changed_label(user):
    with_a_faster_backend_that_changes_a_label(user)
    yield
    user.report_with("--min-agreement", "100%")


@finding("panel_too_small", "Freeze a larger panel")
def a_change_that_few_items_cannot_bound(user):
    with_a_faster_backend_that_changes_a_label(user)
    yield
    user.panel = user.harness.panel(150)


def printed(ended):
    """Return what a command printed, with the text in its JSON unescaped."""
    return ended.out.replace('\\"', '"') + ended.err


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}-{case.verb}")
def test_the_work_succeeds_once_the_remedy_is_followed(case, harness, cli, monkeypatch):
    assert case.words in case.remedy
    user = User(case.verb, harness, cli, monkeypatch)
    steps = case.steps(user)
    next(steps)
    assert case.remedy in printed(user("--json"))
    next(steps, None)
    ended = user("--json")
    user.assert_success(ended)
    assert case.remedy not in printed(ended)


def test_a_server_starts_once_the_fault_in_its_log_is_mended(cli, tmp_path):
    port = free_port()
    race_file(tmp_path, {"a": managed(port, "--no-such-flag")}, repeats=1, concurrency=[8])
    (failed,) = findings(cli("run", "race.toml", "-o", "first", "--json").json(), "start_failed")
    assert "Read its log in the run's logs folder" in failed["remedy"]
    assert "--no-such-flag" in (tmp_path / "first" / "logs" / "1-a.log").read_text()
    race = tmp_path / "race.toml"
    race.write_text(race.read_text().replace('"--no-such-flag",', ""))
    assert cli("run", "race.toml", "-o", "second", "--json").json()["conditions"][0]["valid"] == 24


def test_the_gate_passes_once_it_is_told_which_backend_to_compare(fake_runs, cli):
    panel = fake_runs.panel(90)
    runs = [fake_runs.run(right, right, panel=panel), fake_runs.run(right, panel=panel)]
    (missing,) = findings(cli("gate", *runs, "--json").json(), "missing_backend")
    assert "with --backend" in missing["remedy"]
    assert cli("gate", *runs, "--backend", "a").code == 0


def test_the_gate_passes_once_the_candidate_has_the_baselines_schema(harness, cli):
    def run(**properties):
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        panel = harness.panel(90, schema=schema)
        return harness.run(harness.mock(answer), panel=panel, concurrency=8).path

    label = {"enum": LABELS}
    baseline = run(label=label, tone=label)
    (missing,) = findings(cli("gate", baseline, run(label=label), "--json").json(), "missing_field")
    assert "with the baseline's schema" in missing["remedy"]
    assert cli("gate", baseline, run(label=label, tone=label)).code == 0


def test_missing_answers_end_once_each_id_has_one(harness):
    panel = harness.panel(3)
    answers = pd.DataFrame({"id": ["i000", "i001", "i002"], "label": LABELS})
    (missing,) = findings(
        harness.report(panel=panel, answers={"a": answers[:2]}), "missing_answers"
    )
    assert "each id of the panel one answer" in missing["remedy"]
    assert not codes(harness.report(panel=panel, answers={"a": answers}))


def test_every_remedy_has_a_case_or_asks_for_no_action():
    tested_above = {"start_failed", "missing_backend", "missing_field", "missing_answers"}
    wanted = {CODES[code][1] for code in CODES.keys() - NO_ACTION - tested_above}
    for name, value in vars(remedies).items():
        if name.startswith("_BY_"):
            wanted.update(value.values())
        elif name.endswith("_REMEDY"):
            wanted.add(value)
    assert not wanted - {case.remedy for case in CASES}


@pytest.mark.parametrize(
    ("fault", "words", "passes_the_checks"),
    [
        (cut_off, "Raise --max-tokens", False),
        (cut_off, "Raise --max-tokens", True),
        (writing_junk, "Turn on structured output", False),
        (saying('```\n{"label": "neutral"}\n```'), "which reads fenced JSON", False),
        (refusing(500, "CUDA out of memory"), "smaller weights", True),
    ],
)
def test_a_tune_without_a_valid_answer_gives_the_remedy_and_no_resume(
    harness, cli, monkeypatch, fault, words, passes_the_checks
):
    user = User("tune", harness, cli, monkeypatch)
    user.fail(fault, lambda call: not call.canary and (call.scored or not passes_the_checks))
    ended = user()
    text = " ".join((ended.out + ended.err).split())
    assert words in text, text
    assert "--resume" not in text
    assert "Label now" not in text


def test_a_tune_that_only_waited_for_a_rate_limit_asks_for_a_larger_budget(
    harness, cli, monkeypatch
):
    user = User("tune", harness, cli, monkeypatch)
    next(steps := paced(user, 503))
    user.flags |= {"--budget": "60s", "--variant": "letter", "-c": "1,2,4,8"}
    ended = user()
    assert "[rate_limited]" in ended.out
    assert "could not be measured" not in ended.out
    assert "--resume --budget" in " ".join(ended.out.split()), ended.out
    steps.close()


def test_an_unknown_code_does_not_get_the_remedy_of_another():
    assert Finding("from_a_later_release", "").remedy not in {
        remedy for _, remedy in CODES.values()
    }
