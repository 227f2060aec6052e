"""Variants in one race."""

import pytest
from pytest import approx

import evalkit
from tests.support.helpers import codes, findings
from tests.support.mock import GOOD
from tests.support.shaped import answer_correctly, choices_in, text_for

SHAPES = ["label-only", "prefilled", "letter", "packed-4"]
SGLANG = {"/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}]}}


def by_variant(report, key):
    return {row["variant"]: row[key] for row in report["conditions"]}


@pytest.mark.parametrize(
    "options",
    [{"engine": "vllm"}, {"engine": "llamacpp"}, {"engine": "ollama"}, {"routes": SGLANG}],
    ids=str,
)
def test_every_shape_keeps_its_labels_on_an_engine_that_obeys(harness, options):
    report = harness.report(
        harness.mock(answer_correctly, **options), variants=SHAPES, preflight=True
    )
    assert by_variant(report, "accuracy") == dict.fromkeys(["default", *SHAPES], 1)
    assert report["recommendation"]["variant"] == "letter"
    assert codes(report) == set()


def test_a_prefilled_answer_opens_as_the_backends_own_answers_do(harness):
    server = harness.mock(answer_correctly, engine="vllm")
    harness.run(server, variants=["prefilled"])
    body = server.calls[-1].body
    assert body["messages"][-1] == {"role": "assistant", "content": '{\n "label": "'}
    assert body["continue_final_message"] is True
    assert "response_format" not in body


def test_a_generic_server_gets_a_letter_in_an_object_and_no_prefill(harness):
    report = harness.report(harness.mock(answer_correctly), variants=SHAPES, preflight=True)
    assert by_variant(report, "valid") == {
        "default": 12,
        "label-only": 12,
        "letter": 12,
        "packed-4": 12,
    }
    assert "`prefilled` was skipped on a: this" in findings(report, "variant_skipped")[0]["message"]


def test_a_choice_that_is_not_enforced_is_found_before_the_race(harness):
    async def ignoring(call):
        await (call.answer(GOOD) if choices_in(call.body) else answer_correctly(call))

    report = harness.report(harness.mock(ignoring, engine="vllm"), variants=SHAPES, preflight=True)
    assert "allows one answer only" in findings(report, "variant_skipped")[0]["message"]
    assert by_variant(report, "accuracy")["letter"] == 1


@pytest.mark.parametrize("concurrency", [1, 2])
def test_rates_count_items_and_not_requests(harness, concurrency):
    async def even(call):
        await call.answer(text_for(call.body))

    report = harness.report(
        harness.mock(even), variants=["packed-4"], concurrency=concurrency, warmup=1
    )
    assert by_variant(report, "valid_per_s") == approx(
        {"default": 5 * concurrency, "packed-4": 20 * concurrency}
    )
    assert by_variant(report, "requests_per_s")["packed-4"] == approx(5 * concurrency)


def test_variants_come_from_the_race_file_and_from_flags(harness, cli, tmp_path):
    server, panel = harness.mock(answer_correctly, engine="vllm"), harness.panel(3)
    (tmp_path / "race").mkdir()
    (tmp_path / "race" / "few.toml").write_text(
        'rubric = "Mine."\n[[examples]]\ntext = "item 2"\n'
        'answer = { label = "neutral", rationale = "so" }'
    )
    (tmp_path / "race" / "race.toml").write_text(f"""
        panel = "{panel}"
        concurrency = 1
        repeats = 1
        variants = {{ short = {{ shape = "label-only" }}, few = {{ task = "few.toml", seed = 4 }} }}
        backends.a.url = "{server.url}"
    """)
    assert list(
        by_variant(cli("run", "race/race.toml", "-o", "run", "--json").json(), "valid")
    ) == ["default", "short", "few"]
    assert [message["role"] for message in server.calls[-1].body["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert server.calls[-1].body["seed"] == 4
    assert str(tmp_path) not in (tmp_path / "run" / "manifest.json").read_text()
    flags = ["--variant", "short", "--variant", "Letter", "--variant", "mine=race/few.toml"]
    assert list(by_variant(cli("run", "race/race.toml", *flags, "--json").json(), "valid")) == [
        "default",
        "short",
        "letter",
        "mine",
    ]


@pytest.mark.parametrize(
    ("variants", "cause"),
    [
        (["label_only"], "did you mean 'label-only'"),
        (["packed-1"], "from 2 to 100"),
        (["mine.toml"], "give a task file a name"),
        (["mine=gone.toml"], "cannot read"),
        ({"default": {"seed": 1}}, "cannot be named"),
        ({"a": {"rubrik": ""}}, "did you mean 'rubric'"),
        ({"a": {"examples": [{"text": "x"}]}}, "example 1 needs"),
        ({"a": {"examples": [{"text": "x", "answer": {"label": "nope"}}]}}, "breaks the schema"),
    ],
)
def test_a_bad_variant_is_refused_before_any_request(harness, variants, cause):
    with pytest.raises(evalkit.InputError, match=cause):
        harness.run(harness.mock(), variants=variants)


def test_a_race_of_variants_resumes_reproduces_and_gates(harness, tmp_path):
    server = harness.mock(answer_correctly, engine="vllm")
    settings = {"output": tmp_path / "run", "panel": harness.panel(), "resume": True}
    variants = {"fast": "prefilled", "other": {"rubric": "Mine."}}
    harness.run(server, variants=variants, **settings)
    max((tmp_path / "run" / "passes").iterdir()).unlink()
    with pytest.raises(evalkit.InputError, match="the variant other's task"):
        harness.run(server, variants=variants | {"other": {"rubric": "Yours."}}, **settings)
    run = harness.run(server, variants=variants, **settings)
    assert run.conditions["valid"].tolist() == [12] * 3
    again = evalkit.reproduce(run, backends={"a": server.url}, output=tmp_path / "again").to_dict()
    assert again["speed"]["verdict"] == "reproduced"
    assert [pair["variant"] for pair in again["gate"]["pairs"]] == ["default", "fast", "other"]


def test_of_several_openings_the_usual_one_is_taken(harness):
    async def wavering(call):
        compact = len(server.calls) in (1, 3)
        await (call.answer(GOOD) if compact else answer_correctly(call))

    server = harness.mock(wavering, engine="vllm")
    harness.run(server, variants=["prefilled"])
    assert server.calls[-1].body["messages"][-1]["content"] == '{\n "label": "'
