"""Bad input gets one line that names the cause; schemas are judged as the standard says."""

import asyncio
import json

import pytest

import evalkit
from evalkit.measure.plan import make_plan
from evalkit.task.schema import Schema
from tests.support.helpers import (
    SCHEMA,
    findings,
    free_port,
    shared_data,
    simulator_process,
    write_panel,
)


def complaint(result, code=2):
    (line,) = [line for line in result.err.splitlines() if not line.startswith("Checking")]
    assert (result.code, result.out, line[:7]) == (code, "", "Error: ")
    return line


def test_a_wrong_url_and_an_unknown_model_leave_nothing_behind(lab, cli, tmp_path):
    def run(url, *more):
        return cli("run", "--panel", "demo", "--backend", f"a={url}", "-o", "run", *more)

    assert "Connection refused" in complaint(run(f"127.0.0.1:{free_port()}"), 4)
    assert "is not an address" in complaint(run("embeded"))
    assert "not look like a model server" in complaint(run(lab.mock().url + "/docs"), 4)
    ollama = lab.mock(engine="ollama").url
    assert "did you mean 'smol135:latest'" in complaint(run(ollama, "--model", "smol135:lates"), 4)
    assert "name one with --model" in complaint(run(ollama), 4)
    assert "no model 'nope'" in complaint(
        run(lab.mock(engine="llamacpp").url, "--model", "nope"), 4
    )
    assert "GGUF" in complaint(run("embedded", "--model", "nope"))
    assert not (tmp_path / "run").exists()


def test_an_unusable_backend_is_recorded_and_the_others_go_on(lab, cli):
    backends = [f"--backend=dead=127.0.0.1:{free_port()}", f"--backend=live={lab.mock().url}"]
    result = cli("run", "--panel", lab.panel(), *backends, "-c", 1, "--repeats", 1, "--json")
    assert result.code == 0
    assert [one["backend"] for one in findings(result.json(), "unusable")] == ["dead"]
    assert [one["backend"] for one in result.json()["conditions"]] == ["live"]


def test_a_run_in_which_no_request_reached_a_server_exits_4(lab, cli):
    dead = f"a=127.0.0.1:{free_port()}"
    assert cli("run", "--panel", "demo", "--backend", dead, "--no-preflight", "-c", 1).code == 4


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("task.toml", "{{ text }}", "{{ review }}", "'review' is undefined"),
        ("task.toml", "{{ text }}", "{text}", "write a field as {{ text }}"),
        ("task.toml", "{{ text }}", "{{ text.__class__.__mro__ }}", "cannot be rendered"),
        ("task.toml", "{{ text }}", "{{ text * 10000000000 }}", "not allowed"),
        ("task.toml", "rubric", "Rubrik", "did you mean 'rubric'"),
        ("task.toml", "rubric", 'label = "lable"\nrubric', "did you mean 'label'"),
        ("schema.json", '"object"', '"objet"', "not a valid JSON Schema"),
        ("schema.json", '"string"}', '"string", "pattern": "\\\\p{L}"}', "cannot compile"),
        ("schema.json", '{"type": "string"}', '{"$ref": "#/properties/rationale"}', "circle"),
        ("schema.json", "}", "", "not valid JSON"),
        ("items.jsonl", "item 1", "item 2", "was edited"),
        ("panel.json", '"version": 1', '"version": 9', "upgrade evalkit"),
    ],
)
def test_a_broken_panel_is_named(cli, tmp_path, file, old, new, cause):
    path = write_panel(tmp_path / "panel") / file
    path.write_text(path.read_text().replace(old, new, 1))
    assert cause in complaint(cli("run", "--panel", "panel", "--backend", "a=127.0.0.1:1"))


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
    assert cause in complaint(cli("run", "race.toml"))


def test_a_race_file_saved_on_windows_reads_the_same_or_names_the_encoding(tmp_path):
    path = tmp_path / "race.toml"
    path.write_text(RACE)
    plain = make_plan(path, {}).race
    path.write_text('method = "Steady"\n' + RACE, encoding="utf-8-sig", newline="\r\n")
    assert make_plan(path, {}).race == plain
    path.write_text(RACE, encoding="utf-16")
    with pytest.raises(evalkit.InputError, match="UTF-8"):
        make_plan(path, {})


def test_flags_override_the_file_and_its_paths_are_relative_to_it(tmp_path):
    panel = write_panel(tmp_path / "mine")
    (tmp_path / "race.toml").write_text(RACE.replace("demo", "mine") + "concurrency = [16]\n")
    race = make_plan(tmp_path / "race.toml", {"concurrency": 4, "model": {"a": "m"}}).race
    assert (race.panel, race.levels_of("a"), race.backends["a"].model) == (str(panel), [4], "m")


def test_init_writes_a_usable_race_once(cli, tmp_path):
    assert cli("init", "new").code == 0
    assert make_plan(tmp_path / "new" / "race.toml", {}).race.backends["local"].managed
    assert "already exists" in complaint(cli("init", "new"))


def test_a_crash_never_reads_as_a_regression(cli, monkeypatch):
    monkeypatch.setattr("evalkit.api.runs.stored_run", lambda _: {}["a-secret-value"])
    result = cli("gate", "a", "b")
    assert (result.code, "Internal error" in result.err) == (4, True)


def test_validity_agrees_with_the_json_schema_test_suite():
    judged, refused = 0, []
    for path in shared_data("jsonschema-suite").glob("draft2020-12/*.json"):
        for group in json.loads(path.read_text(encoding="utf-8")):
            try:
                schema = Schema(group["schema"])
            except evalkit.InputError as error:
                refused.append(str(error))
                continue
            for case in group["tests"]:
                assert schema.accepts(case["data"]) == case["valid"], (path.name, case)
                judged += 1
    assert judged >= 400
    assert all("cannot compile" in why or "fetches nothing" in why for why in refused)


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef", "$schema", "$id"])
def test_no_schema_makes_evalkit_fetch_anything(lab, cli, monkeypatch, keyword):
    monkeypatch.setattr("urllib.request.urlopen", lambda *_: pytest.fail("it fetched"))
    bait = lab.mock()
    panel = lab.panel(1, schema=SCHEMA | {keyword: f"{bait.url}/schema.json"})
    result = cli("run", "--panel", panel, "--backend", f"a={lab.mock().url}", "-c", 1)
    assert (result.code, bait.hits) == (2 if keyword.lower().endswith("ref") else 0, [])


def test_a_nested_boolean_label_is_read_and_what_cannot_match_is_found(lab):
    schema = {"properties": {"verdict": {"properties": {"ok": {"type": "boolean"}}}}}
    panel = lab.panel(3, schema=schema, task='label = "verdict.ok"')
    run = lab.run(lab.mock(lambda call: call.answer('{"verdict": {"ok": true}}')), panel=panel)
    assert run.responses["label"].tolist() == ["true"] * 3
    assert findings(run.report().to_dict(), "unreachable_labels")
    assert findings(lab.report(lab.mock(lambda call: call.answer("{}")), panel=panel), "no_label")


def test_the_api_works_inside_a_running_event_loop(tmp_path):
    async def notebook_cell(url):
        panel = evalkit.load_panel("demo")
        settings = {"concurrency": [1, 2], "repeats": 1, "output": tmp_path / "run"}
        return evalkit.run(panel=panel, backends={"a": url}, **settings)

    with simulator_process() as url:
        run = asyncio.run(notebook_cell(url))
    assert run.conditions["valid"].tolist() == [12, 12]
    assert len(evalkit.load_run(run).responses) == 24
