"""Each release's public surface keeps working. added.txt lists what is new since the last."""

import inspect

import click

import evalkit
from docs.generate import members
from evalkit.api.racing import RaceSettings
from evalkit.api.runs import EXIT_CODES, LimitOptions
from evalkit.cli.main import VERBS
from evalkit.cli.main import cli as commands
from evalkit.files import read_json
from evalkit.report.words.findings import FINDINGS
from evalkit.store.race import Backend, Race
from evalkit.task.answers import OUTCOMES
from tests.promises.pinned import FIXTURES
from tests.support.helpers import ROOT

ADDED = ROOT / "tests" / "promises" / "added.txt"
KEYED_BY_DATA = (
    "outcomes",
    "labels",
    "strata",
    "fields",
    "setting",
    "skipped",
    "confusion",
    "pass_rates",
    "body",
    "sdk_arguments",
)


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for inner in value for key in keys_of(inner, path)}
    if not isinstance(value, dict):
        return set()
    found = {f"{path}{key}" for key in value}
    for key, inner in value.items():
        if key not in KEYED_BY_DATA or (isinstance(inner, dict) and "verdict" in inner):
            found |= keys_of(inner, f"{path}{key}.")
    return found


def surface(harness, cli):
    root = click.Context(commands)
    api = {}
    for name in evalkit.__all__:
        value = getattr(evalkit, name)
        if inspect.isfunction(value):
            api[name] = list(inspect.signature(value).parameters)
        else:
            api[name] = sorted(members(value)) if inspect.isclass(value) else []
    flipping, other = (
        harness.simulator(flip_share=0.2, invalid_share=0.1),
        harness.simulator(label_seed=1),
    )
    run, second = (
        harness.run(a, other, repeats=2, concurrency=[1, 2]).path for a in (flipping, other)
    )
    backend = f"--backend=a={other.backend['url']}"
    (harness.folder / "queue.csv").write_text("id,text\n1,fine\n2,\n")
    documents = {
        "freeze": ["freeze", ROOT / "panels/demo/pool.jsonl", "--text", "text", "-o", "frozen"],
        "check": ["check", "--panel", "demo", backend],
        "report": ["report", run, "--queue", 10, "--min-valid", 0.999, "--tolerance", 1],
        "arrivals": ["report", FIXTURES / "v2" / "arrivals-run"],
        "priced": ["report", FIXTURES / "v2" / "priced-run", "--queue", 10],
        "confirmed": ["report", FIXTURES / "v2" / "tune-run"],
        "decode": ["report", FIXTURES / "v1" / "decode-run"],
        "study": ["report", "dgx-spark-classification"],
        "responses": ["report", run, "--responses"],
        "gate": ["gate", run, second, "--max-slowdown", 0.1],
        "reproduce": ["reproduce", second, backend],
        "tune": ["tune", "--panel", harness.panel(24), backend, "--variant", "letter", "-c", 1],
        "label": ["label", "queue.csv", backend, "--use", second, "-o", "labelled.csv"],
    }
    return {
        "api": api,
        "settings": sorted([*RaceSettings.__annotations__, *LimitOptions.__annotations__]),
        "race keys": sorted([*Race.__struct_fields__, *Backend.__struct_fields__]),
        "flags": {
            verb: sorted(
                flag
                for one in commands.get_command(root, verb).params
                for flag in one.opts
                if flag[0] == "-"
            )
            for verb in VERBS
        },
        "json": {
            name: sorted(keys_of(cli(*one, "--json").json())) for name, one in documents.items()
        },
        "csv": sorted(cli("report", run, "--format", "csv").out.splitlines()[0].split(",")),
        "outcomes": list(OUTCOMES),
        "findings": sorted(FINDINGS),
        "exit codes": EXIT_CODES
        | {"input": evalkit.InputError.exit_code, "other": evalkit.EvalkitError.exit_code},
    }


def names_in(value, path=""):
    if isinstance(value, dict):
        return {name for key, inner in value.items() for name in names_in(inner, f"{path}{key}: ")}
    if isinstance(value, list):
        return {path.rstrip(": ")} | {f"{path}{inner}" for inner in value}
    return {f"{path}{value}"}


def test_the_public_surface_only_grows_and_only_on_purpose(harness, cli):
    now = surface(harness, cli)
    releases = [read_json(FIXTURES / name / "surface.json") for name in ("v1", "v2")]
    for released in releases:
        assert names_in(released) - names_in(now) == set()
        for name, parameters in released["api"].items():
            assert [one for one in now["api"][name] if one in parameters] == parameters
    assert sorted(names_in(now) - names_in(releases[-1])) == ADDED.read_text().splitlines()
