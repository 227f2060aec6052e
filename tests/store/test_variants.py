"""A run stores the prompts that it sent, so it never depends on rendering them again."""

import json
import shutil

import pytest

import evalkit
from tests.support.helpers import ROOT

RANDOM = "{{ text }} {{ 'abcdefghijklmnopqrstuvwxyz' | random }}"


def with_template(panel, template):
    task = panel / "task.toml"
    task.write_text(task.read_text().replace("{{ text }}", template))
    return panel


def test_a_template_that_draws_at_random_gives_a_run_that_opens_and_resumes(harness):
    server, panel = harness.mock(), with_template(harness.panel(), RANDOM)
    run = harness.run(server, panel=panel, repeats=2).path
    sent = {call.prompt for call in server.calls}
    assert len(sent) == 12
    max((run / "passes").iterdir()).unlink()
    resumed = harness.run(server, panel=panel, repeats=2, output=run, resume=True)
    assert len(server.calls) == 3 * 12 + 12  # and the check of the model
    assert {call.prompt for call in server.calls} == sent
    assert resumed.conditions["valid"].tolist() == [24]


def test_the_gate_names_prompts_that_were_drawn_otherwise(harness):
    server, panel = harness.mock(), with_template(harness.panel(), RANDOM)
    result = evalkit.gate(harness.run(server, panel=panel), harness.run(server, panel=panel))
    assert result.to_dict()["differences"] == ["task: prompts changed"]


def test_a_version_1_run_of_such_a_template_opens(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/v1/batch-run", tmp_path / "run")
    before = evalkit.make_report(run).to_dict()["conditions"]
    with_template(run / "panel", RANDOM)
    assert evalkit.make_report(run).to_dict()["conditions"] == before


def test_stored_prompts_that_were_edited_are_refused(harness):
    run = harness.run(harness.mock()).path
    path = run / "variants" / "1.json"
    assert json.loads(path.read_text())["prompts"]["i003"] == "item 3 is here"
    path.write_text(path.read_text().replace("item 3", "item 4"))
    with pytest.raises(evalkit.InputError, match="was edited"):
        evalkit.load_run(run)
