"""The shape `decision`, over both routes, in every verb."""

import asyncio
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, roc_auc_score

import evalkit
from evalkit import EvalkitError, clock
from tests.support.deciding import Decider, right_and_sure
from tests.support.helpers import LABELS, codes, findings
from tests.support.mock import captures
from tests.support.model import Model
from tests.support.shaped import answer_correctly

ROUTES = pytest.mark.parametrize("route", ["systemone", "decisions"])
ROWS = [f"item {n} waits" for n in range(100, 130)]
RIGHT = [LABELS[n % 3] for n in range(100, 130)]


def raced(harness, *servers, **settings):
    return harness.report(*servers, preflight=True, **settings)


def labelled(server, rows=ROWS, **settings):
    usual = {"backends": {"a": server.backend}, "labels": LABELS, "quiet": True}
    return evalkit.label(rows, **usual | settings)


def schema_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@ROUTES
@pytest.mark.usefixtures("each_transport")
def test_it_races_beside_chat_and_has_no_figure_that_it_cannot_give(harness, route):
    report = raced(harness, Decider(harness, route=route, chats=True), variants=["decision"])
    chat, decided = report["conditions"]
    assert (decided["variant"], decided["accuracy"], decided["valid"]) == ("decision", 1, 12)
    assert decided["ttft_p50_s"] is None is not chat["ttft_p50_s"]
    assert decided["confidence"]["brier"] == pytest.approx(0.01)  # of 0.9, and not of 0.123


@ROUTES
def test_a_backend_that_only_decides_needs_no_flag(harness, route):
    listing = {"/v1/models": {"models": [{"name": "decider-latest"}]}}
    servers = harness.mock(answer_correctly), Decider(harness, route=route, routes=listing)
    report = raced(harness, *servers, variants=["letter"])
    (decided,) = (one for one in report["conditions"] if one["backend"] == "b")
    assert (decided["accuracy"], decided["agreement"]["same"]) == (1, 12)
    assert report["recommendation"]["backend"] == "b"
    assert codes(report) >= {"only_decides", "variant_skipped"}
    assert "rationale" in json.dumps(report["opening"])


def test_a_chat_server_that_refuses_the_schema_is_not_taken_to_only_decide(harness):
    async def script(call):
        if "response_format" in call.body:
            call.refuse(400, "no schemas")
        else:
            await call.answer('{"label": "neutral", "rationale": "so"}')

    server = Decider(harness, chats=True)
    server.mock.script = script
    assert "only_decides" not in codes(raced(harness, server)) and not server.bodies


@ROUTES
def test_a_job_gives_each_labels_probability_and_resumes(harness, route):
    server, output = Decider(harness, route=route), harness.folder / "out.csv"
    job = {"labels": None, "panel": harness.panel(), "confidence": True, "output": output}
    frame = labelled(server, **job).to_pandas()
    assert list(frame["predicted_label"]) == RIGHT and set(map(float, frame["confidence"])) == {0.9}
    assert "predicted_rationale" not in frame
    assert labelled(server, [*ROWS, "item 7"], resume=True, **job).to_dict()["reused"] == 30


@ROUTES
def test_each_field_is_a_question_and_a_boolean_is_yes_or_no(harness, route):
    server = Decider(harness, route=route)
    labels = {"mood": {"glad": "smiles", "sad": ""}, "size": [1, 2, 3], "urgent": [True, False]}
    frame = labelled(server, ROWS[:2], labels=labels, prompt="Be fair.").to_pandas()
    columns = [f"predicted_{name}" for name in labels]
    assert frame[columns].to_numpy().tolist() == [["glad", 2, False], ["sad", 3, True]]
    questions = server.bodies[-1]["questions"]
    mood, _, urgent = questions.values() if route == "systemone" else questions
    assert mood["instructions"] == "Be fair.\n\nThe question is about: mood."
    if route == "systemone":
        assert (mood["criteria"], urgent["type"]) == ({"glad": "smiles", "sad": None}, "noul")
    else:
        assert mood["choices"] == [{"value": "glad", "description": "smiles"}, {"value": "sad"}]
        assert urgent["type"] == "predicate"


def test_the_rubric_goes_where_the_server_can_cache_it(harness):
    vllm = Decider(harness, chats=True, engine="vllm")
    labelled(vllm, prompt="Be fair.", variants=["decision"])
    assert vllm.bodies[-1]["instructions"] == "Be fair." and "cache_salt" in vllm.bodies[-1]
    assert "Be fair" not in str(vllm.bodies[-1]["questions"])
    hosted, long = Decider(harness, route="decisions"), "Be fair. " * 500
    assert list(labelled(hosted, prompt=long).to_pandas()["predicted_label"]) == RIGHT
    assert hosted.bodies[-1]["input"].startswith(long.strip())
    assert "Be fair" not in str(hosted.bodies[-1]["questions"])


@pytest.mark.parametrize("engine", ["ollama", "llamacpp"])
def test_an_engines_own_fields_are_not_sent(harness, engine):
    server = Decider(harness, chats=True, engine=engine)
    assert list(labelled(server, variants=["decision"]).to_pandas()["predicted_label"]) == RIGHT
    assert {key for body in server.bodies for key in body} == {"model", "state", "questions"}


def test_a_server_that_caches_decisions_without_saying_so_is_timed_on_copies(harness):
    server, seen = Decider(harness), set()

    def remember(body):
        server.seconds = 0.03 if body["state"] in seen else 0.17
        seen.add(body["state"])

    server.reply_with = remember
    (condition,) = raced(harness, server, repeats=3)["conditions"]
    assert condition["valid_per_s"] == pytest.approx(1 / 0.17, rel=0.02)


def test_a_refusal_an_unknown_choice_and_a_missing_probability_are_not_guessed(harness):
    server = Decider(harness, route="decisions")
    odd = {
        "item 101 waits": {"type": "refusal", "name": "label"},
        "item 102 waits": {"type": "choice", "choice": "other", "probabilities": []},
        "item 103 waits": {"type": "choice", "choice": "neutral", "confidence": 0.7},
    }
    server.reply_with = lambda body: (
        web.json_response({"answers": [odd[body["input"]]]}) if body["input"] in odd else None
    )
    frame = labelled(server, confidence=True).to_pandas()
    assert list(frame["outcome"][:4]) == ["valid", "refused", "schema_violation", "valid"]
    assert list(frame["confidence"].isna()[:4]) == [False, True, True, True]


@pytest.mark.parametrize("chats", [True, False])
@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"labels": [f"l{n}" for n in range(40)]}, "40 labels are too many options"),
        ({"labels": [f"l{n}" for n in range(300)]}, "2 to 255 options, and label has 300"),
        ({"schema": schema_of(label={"type": "array", "items": {"enum": LABELS}})}, "is a set"),
        ({"schema": schema_of(label={"type": "string"})}, "label is not from a list"),
        ({"task": "thinking = true"}, "no room to think"),
    ],
)
def test_a_task_that_does_not_fit_names_the_cause(harness, chats, task, cause):
    if "labels" not in task:
        task = {"labels": None, "panel": harness.panel(**task)}
    with pytest.raises(EvalkitError, match=cause):
        labelled(Decider(harness, chats=chats), variants=["decision"] * chats or None, **task)


def test_a_model_that_cannot_decide_and_a_server_without_the_route_are_told_apart(harness):
    server = Decider(harness, chats=True)
    server.reply_with = lambda _: web.json_response({"error": "not supported"}, status=501)
    report = raced(harness, server, harness.mock(answer_correctly), variants=["decision"])
    unable, routeless = (found["message"] for found in findings(report, "variant_skipped"))
    assert "its model cannot decide: HTTP 501: not supported" in unable
    assert "neither /v1/systemone nor /v1/decisions" in routeless


def test_a_tune_tries_it_and_a_gate_and_a_job_use_its_choice(harness):
    server, tune = Decider(harness, chats=True), harness.folder / "tune"
    rows = [f"item {n} waits" for n in range(100, 3100)]
    usual = {"backends": {"a": server.backend}, "quiet": True}
    report = evalkit.tune(rows=rows, panel=harness.panel(), concurrency=4, output=tune, **usual)
    assert (report.verdict, report.to_dict()["winner"]["variant"]) == ("confirmed", "decision")
    assert "waits" not in report.render("python")
    assert evalkit.label(ROWS, use=tune, **usual).to_dict()["variant"] == "decision"
    assert (
        evalkit.gate(tune, evalkit.run(use=tune, output=tune.with_name("same"), **usual)).verdict
        == "pass"
    )
    server.choose = lambda number, options: right_and_sure(number + (number % 4 == 0), options)
    changed = evalkit.run(use=tune, output=tune.with_name("changed"), **usual)
    assert evalkit.gate(tune, changed).verdict == "fail"


@pytest.mark.parametrize("engine", ["xllamacpp", "transformers-serve"])
@pytest.mark.parametrize("case", ["choice", "yes_or_no"])
def test_a_real_servers_reply_gives_its_label_and_that_labels_probability(harness, engine, case):
    captured = captures("decisions")[f"{engine}_{case}"]
    ((name, answer),) = json.loads(captured["body"])["answers"].items()
    server = Decider(harness)
    server.reply_with = lambda _: web.json_response(text=captured["body"].replace(name, "label"))
    field = {"enum": LABELS} if case == "choice" else {"type": "boolean"}
    job = {"labels": None, "panel": harness.panel(schema=schema_of(label=field))}
    (row,) = labelled(server, ROWS[:1], confidence=True, **job).to_pandas().to_dict("records")
    chances = answer.get("probabilities") or {True: answer["noul"], False: 1 - answer["noul"]}
    assert chances[row["predicted_label"]] == max(chances.values())
    assert row["confidence"] == pytest.approx(max(chances.values()))


@pytest.mark.parametrize("engine", ["xllamacpp", "transformers-serve"])
def test_a_real_servers_refusal_of_too_many_options_is_quoted(harness, engine):
    captured = captures("decisions")[f"{engine}_too_many_options"]
    server = Decider(harness)
    server.reply_with = lambda _: web.json_response(
        text=captured["body"], status=captured["status"]
    )
    with pytest.raises(EvalkitError, match="options"):
        labelled(server, variants=["decision"])


def test_a_job_with_a_tolerance_switches_to_it(harness):
    rows = [f"item {n} waits" for n in range(100, 2500)]
    summary = labelled(Decider(harness, chats=True), rows, tolerance=0.05, concurrency=4).to_dict()
    assert summary["variant"] == "decision" and summary["changed_at_most"] <= 0.05, summary["tried"]


def test_a_cap_on_the_cost_holds_and_the_bill_is_counted(harness):
    server = Decider(harness)
    server.backend["price_per_million"] = {"input": 1000, "output": 0}
    cost = labelled(server, max_cost=10).to_dict()["cost"]
    assert cost == pytest.approx(0.04 * len(server.bodies))
    server.bodies.clear()
    with pytest.raises(EvalkitError, match="max-cost"):
        labelled(server, [f"item {n}" for n in range(500)], max_cost=5)
    assert 0.04 * len(server.bodies) <= 5


def seeded_guess(number, options):
    """Right with the chance that it states."""
    draw = random.Random(number)
    chance = round(draw.uniform(0.4, 1), 2)
    return LABELS[(number + (draw.random() > chance)) % 3], chance


def test_the_calibration_figures_are_scikit_learns(harness):
    run = harness.run(Decider(harness, seeded_guess), panel=harness.panel(300), preflight=True)
    found = run.report().to_dict()["conditions"][0]["confidence"]
    labels, chances = zip(*(seeded_guess(n, LABELS) for n in range(300)), strict=True)
    is_right = [label == LABELS[n % 3] for n, label in enumerate(labels)]
    accuracies, means = calibration_curve(is_right, chances, n_bins=10)
    bins = found["reliability"]
    assert [one["accuracy"] for one in bins] == pytest.approx(accuracies)
    assert [one["confidence"] for one in bins] == pytest.approx(means)
    gaps = abs(accuracies - means) * [one["items"] for one in bins]
    assert found["ece"] == pytest.approx(gaps.sum() / 300)
    assert found["brier"] == pytest.approx(brier_score_loss(is_right, chances))
    assert found["roc_auc"] == pytest.approx(roc_auc_score(is_right, chances))
    assert "Confidence against accuracy" in run.report().render("html")


def unsure_of_a_quarter(number, options):
    draw = random.Random(number)
    if draw.random() < 0.25:
        return draw.choice(LABELS), 0.4 + draw.random() / 5
    return LABELS[number % 3], 0.9 + draw.random() / 10


@pytest.mark.parametrize("chats", [False, True])
def test_a_race_says_what_a_cascade_saves_and_a_job_saves_about_that(harness, chats):
    dear, cheap = Model(harness), Decider(harness, unsure_of_a_quarter, chats=chats)
    variants = ["decision"] * chats or None
    run = harness.run(dear, cheap, panel=harness.panel(300), preflight=True, variants=variants)
    saving = run.report().to_dict()["cascade"]
    stage = "b:decision" if chats else "b"
    assert f"of the time: give label --cascade {stage}." in " ".join(str(run.report()).split())
    assert 0.6 < saving["time_saved"] < saving["first_stage_share"] < 0.85
    rows = [f"item {n} waits" for n in range(1000, 4000)]
    backends = {"a": dear.backend, "b": cheap.backend}
    job = labelled(dear, rows, backends=backends, cascade=stage, concurrency=8).to_dict()
    kept = job["cascade"]["first_stage_rows"] / 3000
    assert kept == pytest.approx(saving["first_stage_share"], abs=0.15)


@ROUTES
@pytest.mark.parametrize("client", ["evalkit", "openai"])
def test_the_exported_program_sends_the_same_request(harness, route, client):
    server = Decider(harness, route=route)
    server.backend["client"] = client
    panel = harness.panel(schema=schema_of(label={"enum": LABELS}, urgent={"type": "boolean"}))
    report = harness.run(server, panel=panel, preflight=True).report()
    sent = next(body for body in server.bodies if "item 0 is here" in body.values())
    server.bodies.clear()
    command = [sys.executable, "-c", report.render("python")]
    with ThreadPoolExecutor() as pool:  # the server runs on this thread's loop
        running = pool.submit(subprocess.run, command, capture_output=True, text=True, timeout=60)
        while not running.done():
            clock.run(asyncio.sleep(0.01))
    printed = running.result()
    assert json.loads(printed.stdout) == {"id": 0, "label": "positive", "urgent": False}
    assert server.bodies == [sent]
