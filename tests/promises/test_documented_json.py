"""docs/json.md has every key that is printed, and no other."""

import re

import pandas as pd
import pytest

import evalkit
from tests.promises.pinned import FIXTURES
from tests.support.deciding import Decider
from tests.support.helpers import ROOT
from tests.support.shaped import answer_correctly

V1, V2 = FIXTURES / "v1", FIXTURES / "v2"
SECTIONS = dict(
    re.findall(
        r"^## (\w+).*?\n(.*?)(?=^## |\Z)", (ROOT / "docs/json.md").read_text("utf-8"), re.M | re.S
    )
)
# The keys inside these are the user's or a server's own names.
OPAQUE = {
    "body",
    "sdk_arguments",
    "setting",
    "outcomes",
    "pass_rates",
    "confusion",
    "skipped",
    "label_loss",
    "label_loss_ci",
    "tags",
    "ids",
}
BY_NAME = {"fields", "per_label", "strata", "accuracy", "shares", "by_pass_and_stratum"}


def documented(*sections):
    rows = (line for name in sections for line in SECTIONS[name].splitlines() if line[:1] == "|")
    return set(re.findall(r"`(\w+)`", "\n".join(rows))) - {"null", "auto"}


def printed(value, inside=None):
    if isinstance(value, list):
        return set().union(*(printed(part, inside) for part in value))
    if not isinstance(value, dict) or inside in OPAQUE:
        return set()
    if inside == "labels" and not value.keys() & {"reference", "verdict"}:
        return set()
    if inside in BY_NAME:
        return printed(list(value.values()))
    inner = (printed(part, key) for key, part in value.items())
    return {key.removesuffix("_ci") for key in value}.union(*inner)


def assert_documented(documents, section, *also, not_seen=()):
    """`not_seen` are keys of parts that these documents leave out or empty."""
    keys = printed(documents)
    assert keys - documented("Shared", section, *also) == set()
    assert documented(section) - keys == set(not_seen)


def report_of(*sources, **options):
    return evalkit.make_report(*sources, **options).to_dict()


def test_reports(harness):
    runs = [V1 / "several-run", V1 / "auto-run", "dgx-spark-classification"]
    runs += [V2 / f"{name}-run" for name in ("variants", "priced", "arrivals", "decode", "fields")]
    reports = [report_of(run) for run in [*runs, FIXTURES / "v3" / "confidence-run"]]
    servers = harness.mock(answer_correctly), Decider(harness)
    reports.append(harness.report(*servers, preflight=True, variants=["shuffled"]))
    answers = {"old": pd.DataFrame({"id": ["i000"], "label": "neutral"})}
    reports.append(harness.report(servers[0], answers=answers))
    assert_documented(reports, "report", not_seen=["requests"])


def test_tunes():
    tunes = [report_of(FIXTURES / "v3" / name) for name in ("tune-run", "short-tune")]
    assert_documented(tunes, "tune")


def test_a_gate_and_a_history():
    runs = V2 / "fields-run", V2 / "upgraded-run"
    assert_documented(evalkit.gate(*runs, max_slowdown=0.1).to_dict(), "gate")
    assert_documented(report_of(*runs, history=True), "history")


@pytest.mark.parametrize("verb", ["check", "reproduce", "freeze", "responses"])
def test_the_other_verbs(harness, cli, verb):
    backend = f"--backend=a={harness.mock(answer_correctly, engine='vllm').url}"
    commands = {
        "check": [["check", "--panel", V2 / "variants-run" / "panel", backend]],
        "reproduce": [["reproduce", V2 / "tune-run", backend, "--repeats", 1]],
        "freeze": [["freeze", V2 / "source.csv", "--text", "text", "--label", "mood", "-o", "p"]],
        "responses": [["report", V2 / run, "--responses"] for run in ("decode-run", "fields-run")],
    }
    documents = [cli(*command, "--json").json() for command in commands[verb]]
    assert_documented(documents, verb, *(["gate"] if verb == "reproduce" else []))


def test_a_job(harness, cli, tmp_path):
    async def script(call):
        await (call.answer("junk") if "item 7 " in call.prompt else answer_correctly(call))

    rows = [f"item {n} is kind{n % 3}" for n in range(700)]
    (tmp_path / "queue.csv").write_text("\n".join(["text", *rows]))
    options = ["--panel", harness.panel(), "--backend", harness.mock(script).url, "-o", "out.csv"]
    job = cli("label", "queue.csv", *options, "--cascade", "student", "--json").json()
    options[-1] = "searched.csv"
    searched = cli("label", "queue.csv", *options, "--tolerance", "10%", "--json").json()
    assert_documented([job, searched], "label")
    assert_documented(cli("label", "queue.csv", *options, "--dry-run", "--json").json(), "estimate")


def test_a_review(cli, tmp_path):
    (tmp_path / "out.csv").write_text("text,predicted_label\na,x\nb,y\n")
    (tmp_path / "checked.csv").write_text("row,text,checked_label\n1,a,y\n")
    steps = [["-o", "sheet.csv"], ["--checked", "checked.csv"]]
    assert_documented(
        [cli("review", "out.csv", *step, "--json").json() for step in steps], "review"
    )
