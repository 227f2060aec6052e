"""The top of a report says what became of the labels and how sure it is, and its colour follows."""

import re

import pytest

import evalkit
from evalkit.text import percent
from tests.support.crowd import backend, crowd
from tests.support.shaped import answer_correctly
from tests.support.stored import Scripted, answer, right

JARGON = r"client_bound|own repeats|knee|TTFT|p = |e-0|So it is in|0\.\d+ hours"
JARGON += r"|condition|\bloads?\b|\blevels?\b"


def opening_of(result):
    opening = result.to_dict()["opening"]
    every = [*opening["points"], *opening["details"]]
    return opening | {point["topic"]: point["text"] for point in every}


@pytest.fixture
def race(fake_runs):
    def run(*backends, **options):
        options = {"repeats": 3, "panel": fake_runs.panel(60)} | options
        return fake_runs.run(*backends, **options)

    return run


def test_a_sound_result_is_green_and_the_same_in_every_format(race):
    report = evalkit.make_report(race(backend(1), backend(0.2)), queue=1500)
    top = opening_of(report)
    assert (top["headline"], top["tone"]) == ("Use b at concurrency 1", "good")
    assert top["Time"] == "Your 1,500 items take 5 min, against 26 min with the baseline."
    assert top["Speed"].startswith("Reliable: ")
    assert top["Labels"].startswith("Confirmed: all 60 items get the baseline's label")
    assert "60 items, sent 3 times" in top["Tested on"]
    for format in ("text", "md", "html"):
        shown = " ".join(report.render(format).replace("&#39;", "'").replace("\\", "").split())
        assert all(point["text"] in shown for point in top["points"])


def test_changed_labels_are_at_the_top_although_accuracy_is_no_worse(race, fake_runs):
    def wrong_on(numbers, seconds):
        return lambda a: answer(
            ("neutral" if a.reference != "neutral" else "positive")
            if a.number in numbers
            else a.reference,
            seconds=seconds,
        )

    run = race(wrong_on(range(90), 1), wrong_on(range(90, 180), 0.2), panel=fake_runs.panel(600))
    top = opening_of(evalkit.make_report(run))
    assert (top["headline"], top["tone"]) == ("Use b at concurrency 1", "unsure")
    assert "Confirmed by accuracy: 180 of 600 items get a different label" in top["Labels"]
    assert "it loses at most 4.4 points of accuracy" in top["Labels"]


@pytest.mark.parametrize(
    ("script", "repeats", "doubt"),
    [
        (lambda a: answer(a.reference, seconds=0.1 + 0.3 * a.round), 2, "varied widely"),
        (right, 1, "measured only once"),
        (backend(0.2, changes=0.5), 3, "are right, by the panel"),
    ],
)
def test_a_doubtful_winner_is_not_green(race, script, repeats, doubt):
    top = opening_of(evalkit.make_report(race(script, repeats=repeats)))
    assert top["tone"] == "unsure"
    assert doubt in top["Labels" if "right" in doubt else "Speed"]
    assert top["Speed"].startswith("Reliable" if "right" in doubt else "Uncertain")
    assert "All answers were well-formed" in top["Answers"]


def test_an_unusable_backend_is_a_doubt(harness):
    async def broken(call):
        call.refuse(500)

    backends = {
        "up": harness.simulator().backend,
        "down": harness.mock(broken).backend,
    }
    top = opening_of(harness.run(backends=backends, repeats=2, preflight=True).report())
    assert top["tone"] == "unsure"
    assert "down could not be measured in full" in top["Speed"]


def test_a_race_says_what_its_winner_no_longer_gives(harness):
    run = harness.run(harness.mock(answer_correctly, engine="vllm"), variants=["label-only"])
    top = opening_of(run.report())
    assert top["headline"].endswith(": a with label-only at concurrency 1")
    assert "Its answers have no rationale." in top[""]


def test_a_small_panel_cannot_show_that_labels_are_kept(fake_runs):
    top = opening_of(evalkit.make_report(fake_runs.run(backend(1), backend(0.2), repeats=3)))
    assert "at most 22.1% would differ" in top["Labels"]
    assert "Race again on about 60 items" in top["To be sure"]


def test_the_runner_up_is_the_rival_and_not_the_winner_at_another_load(race):
    def unsteady(asked):
        return answer(asked.reference, seconds=asked.concurrency * (0.2 + 0.1 * (asked.round % 2)))

    report = evalkit.make_report(race(backend(0.2, slots=1), unsteady, concurrency=[1, 2]))
    assert report.to_dict()["recommendation"]["runner_up"]["backend"] == "b"
    assert re.search("The runner-up, b at .*, may be as fast", opening_of(report)["Notes"])


@pytest.mark.parametrize(
    ("gain", "said", "grows"), [(1.9, "grows a little", True), (1.18, "only queue", False)]
)
def test_what_is_said_of_scaling_agrees_with_the_rates(race, gain, said, grows):
    def script(asked):
        seconds = 1 if asked.concurrency == 1 else 4 / gain
        return answer(asked.reference, seconds=seconds, first_token_s=seconds - 0.5)

    text = " ".join(evalkit.make_report(race(script, concurrency=[1, 4])).render(full=True).split())
    assert f"{said} ({gain**0.5 - 1:+.1%} for each doubling)" in text
    assert ("still growing" in text) == grows


def test_six_backends_by_five_levels_fit_a_screen_and_use_plain_words(race, cli):
    run = race(backends=crowd(6), concurrency=[1, 2, 4, 8, 16])
    brief, full = (cli("report", run, "--queue", 900, *more).out for more in ([], ["--full"]))
    assert len(brief.splitlines()) <= 50 < len(full.splitlines())
    assert len(re.findall(r"(?m)^backend-\d  +\d+  ", brief)) == 6
    assert not re.search(JARGON, full)
    top = opening_of(evalkit.make_report(run, queue=900))
    assert [point["topic"] for point in top["points"]][1:4] == ["Time", "Labels", "Speed"]
    assert sum(len(point["text"].split()) for point in top["points"]) < 90


def test_one_baseline_serves_the_opening_the_table_and_the_charts(race):
    report = evalkit.make_report(race(backend(1), backend(0.2), concurrency=[1, 8]))
    found, text, page = report.to_dict(), str(report), report.render("html")
    speedup = f"{found['conditions'][-1]['speedup']:.1f}"
    assert f"{speedup} times the baseline's rate" in opening_of(report)["Speed"]
    assert re.search(rf"(?m)^b +8 +use this +\S+ +{speedup} ", text)
    assert re.search(r"(?m)^a +1 +baseline +\S+ +1.00 ", text)
    assert set(re.findall(r"<title>(\w+ at concurrency \d)[^<]*\(baseline\)", page)) == {
        "a at concurrency 1"
    }


def test_notes_explain_only_the_columns_that_are_there():
    text = evalkit.make_report("dgx-spark-classification").render(full=True)
    assert "Same and different" in text and "Macro-F1" not in text and "Kappa" not in text


def test_backends_that_are_too_close_are_one_finding(race):
    report = evalkit.make_report(race(backends={f"b{n}": right for n in range(20)})).to_dict()
    (close,) = (finding for finding in report["findings"] if finding["code"] == "too_close")
    assert len(close["conditions"]) == 20
    assert len(report["comparisons"]) == 190


def test_a_gate_names_its_runs_and_its_figures_reconcile(race, fake_runs):
    panel = fake_runs.panel(60)
    before = race(backend(1, noise=0.1), panel=panel)
    after = race(backend(1, changes=0.2, noise=0.1, seed=1), panel=panel)
    result = evalkit.gate(before, after)
    top, changes = opening_of(result), result.to_dict()["changes"]
    steady = sum(change["steady"] for change in changes)
    assert top["headline"] == f"Gate: fail. Do not switch from {before.name} to {after.name}"
    assert 0 < steady < len(changes)
    assert [point["topic"] for point in top["points"]] == ["Labels", "Accuracy", "Speed"]
    assert top["Labels"].startswith(f"Changed: {len(changes)} of 60 items got a different label")
    was, now = (evalkit.load_run(run).conditions["accuracy"][0] for run in (before, after))
    assert top["Accuracy"] == f"It fell from {percent(was)} to {percent(now)}."
    assert f"{steady} changed every time" in top["Statistics"]
    assert re.search(r"changed \(at most [\d.]+%\), where [\d.]+% differ in all", top["Statistics"])
    assert not re.search(JARGON, result.render(full=True))
    assert f"Changed items ({steady})" in result.render("md")


def test_a_gates_opening_shortens_digests_and_its_json_does_not(race, fake_runs):
    panel = fake_runs.panel(60)
    before, after = (race(Scripted(identity={"digest": d * 64}), panel=panel) for d in "ab")
    result = evalkit.gate(before, after)
    assert opening_of(result)["What differs"].endswith(f"digest {'a' * 12} → {'b' * 12}.")
    assert result.to_dict()["differences"] == [f"a: digest {'a' * 64} → {'b' * 64}"]


def test_a_lone_condition_is_compared_with_nothing(race):
    assert "no labels to compare" in opening_of(evalkit.make_report(race(right)))["Labels"]


def test_one_gguf_in_two_servers_and_runaway_answers_raise_no_false_alarm(race):
    gguf = {"weight_format": "gguf", "parameters": 134_515_008}

    def runs_away(asked):
        if asked.number % 10:
            return answer(asked.reference, seconds=1)
        return answer(text="{" + " " * 500, finish_reason="length", output_tokens=512, seconds=1)

    ollama = Scripted(runs_away, identity=gguf | {"engine": "ollama", "quantization": "Q8_0"})
    llama = Scripted(identity=gguf | {"engine": "llamacpp", "source": "smol-q8_0.gguf"})
    codes = {
        finding["code"]
        for finding in evalkit.make_report(race(ollama, llama)).to_dict()["findings"]
    }
    assert "failures" in codes
    assert not codes & {"not_like_for_like", "shorter_answers"}
