"""A report answers its reader's question, and says nothing that is untrue or of no use."""

import json
import shlex

import pandas as pd
import pytest

import evalkit
from evalkit.text import roughly
from tests.promises.pinned import FIXTURES
from tests.support.helpers import LABELS, codes
from tests.support.shaped import answer_correctly, text_for
from tests.support.stored import answer, right, weekly

V3 = FIXTURES / "v3"


def opening(result):
    found = result.to_dict()["opening"]
    return {point["topic"]: point["text"] for point in found["points"]} | found


def charts(result):
    return result.render("html").count("<figure")


def wrong_under(count):
    return lambda asked: LABELS[(asked.number + (asked.number < count)) % 3]


@pytest.mark.parametrize("format", ["text", "md", "html"])
def test_the_list_of_responses_has_each_items_text(cli, fake_runs, format):
    listing = cli("report", fake_runs.run(right), "--responses", "--format", format).out
    assert "item 11 is here" in listing


@pytest.mark.parametrize("verb", ["gate", "history"])
def test_a_page_without_private_rows_gives_the_command_that_includes_them(cli, tmp_path, verb):
    runs = [V3 / "tune-run", V3 / "upgraded-run"]
    words = ["gate", *runs] if verb == "gate" else ["report", *runs, "--history"]
    private = cli(*words, "--format", "md").out
    assert "waits" not in private and "RUN" not in private
    (command,) = [line for line in private.splitlines() if line.startswith("evalkit ")]
    cli(*shlex.split(command)[1:])
    assert "waits" in (tmp_path / f"{verb}.html").read_text()


def test_changed_rows_are_in_the_order_of_the_file():
    gate = evalkit.gate(V3 / "tune-run", V3 / "upgraded-run", with_text=True).to_dict()
    places = [int(change["id"].rpartition("-")[2]) for change in gate["changes"]]
    assert places == sorted(places) and len(places) > 10
    assert all(change["text"] for change in gate["changes"])


def with_method(run, method):
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["race"]["method"] = method
    (run / "manifest.json").write_text(json.dumps(manifest))
    return run


def test_a_history_compares_speed_among_the_runs_that_were_timed_alike(fake_runs):
    def week(number):
        script = wrong_under(30 * (number >= 5))
        return lambda asked: answer(script(asked), seconds=0.6 if number >= 3 else 0.2)

    runs = weekly(fake_runs, map(week, range(6)), name="week-{}", concurrency=4)
    history = evalkit.make_report(
        runs[0], *(with_method(r, "batch") for r in runs[1:]), history=True
    )
    entries = history.to_dict()["history"]
    assert [entry["moved"] for entry in entries][:4] == [[], [], [], ["slower"]]
    assert (entries[3]["speed_since"], entries[5]["moved"]) == ("week-2", ["labels", "slower"])
    assert entries[3]["speed_ratio"] == pytest.approx(1 / 3)
    found = opening(history)
    assert "same software" in found["Server"] and "Requests" not in found
    assert "week-4: it became slower. Labels changed at week-6" in found["headline"]
    page = history.render("html")
    assert "first change: week-4" in page and "first change: week-6" in page


def test_another_timing_method_is_no_difference_in_the_requests(fake_runs):
    before, after = weekly(fake_runs, [right, wrong_under(30)])
    gate = evalkit.gate(before, with_method(after, "batch")).to_dict()
    assert gate["differences"] == ["timing: method steady → batch"]
    assert (gate["verdict"], codes(gate)) == ("fail", set())


def test_a_race_recommends_no_more_requests_than_its_server_has_slots(harness):
    server = harness.simulator(slots=32)
    report = harness.report(server, panel=harness.panel(150), concurrency=[16, 32, 64], repeats=2)
    assert report["recommendation"]["concurrency"] == 32


@pytest.mark.parametrize(("scripts", "is_better"), [((24, 4), True), ((4, 24), False)])
def test_a_gate_fails_on_better_labels_and_says_that_they_are_better(fake_runs, scripts, is_better):
    gate = evalkit.gate(*weekly(fake_runs, map(wrong_under, scripts), items=200))
    headline = opening(gate)["headline"]
    assert gate.exit_code == 1 and "`" not in headline
    assert ("for the better" in headline, "Do not switch" in headline) == (is_better, not is_better)


def test_confusions_count_items_and_not_passes(fake_runs):
    text = evalkit.make_report(fake_runs.run(wrong_under(6), repeats=3)).render("md")
    assert "| positive → negative | 2 |" in text


def test_six_backends_share_one_chart_and_are_compared_with_the_winner_alone(fake_runs):
    def taking(seconds):
        return lambda asked: answer(asked.reference, seconds=seconds)

    scripts = [taking(0.1 * (7 - n)) for n in range(6)]
    levels = [2**n for n in range(7)]
    run = fake_runs.run(*scripts, panel=fake_runs.panel(64), concurrency=levels, repeats=2)
    report = evalkit.make_report(run)
    section = (
        report.render("md").partition("## Comparisons at concurrency 64")[2].partition("##")[0]
    )
    assert section.count("\n| ") == 2 + 5
    speed = report.render("html").partition("<b>Speed</b>")[2].partition("</div>")[0]
    assert speed.count("<svg") == 1
    assert all(f"{name} at concurrency 64" in speed for name in "abcdef")


def test_a_race_with_a_confidence_says_what_a_review_finds():
    report = evalkit.make_report(V3 / "confidence-run")
    assert "1,000 rows in 10,000" in opening(report)["Review"]
    assert "label --confidence" in opening(report)["Review"]


def test_one_concurrency_gets_no_line_chart(fake_runs):
    one, two = (evalkit.make_report(fake_runs.run(right, concurrency=c)) for c in ([1], [1, 2]))
    assert (charts(one), charts(two)) == (1, 5)


def test_a_winning_prompt_is_named_and_a_number_is_no_pack(harness):
    async def script(call):
        if "Be right" in json.dumps(call.body):
            return await answer_correctly(call)
        return await call.answer('{"label": "neutral", "rationale": "why"}')

    variants = {"2": {"prompt": "Be right."}}
    report = harness.run(harness.mock(script), panel=harness.panel(60), variants=variants).report()
    assert opening(report)[""].startswith("That is: use the task of your variant 2, and send")
    assert "about 2 items" not in report.render(full=True)


def test_an_estimate_under_a_second_is_not_about_anything():
    assert [roughly(0), roughly(0.2), roughly(200)] == ["under 1 s", "under 1 s", "about 3 min"]


def test_a_reproduction_says_first_what_differed_and_how_little_it_measured(harness, cli):
    async def script(call):
        item = {"role": "user", "content": "item 0"}
        await call.answer(text_for(call.body | {"messages": [item]}))

    backend = f"ollama={harness.mock(script, engine='vllm').url}"
    ran = cli("reproduce", "dgx-spark-classification", "--backend", backend, "--json")
    assert ran.out, ran.err
    found = ran.json()
    assert found["opening"]["headline"].startswith("This ran on another model, and ")
    assert "of 60 claims could be measured" in found["opening"]["headline"]
    first = found["opening"]["points"][0]
    assert first["topic"] == "Not the same" and "not qwen3.6:27b-bf16" in first["text"]


@pytest.mark.parametrize("size", [40, "all"])
def test_an_accuracy_on_a_balanced_panel_says_that_it_is_not_the_files(fake_runs, tmp_path, size):
    labels = [LABELS[n % 5 == 0] for n in range(200)]
    rows = pd.DataFrame({"text": [f"item {n}" for n in range(200)], "label": labels})
    panel = evalkit.freeze(rows, tmp_path / "panel", text="text", label="label", size=size)
    text = " ".join(str(evalkit.make_report(fake_runs.run(right, panel=panel))).split())
    assert ("another mix of labels than its file" in text) == (size == 40)


def test_the_least_change_that_a_panel_can_show_is_rounded_up(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("text\n" + "".join(f"item {n}\n" for n in range(550)))
    frozen = cli("freeze", "rows.csv", "--text=text", "--labels=a,b", "--size=all", "-o", "panel")
    assert "fewer than 0.6%" in " ".join(frozen.out.split())  # the bound is 0.543%
