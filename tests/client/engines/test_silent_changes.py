"""Servers that answer another question than was asked, and say nothing of it."""

import json

import pytest

import evalkit
from evalkit.task.confidence import ConfidenceReader, Token
from tests.support.helpers import codes, labelled, write_panel
from tests.support.shaped import answer_correctly

LISTED = [
    {"id": "base", "owned_by": "sglang", "parent": None, "max_model_len": 4096},
    {"id": "tickets", "owned_by": "sglang", "parent": "base", "max_model_len": None},
]
CHINESE, LOGS = "订单还没有送到请尽快处理" * 2500, "at=1718;rc=503;id=ab/cd;" * 2000


def label(server, texts, **backend):
    given = {"labels": ["positive", "negative"], "backends": {"a": server.backend | backend}}
    return evalkit.label(texts, **given, quiet=True).to_pandas()


@pytest.mark.parametrize(
    ("model", "expected"),
    [("tickets", "negative"), ("base:tickets", "negative"), ("base", "positive")],
)
def test_an_sglang_adapter_is_asked_for_by_the_name_that_applies_it(harness, model, expected):
    async def answer(call):
        label = "negative" if call.body["model"] == "base:tickets" else "positive"
        await call.answer(None if call.canary else json.dumps({"label": label}))

    server = harness.mock(answer, routes={"/v1/models": {"data": LISTED}})
    assert label(server, ["item 1"], model=model)["predicted_label"].tolist() == [expected]
    with pytest.raises(evalkit.EvalkitError, match="has no model 'base:other'"):
        label(server, ["item 1"], model="base:other")


def cutting(tokens_of):
    """Return a script that cuts long prompts, and counts what is left of them."""

    async def answer(call):
        if len(call.prompt) < 5000:
            return await answer_correctly(call)
        text = (
            '{"label": "positive"}' if "rationale" not in str(call.body) else labelled("positive")
        )
        return await call.answer(text, prompt=tokens_of(call.body))

    return answer


@pytest.mark.parametrize("text", [CHINESE, LOGS], ids=["chinese", "logs"])
@pytest.mark.parametrize(
    ("engine", "tokens_of", "outcome"),
    [
        ("ollama", lambda body: body["options"]["num_ctx"], "too_long"),
        ("ollama", lambda body: body["options"]["num_ctx"] - 1, "too_long"),
        ("ollama", lambda body: body["options"]["num_ctx"] // 2 + 2, "too_long"),
        (None, lambda body: 4096, "too_long"),  # as Ollama's /v1 route does, behind a gateway
        (None, lambda body: 20_480, "valid"),
    ],
)
def test_a_row_with_few_spaces_that_was_cut_is_too_long(harness, text, engine, tokens_of, outcome):
    rows = label(harness.mock(cutting(tokens_of), engine=engine), ["item 0", f"item 1 {text}"])
    assert rows["outcome"].tolist() == ["valid", outcome]


def test_a_race_finds_a_prompt_that_fills_ollamas_context(harness):
    panel = write_panel(harness.folder / "panel", 3)
    task = panel / "task.toml"
    task.write_text(task.read_text().replace("{{ text }}", "{{ text }} " + CHINESE[:6000]))
    server = harness.mock(cutting(lambda body: body["options"]["num_ctx"]), engine="ollama")
    assert "prompt_truncated" in codes(harness.report(server, panel=panel))


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([('{"label": "', 1.0), ("spam", 0.55), ('"}', 1.0)], None),
        ([('{"label": "spam', 0.55), ('"}', 1.0)], 0.55),
    ],
)
def test_a_token_with_the_alternatives_of_its_chunks_first_gives_no_confidence(parts, expected):
    first, probability = parts[0]
    listed = [(first.encode(), probability), (b'{"label": "ok', 1 - probability)]
    tokens = [Token(text.encode(), own, listed) for text, own in parts]
    found = ConfidenceReader.in_json(["spam", "ok"], [["label"]]).read('{"label": "spam"}', tokens)
    assert (found.values[0], "stream = false" in found.problem) == (expected, expected is None)
