"""A tune with `--rows`: what it sends, what it checks, what it says and what it stores."""

import asyncio
import csv
import json
import re
import stat
import subprocess
from collections import Counter

import pytest
from pytest import approx

import evalkit
from evalkit import clock
from tests.label.sent import rows_in
from tests.label.test_verification import is_default, shifted
from tests.support.helpers import LABELS, codes
from tests.support.shaped import text_for

SHORT = {"variants": ["label-only"]}


def sixteen_slots(
    harness, text=lambda call: text_for(call.body), extra_s=lambda call: 0, **options
):
    """The default shape takes 0.6 s, and any other 0.15 s."""
    seats = asyncio.Semaphore(16)

    async def script(call):
        async with seats:
            server.busy += 1
            answer = None if call.canary else text(call)
            try:
                await call.answer(
                    answer, wait=0.05 + extra_s(call), write=0.55 if is_default(call) else 0.1
                )
            finally:
                server.busy -= 1

    server = harness.mock(script, **{"engine": "vllm"} | options)
    server.busy = 0
    return server


@pytest.fixture
def queue(tmp_path):
    def write(rows=2000):
        texts = [f"item {100 + n} waits" for n in range(rows)] if isinstance(rows, int) else rows
        with (tmp_path / "queue.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["text"], *([text] for text in texts)])
        return tmp_path / "queue.csv"

    return write


@pytest.fixture
def tune(harness, queue, tmp_path):
    panel = harness.panel(60)

    def start(server, rows=2000, **settings):
        usual = {"backends": {"a": server.backend}, "panel": panel, "output": tmp_path / "run"}
        return evalkit.tune(rows=queue(rows), **usual | {"quiet": True} | settings)

    return start


def is_unmarked(call):
    return all(
        re.match(r'(<item key="1">\n)?item ', m["content"])
        for m in call.body["messages"]
        if m["role"] == "user"
    )


@pytest.mark.parametrize("engine", ["vllm", None])
def test_shapes_come_first_so_the_slow_one_is_seldom_sent(harness, tune, engine):
    server = sixteen_slots(harness, engine=engine)
    found = tune(server, **SHORT).to_dict()
    winner, baseline = found["winner"], found["baseline"]
    assert (found["verdict"], winner["concurrency"], baseline["concurrency"]) == (
        "confirmed",
        16,
        16,
    )
    assert (winner["valid_per_s"], baseline["valid_per_s"]) == approx(
        (16 / 0.15, 16 / 0.6), rel=0.03
    )
    assert sum(map(is_default, server.calls)) <= 250
    assert sum(map(is_unmarked, server.calls)) >= 0.9 * len(server.calls)
    for setup in found["tried"]:
        assert setup["speedup"] == approx(setup["valid_per_s"] / baseline["valid_per_s"])


def test_no_rate_comes_from_a_cached_row_and_no_copy_is_needed(harness, tune):
    seen = set()

    def reading_s(call):
        prompt = next(m["content"] for m in call.body["messages"] if m["role"] == "user")
        is_cached, _ = prompt in seen, seen.add(prompt)
        return 0 if is_cached else 0.25

    server = sixteen_slots(harness, extra_s=reading_s, engine="llamacpp")
    found = tune(server, variants=["label-only", "prefilled"]).to_dict()
    assert found["verdict"] == "confirmed"
    for setup in found["tried"]:
        request_s = 0.85 if setup["variant"] == "default" else 0.4
        assert setup["valid_per_s"] == approx(setup["concurrency"] / request_s, rel=0.03)
    assert sum(map(is_unmarked, server.calls)) >= 0.9 * len(server.calls)


@pytest.mark.usefixtures("trusted_model")
def test_label_takes_over_the_winners_answers(harness, tune, tmp_path):
    server = sixteen_slots(harness)
    tune(server, 600, **SHORT)
    server.calls.clear()
    job = {
        "backends": {"a": server.backend},
        "use": tmp_path / "run",
        "output": tmp_path / "out.csv",
    }
    summary = evalkit.label(tmp_path / "queue.csv", **job).to_dict()
    assert summary["reused"] == 600 - len(server.calls) >= 144
    with (tmp_path / "out.csv").open() as file:
        assert [row["predicted_label"] for row in csv.DictReader(file)] == [
            LABELS[(100 + n) % 3] for n in range(600)
        ]


def test_the_baselines_accuracy_comes_first(harness, tune):
    def half_right(call):
        return (
            shifted(call)
            if int(re.search(r"item (\d+)", call.prompt)[1]) % 2
            else text_for(call.body)
        )

    found = tune(sixteen_slots(harness, half_right), **SHORT).to_dict()
    assert found["baseline"]["accuracy"] == found["winner"]["accuracy"] == approx(0.5, abs=0.2)
    assert "are right, by the panel" in found["opening"]["points"][2]["text"]
    assert found["opening"]["tone"] == "unsure"


def test_a_model_that_gives_one_label_is_named(harness, tune):
    server = sixteen_slots(
        harness, lambda call: re.sub("|".join(LABELS), "neutral", text_for(call.body))
    )
    found = tune(server, **SHORT).to_dict()
    assert "one_label" in codes(found)
    assert found["opening"]["tone"] == "unsure"


@pytest.mark.parametrize("variants", [["label-only"], ["default"]])
def test_labels_that_change_with_the_load_keep_it_low(harness, tune, variants):
    def crowded(call):
        is_swayed = server.busy > 2 and rows_in(call) and rows_in(call)[0] % 4 == 0
        return shifted(call) if is_swayed else text_for(call.body)

    server = sixteen_slots(harness, crowded)
    result = tune(server, variants=variants)
    found = result.to_dict()
    assert (found["verdict"], found["winner"]["concurrency"]) == ("confirmed", 2)
    assert (found["winner"]["variant"], found["baseline"]["concurrency"]) == (variants[0], 1)
    assert "labels depend on the concurrency" in " ".join(str(result).split())


def test_a_shape_that_never_gives_a_rare_label_is_rejected_by_the_panel(harness, tune):
    def never_neutral(call):
        return (
            text_for(call.body)
            if is_default(call)
            else text_for(call.body).replace("neutral", "positive")
        )

    rows = [
        f"item {101 + 3 * n if n % 100 == 0 else 102 + 3 * n + n % 2} waits" for n in range(2000)
    ]
    found = tune(sixteen_slots(harness, never_neutral), rows, **SHORT).to_dict()
    assert (found["verdict"], found["winner"]["concurrency"]) == ("baseline", 16)
    assert "loses the label neutral" in found["rejected"][0]["reason"]


def test_rare_long_rows_count_in_the_rate(harness, tune):
    rows = [f"item {100 + n} waits{' long' * 300 * (n % 200 == 0)}" for n in range(4000)]
    server = sixteen_slots(harness, extra_s=lambda call: 25 * ("long" in call.prompt))
    winner = tune(server, rows, **SHORT).to_dict()["winner"]
    assert winner["valid_per_s"] == approx(16 / (0.15 + 25 / 200), rel=0.1)
    assert winner["valid_per_s_ci"] is None


def test_packs_are_confirmed_as_label_forms_them(harness, tune):
    def swayed(call):
        is_of_like_items = len(rows := rows_in(call)) > 1 and len({row % 3 for row in rows}) == 1
        return shifted(call) if is_of_like_items else text_for(call.body)

    server, packed = sixteen_slots(harness, swayed), {"variants": ["packed-4"], "concurrency": 4}
    assert tune(server, 900, **packed).verdict == "confirmed"
    assert sum(map(is_default, server.calls)) <= 230
    in_order = [f"item {100 + n} waits" for n in sorted(range(900), key=lambda n: n % 3)]
    assert tune(server, in_order, output=harness.folder / "sorted", **packed).verdict == "baseline"


def test_packs_of_a_queue_that_is_too_long_to_draw_whole_are_stored_and_resumed(
    harness, tune, tmp_path
):
    server, packed = (
        sixteen_slots(harness),
        {"variants": ["packed-4"], "concurrency": 2, "resume": True},
    )
    assert tune(server, 9000, budget=40, **packed).verdict == "unconfirmed"
    assert tune(server, 9000, budget=400, **packed).verdict == "confirmed"
    packs = [rows for call in server.calls if is_unmarked(call) and len(rows := rows_in(call)) > 1]
    assert all(rows == [*range(rows[0], rows[0] + 4)] and rows[0] % 4 == 0 for rows in packs)


def test_what_a_short_budget_left_out_is_listed_and_tried_on_resuming(harness, tune):
    async def script(call):
        text = None if call.canary else text_for(call.body)
        await call.answer(text, wait=0.02, write=0.2 if is_default(call) else len(text or "") / 400)

    server, settings = harness.mock(script, engine="vllm"), {"concurrency": 1, "resume": True}
    first = tune(server, 600, budget=10, **settings)
    left_out = {setup["variant"] for setup in first.to_dict()["not_tried"]}
    assert left_out
    assert all(variant in str(first) for variant in left_out)
    second = tune(server, 600, budget="1h", **settings).to_dict()
    assert left_out < {setup["variant"] for setup in second["tried"]}
    assert (second["not_tried"], second["verdict"], second["winner"]["variant"]) == (
        [],
        "confirmed",
        "letter",
    )


@pytest.mark.parametrize("rows", [140, 2000])
def test_it_says_early_what_the_budget_covers_and_whether_it_repays_itself(
    harness, tune, monkeypatch, rows
):
    said = []
    monkeypatch.setattr("evalkit.stderr.tell", lambda line: said.append((clock.now(), line)))

    async def script(call):
        await call.answer(
            None if call.canary else text_for(call.body), write=8 if is_default(call) else 2
        )

    server, began = harness.mock(script, engine="vllm"), clock.now()
    tune(server, rows, quiet=False, concurrency=16, **SHORT)
    early = " ".join(line for at, line in said if at - began < 60)
    assert "the budget" in early
    assert ("unlikely to save time" in early) == (rows == 140)
    assert any("unlikely to save time" in line for _, line in said) == (rows == 140)
    assert any(re.search(r"Confirming.*\d+ rows compared, 0 changed", line) for _, line in said)


def test_private_rows_stay_private(harness, tune, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    server = sixteen_slots(harness)
    result = tune(server, 5000, concurrency=2, **SHORT)
    assert all("waits" not in result.render(format) for format in ("json", "html", "python", "md"))
    assert "Your text goes here" in result.render("python")
    run = tmp_path / "run"
    assert stat.S_IMODE(run.stat().st_mode) == 0o700
    listed = subprocess.run(
        ["git", "status", "-s", run], cwd=tmp_path, capture_output=True, check=True
    )
    assert listed.stdout == b""
    everything = "".join(path.read_text() for path in run.rglob("*") if path.is_file())
    stored = Counter(int(number) - 100 for number in re.findall(r"item (\d+) waits", everything))
    assert stored.keys() <= {row for call in server.calls for row in rows_in(call)}
    assert set(stored.values()) == {1}


def test_resuming_refuses_another_queue_and_an_edited_row_is_noticed(harness, tune, tmp_path):
    server = sixteen_slots(harness)
    tune(server, 400, concurrency=2, **SHORT)
    with pytest.raises(evalkit.InputError, match="queue's rows have changed"):
        tune(server, 401, concurrency=2, resume=True, **SHORT)
    path = min((tmp_path / "run/rows").iterdir())
    path.write_text(path.read_text().replace("waits", "went"))
    with pytest.raises(evalkit.InputError, match="was edited"):
        evalkit.make_report(tmp_path / "run")


def test_a_race_file_for_batches_serves_a_tune_too(harness, queue, tmp_path):
    race = f'method = "batch"\n[backends.a]\nurl = "{sixteen_slots(harness).url}"'
    (tmp_path / "race.toml").write_text(race)
    settings = {"panel": harness.panel(), "rows": queue(400), "output": tmp_path / "run"}
    assert (
        evalkit.tune(tmp_path / "race.toml", concurrency=2, **settings, **SHORT).verdict
        == "confirmed"
    )


def test_keeping_accuracy_weighs_the_panel_by_its_source_and_gives_usable_advice(harness):
    def loses_the_common_label(call):
        number = int(re.search(r"item (\d+)", call.prompt)[1])
        return (
            shifted(call)
            if not is_default(call) and number % 30 < 9 and not number % 3
            else text_for(call.body)
        )

    def tuned(server, size, name):
        panel = harness.panel(size, rows={"positive": 700, "negative": 150, "neutral": 150})
        settings = {"backends": {"a": server.backend}, "concurrency": 2, "keep": "accuracy"}
        return evalkit.tune(panel=panel, output=harness.folder / name, **settings, **SHORT)

    assert tuned(sixteen_slots(harness, loses_the_common_label), 600, "lost").verdict == "baseline"
    advice = " ".join(str(tuned(sixteen_slots(harness), 40, "few")).split())
    assert "Freeze a larger panel" in advice
    assert "--rows" not in advice


@pytest.mark.parametrize("status", [200, 422])
def test_a_row_that_a_server_repeats_reaches_no_report(harness, tune, status):
    async def script(call):
        if "SECRET" not in call.prompt:
            return await call.answer(None if call.canary else text_for(call.body))
        echo = json.dumps({"label": call.prompt})
        return await call.answer(echo) if status == 200 else call.refuse(status, echo)

    rows = [f"item {100 + n} waits{' SECRET' * (n == 7)}" for n in range(100)]
    result = tune(harness.mock(script, engine="vllm"), rows, concurrency=4, **SHORT)
    assert result.to_dict()["findings"]
    assert "SECRET" not in result.render("json") + result.render("html")


def test_a_tune_that_began_with_every_shape_resumes_with_them(harness, queue, tmp_path):
    """Release 2 tried label-only even where the task asked for nothing else."""
    server = sixteen_slots(harness)
    settings = {"rows": queue(400), "text": "text", "labels": list(LABELS), "quiet": True}
    settings |= {"backends": {"a": server.backend}, "output": tmp_path / "run"}
    shapes = ["label-only", "prefilled", "letter", "packed-4"]
    evalkit.tune(variants=shapes, budget=1, **settings)
    resumed = evalkit.tune(budget=30, resume=True, **settings).to_dict()
    assert "label-only" in {setup["variant"] for setup in resumed["tried"]}
