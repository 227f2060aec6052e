"""Bad input gets one line that names the cause."""

import subprocess

import pytest

from evalkit.verbs.race.race_file import read_race
from tests.support.helpers import (
    EVALKIT,
    findings,
    free_port,
    write_panel,
)
from tests.support.stored import right


def error_line(result, code=2):
    (line,) = [line for line in result.err.splitlines() if not line.startswith("Checking")]
    assert result.code == code
    assert result.out == ""
    assert line[:7] == "Error: "
    return line


def test_a_wrong_url_and_an_unknown_model_leave_nothing_behind(harness, cli, tmp_path):
    def run(url, *more):
        return cli("run", "--panel", "demo", "--backend", f"a={url}", "-o", "run", *more)

    assert "Connection refused" in error_line(run(f"127.0.0.1:{free_port()}"), 4)
    assert "is not an address" in error_line(run("embeded"))
    assert "not look like a model server" in error_line(run(harness.mock().url + "/docs"), 4)
    ollama = harness.mock(engine="ollama").url
    assert "did you mean 'smol135:latest'" in error_line(run(ollama, "--model", "smol135:lates"), 4)
    assert "name one with --model" in error_line(run(ollama), 4)
    assert "no model 'nope'" in error_line(
        run(harness.mock(engine="llamacpp").url, "--model", "nope"), 4
    )
    assert "GGUF" in error_line(run("embedded", "--model", "nope"))
    assert not (tmp_path / "run").exists()


def test_an_unusable_backend_is_recorded_and_the_others_go_on(harness, cli):
    backends = [f"--backend=dead=127.0.0.1:{free_port()}", f"--backend=live={harness.mock().url}"]
    result = cli("run", "--panel", harness.panel(), *backends, "-c", 1, "--repeats", 1, "--json")
    assert result.code == 0
    assert [finding["backend"] for finding in findings(result.json(), "unusable")] == ["dead"]
    assert [condition["backend"] for condition in result.json()["conditions"]] == ["live"]


def test_a_run_in_which_no_request_reached_a_server_exits_4(harness, cli):
    dead = f"a=127.0.0.1:{free_port()}"
    assert cli("run", "--panel", "demo", "--backend", dead, "--no-preflight", "-c", 1).code == 4


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("task.toml", "{{ text }}", "{{ review }}", "'review' is undefined"),
        ("task.toml", "{{ text }}", "{text}", "write a column as {{ text }}"),
        ("task.toml", "{{ text }}", "{{ text.__class__.__mro__ }}", "cannot be rendered"),
        ("task.toml", "{{ text }}", "{{ text * 10000000000 }}", "not allowed"),
        ("task.toml", "rubric", "Rubrik", "did you mean 'rubric'"),
        ("task.toml", "rubric", 'label = "lable"\nrubric', "did you mean 'label'"),
        ("schema.json", '"object"', '"objet"', "not a valid JSON Schema"),
        ("schema.json", '"string"}', '"string", "pattern": "("}', "cannot compile"),
        (
            "schema.json",
            '{"type": "string"}',
            '{"$ref": "#/properties/rationale"}',
            "back to itself",
        ),
        ("schema.json", "}", "", "not valid JSON"),
        ("items.jsonl", "item 1", "item 2", "was edited"),
        ("panel.json", '"version": 1', '"version": 9', "upgrade evalkit"),
    ],
)
def test_a_broken_panel_is_named(cli, tmp_path, file, old, new, cause):
    path = write_panel(tmp_path / "panel") / file
    path.write_text(path.read_text().replace(old, new, 1))
    assert cause in error_line(cli("run", "--panel", "panel", "--backend", "a=127.0.0.1:1"))


RACE = 'panel = "demo"\nconcurrency = [1, 2]\n[backends.a]\nurl = "http://127.0.0.1:1"\n'


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("concurrency", "concurency", "did you mean 'concurrency'"),
        ("url", "URL", "did you mean 'url'"),
        ("backends.a", "backend.a", "did you mean 'backends'"),
        ("backends.a", "backends", "[backends.NAME]"),
        ("[1, 2]", "[0]", ">= 1"),
        ("[1, 2]", "[99999]", "<= 16384"),
        ('"demo"', "“demo”", "straight quotes"),
        ('"demo"', '"C:\\Users\\panel"', "backslashes"),
        ('"demo"', '"nowhere"', "does not exist"),
        ("url", 'engine = "vlm"\nurl', "did you mean 'vllm'"),
        ("url", 'api_key_env = "UNSET_KEY"\nurl', "UNSET_KEY"),
        ("url", 'start = "vllm serve"\nurl', "start"),
    ],
)
def test_a_broken_race_file_is_named(cli, tmp_path, old, new, cause):
    (tmp_path / "race.toml").write_text(RACE.replace(old, new, 1), encoding="utf-8")
    assert cause in error_line(cli("run", "race.toml"))


def test_init_writes_a_usable_race_once(cli, tmp_path):
    assert cli("init", "new").code == 0
    assert read_race(tmp_path / "new" / "race.toml", {}).race.backends["local"].managed
    assert "already exists" in error_line(cli("init", "new"))


def test_a_crash_never_reads_as_a_regression(cli, monkeypatch):
    monkeypatch.setattr("evalkit.api.runs.stored_run", lambda _: {}["a-secret-value"])
    result = cli("gate", "a", "b")
    assert result.code == 4
    assert "Internal error" in result.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gate RUN RUN --tolerance 100%", "tolerance"),
        ("report RUN --queue 1" + "0" * 400, "queue"),
        ("report RUN --max-p95 nan", "max_p95"),
        ("report RUN --responses --queue 5", "takes no --queue"),
        ("run --panel demo --backend a=127.0.0.1:1 --timeout nan", "timeout"),
    ],
    ids=lambda value: value[:40],
)
def test_an_option_that_cannot_be_obeyed_is_refused(fake_runs, cli, arguments, cause):
    assert cause in error_line(cli(*arguments.replace("RUN", str(fake_runs.run(right))).split()))


@pytest.mark.parametrize(
    ("redirection", "cause"), [(">&-", "is closed"), (">/dev/full", "No space")]
)
def test_a_result_that_cannot_be_printed_is_a_clear_error(redirection, cause):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *EVALKIT, "report", "dgx-spark-decode"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 4
    assert result.stderr.startswith("Error: cannot print the result")
    assert cause in result.stderr
