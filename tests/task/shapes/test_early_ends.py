"""`stop-early` and the cap of `prefilled`: answers that end as soon as their label is certain."""

import json
import random
from dataclasses import replace

import pytest

import evalkit
from evalkit.data.panel import read_panel
from evalkit.store.facts import Response
from evalkit.task.shapes.config import OutputConstraint, UnsupportedShape
from tests.support.helpers import LABELS, SCHEMA, findings, write_panel
from tests.support.model import Model
from tests.support.shaped import choices_in, text_for

LABEL, TEXT = SCHEMA["properties"].values()


def variant_of(folder, shape, task="", **properties):
    schema = (
        SCHEMA | {"properties": properties, "required": list(properties)} if properties else SCHEMA
    )
    return read_panel(write_panel(folder / "p", schema=schema, task=task)).variant.shaped(shape)


def read(variant, text, finish="stop"):
    answer = Response(role="scored", items=("i000",), text=text, finish_reason=finish)
    return variant.read(answer)[0], variant.first_request.early_end.is_enough(answer)


def test_stop_early_is_the_default_request_with_stop_sequences(tmp_path):
    variant = variant_of(tmp_path, "stop-early")
    assert variant.first_request.in_full() == variant.shaped("default").first_request
    assert variant.first_request.decoding.stop == [","]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "labels",
    [
        {"label": {"enum": ["a, b", 'c"}']}},
        {"label": {"enum": [1, 10]}},
        {"label": LABEL, "urgent": {"type": "boolean"}},
        {"label": {"type": "array", "items": LABEL}},
    ],
)
def test_what_a_server_leaves_of_an_answer_gives_its_labels(tmp_path, labels, indent):
    variant = variant_of(tmp_path, "stop-early", **labels, rationale=TEXT)
    answer = {name: part.get("enum", [True])[-1] for name, part in labels.items()}
    if "items" in labels["label"]:
        answer["label"] = LABELS[:2]
    whole = json.dumps(answer | {"rationale": "so, {yes}"}, indent=indent)
    stopped = whole.partition(variant.first_request.decoding.stop[0])[0]
    expected = variant.shaped("default").read(Response(role="scored", items=("i",), text=whole))[0]
    assert expected.outcome == "valid"
    assert read(variant, stopped) == read(variant, whole) == (expected, True)


@pytest.mark.parametrize(
    ("text", "finish", "outcome", "is_enough"),
    [
        ('{"label": "mixed"', "stop", "schema_violation", True),
        ('{"label": "posi', "length", "truncated", False),
        ('{"rationale": "Well', "stop", "invalid_json", False),
        ('{"rationale": "Good"', "stop", "invalid_json", False),
        ("", "stop", "empty", False),
    ],
)
def test_a_stopped_answer_needs_whole_and_allowed_labels(
    tmp_path, text, finish, outcome, is_enough
):
    parsed, found = read(variant_of(tmp_path, "stop-early"), text, finish)
    assert (parsed.outcome, found) == (outcome, is_enough)


@pytest.mark.parametrize(
    ("task", "properties", "cause"),
    [
        ("", {"rationale": TEXT, "label": LABEL}, "labels to come first"),
        ("", {"label": LABEL}, "nothing after their labels"),
        ("thinking = true", {}, "thinking"),
        ('stop = "END"', {}, "of its own"),
        ("confidence = true", {}, "confidence"),
    ],
)
def test_a_task_that_cannot_stop_early_says_why(tmp_path, task, properties, cause):
    with pytest.raises(UnsupportedShape, match=cause):
        variant_of(tmp_path, "stop-early", task, **properties)


def test_a_race_confirms_it_without_a_sample_however_noisy_the_server(harness):
    draw = random.Random(0)
    model = Model(harness, lambda _: draw.choice(LABELS), honours_stop=True)
    run = harness.run(model, variants=["stop-early"], panel=harness.panel(3), concurrency=1)
    choice = run.report(tolerance=0.5).to_dict()["recommendation"]
    assert (choice["variant"], choice["labels"]["confirmed_by"]) == ("stop-early", "construction")
    assert choice["labels"]["changed_at_most"] == 0


@pytest.mark.parametrize("fault", ["ignores", "refuses", "writes another label"])
def test_the_preflight_skips_it_where_stop_sequences_do_not_work(harness, fault):
    async def script(call):
        if "stop" not in call.body or fault == "ignores":
            return await call.answer()
        if fault == "refuses":
            return call.refuse(400, "stop is not supported")
        return await call.answer('{"label": "neutral"')

    report = harness.report(harness.mock(script), variants=["stop-early"], preflight=True)
    assert fault in findings(report, "variant_skipped")[0]["message"]


def test_a_prefix_stands_for_a_label_only_under_a_cap_that_was_found(tmp_path):
    variant = variant_of(tmp_path, "prefilled")
    capped = replace(variant, form=OutputConstraint(label_tokens=1))
    assert [read(capped, text, "length")[0].label for text in ("p", "ne", "neu", "")] == [
        "positive",
        None,
        "neutral",
        None,
    ]
    cut = Response(role="scored", items=("i000",), text="p", finish_reason="length")
    assert (variant.read(cut)[0].outcome, variant.first_request.early_end) == ("truncated", None)


def cutting(is_cut):
    """A server whose tokens have three characters, or one where `is_cut`. Each takes 0.1 s."""

    async def script(call):
        text, finish = text_for(call.body), "stop"
        cap = call.body["max_tokens"] * (1 if is_cut(call) else 3)
        if choices_in(call.body) and len(text) > cap:
            text, finish = text[:cap], "length"
        await call.answer(text, wait=0.1, write=0, finish=finish)

    return script


def is_item_4(call):
    return call.body["messages"][1]["content"].startswith("item 4 ")


def test_an_answer_that_is_cut_too_early_is_asked_again_and_both_count(harness, capsys):
    server = harness.mock(cutting(is_item_4), engine="vllm")
    backend = server.backend | {"price_per_million": {"input": 1, "output": 0}}
    run = harness.run(backends={"a": backend}, variants=["prefilled"], preflight=True)
    caps = [
        call.body["max_tokens"]
        for call in server.calls
        if choices_in(call.body) and is_item_4(call)
    ]
    assert caps == [1, 256]
    figures = run.report().to_dict()["conditions"][1]
    assert (figures["valid"], figures["accuracy"]) == (12, 1)
    assert figures["valid_per_s"] == pytest.approx(12 / 1.3, rel=0.01)
    assert figures["cost_per_1000"] == pytest.approx(0.1 * 13 / 12)
    rows = run.responses.query("variant == 'prefilled' and id == 'i004'")
    assert list(rows["latency_s"]) == [pytest.approx(0.2, rel=0.01)]


def test_a_fence_that_llama_server_hides_is_prefilled_too(harness):
    async def script(call):
        await call.answer(text := text_for(call.body))
        if call.body.get("logprobs"):
            tokens = [{"token": token, "logprob": 0} for token in ("```", "json", "\n", text)]
            reply = json.loads(call.reply.text)
            reply["choices"][0]["logprobs"] = {"content": tokens}
            call.reply.text = json.dumps(reply)

    server = harness.mock(script, engine="llamacpp")
    harness.run(server, variants=["prefilled"], preflight=True)
    prefills = {call.prompt for call in server.calls if "grammar" in call.body}
    assert prefills == {'```json\n{\n "label": "'}


def test_a_job_loses_no_row_to_an_early_end(harness):
    script = cutting(lambda call: call.body["messages"][1]["content"].startswith("item"))
    job = {"panel": harness.panel(), "variants": ["prefilled"], "quiet": True}
    backends = {"a": harness.mock(script, engine="vllm").backend}
    result = evalkit.label([f"item {n}" for n in range(6)], backends=backends, **job)
    assert list(result.to_pandas()["predicted_label"]) == LABELS * 2
