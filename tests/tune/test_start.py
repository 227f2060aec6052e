"""A whole tune, through real sockets on the virtual clock."""

import asyncio
import json
import re
from collections import defaultdict

import pytest
from pytest import approx

import evalkit
from evalkit import clock
from tests.support.helpers import LABELS, SCHEMA, codes, labelled, number_of
from tests.support.shaped import answer_correctly, choices_in, text_for


def server_with_a_careless_letter(harness, **options):
    """Four slots. Its letters are the fastest shape, and are always A; packs are slow."""
    seats = asyncio.Semaphore(4)

    async def script(call):
        text, choices = text_for(call.body), choices_in(call.body) or []
        async with seats:
            await call.answer("A" if "A" in choices else text, wait=0.05, write=0.01 * len(text))

    return harness.mock(script, engine="vllm", **options)


@pytest.fixture
def tune(harness, tmp_path):
    def start(server, **settings):
        usual = {"backends": {"a": server.backend}, "output": tmp_path / "run", "quiet": True}
        return evalkit.tune(
            **usual | {"panel": settings.get("panel") or harness.panel(200)} | settings
        )

    return start


def test_the_fastest_shape_that_keeps_the_labels_is_confirmed_on_unseen_rows(
    harness, tune, tmp_path, cli
):
    result = tune(server_with_a_careless_letter(harness))
    found = result.to_dict()
    winner = found["winner"]
    assert found["verdict"] == "confirmed"
    assert winner["variant"] == "prefilled"
    assert winner["concurrency"] == 4
    assert winner["valid_per_s"] == approx(4 / (0.05 + 0.077), rel=0.03)
    assert winner["changed"] == 0
    assert winner["changed_at_most"] < 0.05
    assert [setup["variant"] for setup in found["rejected"]] == ["letter"]
    assert found["no_longer_given"] == ["rationale"]
    stages = defaultdict(set)
    for path in (tmp_path / "run" / "passes").iterdir():
        start, *lines = map(json.loads, path.read_text().splitlines())
        stages[start["stage"]] |= {item for line in lines for item in line.get("items", ())}
    assert len(stages["confirm"]) >= 80
    assert not stages["search"] & stages["confirm"]
    assert cli("report", tmp_path / "run", "--json").json() == found
    assert result.render("html").count("<figure") == 1
    assert "is a tune" in cli("gate", tmp_path / "run", tmp_path / "run").err


def test_the_queues_own_rows_give_its_duration(harness, tune, tmp_path):
    (tmp_path / "queue.csv").write_text(
        "other;Text\n" + "".join(f"x;item {n} waits\n" for n in range(900))
    )
    server = server_with_a_careless_letter(harness)
    found = tune(
        server, rows=tmp_path / "queue.csv", variants=["label-only"], concurrency=[4]
    ).to_dict()
    assert found["queue_hours"] == approx(900 / found["winner"]["valid_per_s"] / 3600)


def test_the_baseline_stays_where_nothing_faster_keeps_the_labels(harness, tune):
    result = tune(server_with_a_careless_letter(harness), variants=["letter"], concurrency=[4])
    assert result.verdict == "baseline"
    assert result.exit_code == 0
    assert result.to_dict()["winner"]["confirming"] is True


def test_accuracy_can_be_kept_where_labels_are_not(harness, tune):
    async def mended_by_brevity(call):
        text = text_for(call.body)
        await call.answer(
            text.replace("neutral", "positive") if "because" in text else text,
            write=0.01 * len(text),
        )

    server, settings = (
        harness.mock(mended_by_brevity, engine="vllm"),
        {"variants": ["label-only"], "concurrency": [2]},
    )
    assert tune(server, **settings).verdict == "baseline"
    assert (
        tune(server, keep="accuracy", output=harness.folder / "other", **settings).verdict
        == "confirmed"
    )


def test_a_latency_limit_holds(harness, tune):
    async def crowded(call):
        nonlocal busy
        busy += 1
        await call.answer(text_for(call.body), wait=0.1 * busy**0.5, write=0)
        busy -= 1

    busy = 0
    found = tune(harness.mock(crowded), variants=["default"], max_p95=0.25).to_dict()
    assert found["winner"]["concurrency"] == 4


def test_the_budget_is_kept_and_a_larger_one_goes_on(harness, tune):
    server, began = server_with_a_careless_letter(harness), clock.now()
    settings = {
        "panel": harness.panel(200),
        "variants": ["label-only"],
        "concurrency": [1],
        "resume": True,
    }
    first = tune(server, budget="100s", **settings)
    assert clock.now() - began <= 100
    assert first.exit_code == 3
    assert re.search(r"The time ran out: about \d+ (s|min) more", " ".join(str(first).split()))
    second = tune(server, budget="10 min", **settings).to_dict()
    assert second["verdict"] == "confirmed"
    assert second["spent_s"] == approx(clock.now() - began, abs=1)
    with pytest.raises(evalkit.InputError, match="--tolerance"):
        tune(server, tolerance=0.2, **settings)


def test_too_few_rows_are_named(harness, tune):
    result = tune(
        server_with_a_careless_letter(harness),
        panel=harness.panel(40),
        variants=["label-only"],
        concurrency=[4],
    )
    assert result.verdict == "unconfirmed"
    assert result.to_dict()["shortfall"]["of"] == "rows"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"budget": "soon"}, "like 45m"),
        ({"budget": 0}, "like 45m"),
        ({"tolerance": -0.1}, "tolerance"),
        ({"keep": "accuracy", "rows": "x.csv"}, "no --rows"),
        ({"repeats": 2}, "takes no repeats"),
    ],
)
def test_bad_options_are_refused(harness, tune, settings, cause):
    with pytest.raises(evalkit.InputError, match=cause):
        tune(harness.mock(), **settings)


def test_a_variant_that_drops_a_field_keeps_no_labels(harness, tune):
    urgent = {"urgent": {"type": "string", "enum": ["yes", "no"]}}
    both = SCHEMA | {"properties": SCHEMA["properties"] | urgent}
    alone = {"type": "object", "properties": {"label": SCHEMA["properties"]["label"]}}
    found = tune(
        harness.mock(answer_correctly, engine="vllm"),
        panel=harness.panel(200, schema=both),
        variants={"alone": {"schema": alone}},
        concurrency=[2],
    ).to_dict()
    assert found["verdict"] == "baseline"
    assert [setup["reason"] for setup in found["rejected"]] == ["it does not give every field"]


@pytest.mark.parametrize("replayed", ["default", "label-only"])
def test_nothing_is_confirmed_on_replayed_answers(harness, tune, replayed):
    async def script(call):
        if call.scored and ("rationale" in json.dumps(call.body)) == (replayed == "default"):
            call.headers["x-cache"] = "HIT"
        await answer_correctly(call)

    server = harness.mock(script, engine="vllm")
    found = tune(server, variants=["label-only"], concurrency=[2]).to_dict()
    assert found["verdict"] == "unconfirmed"
    assert found["winner"] == found["baseline"]
    assert "replayed_answers" in codes(found)


def failing_on_rationales(harness, every):
    async def script(call):
        text = text_for(call.body)
        loops = call.scored and "rationale" in text and number_of(call) % every == 0
        await call.answer(text, write=0.01 * len(text), finish="length" if loops else "stop")

    return harness.mock(script, engine="vllm")


def test_a_baseline_with_invalid_answers_still_gives_the_labels_to_keep(harness, tune):
    result = tune(failing_on_rationales(harness, 3), variants=["label-only"], concurrency=2)
    assert result.verdict == "confirmed"
    assert result.to_dict()["baseline"]["invalid"] == approx(1 / 3, abs=0.1)
    assert "The baseline itself misses a limit" in str(result)


def test_a_baseline_without_a_valid_answer_is_named_as_the_cause(harness, tune):
    result = tune(failing_on_rationales(harness, 1), variants=["label-only"], concurrency=2)
    assert result.verdict == "unconfirmed"
    assert "100% of its answers were not valid" in " ".join(str(result).split())


def test_a_baseline_over_the_latency_limit_gives_way_to_a_setup_within_it(harness, tune):
    server = server_with_a_careless_letter(harness)
    result = tune(server, variants=["prefilled"], concurrency=2, max_p95=0.2)
    assert result.to_dict()["winner"]["variant"] == "prefilled"


def test_a_shape_that_loses_a_rare_label_is_not_confirmed(harness):
    async def script(call):
        number = number_of(call)
        is_short = "rationale" not in json.dumps(call.body["response_format"])
        label = "neutral" if number % 7 == 0 and not is_short else "positive"
        text = json.dumps({"label": label}) if is_short else labelled(label)
        await call.answer(None if call.canary else text, write=0.1 if is_short else 0.5)

    panel = harness.panel(600, rows=dict.fromkeys(LABELS, 100))
    settings = {"backends": {"a": harness.mock(script, engine="vllm").url}, "concurrency": 1}
    found = evalkit.tune(
        panel=panel, variants=["label-only"], tolerance=0.3, output=harness.folder / "t", **settings
    ).to_dict()
    assert found["recommendation"]["variant"] == "default"
    assert found["rejected"][0]["reason"].startswith("it loses the label neutral")


def test_rows_that_the_baseline_fails_too_do_not_count_against_a_shape(harness):
    async def script(call):
        if number_of(call) % 20 == 7:
            return call.refuse(400, "the prompt exceeds the maximum context length")
        return await answer_correctly(call)

    settings = {"backends": {"a": harness.mock(script, engine="vllm").url}, "concurrency": 1}
    found = evalkit.tune(
        panel=harness.panel(300), variants=["label-only"], output=harness.folder / "t", **settings
    ).to_dict()
    assert (found["verdict"], found["recommendation"]["confirmed"]) == ("confirmed", True)
    assert found["recommendation"]["labels"]["reference_failed"] > 0
    assert "to which the baseline gave no valid answer" in json.dumps(found["opening"])
