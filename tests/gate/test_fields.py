"""Answers with several fields and with sets, from freezing to the gate."""

import json
import shutil
from enum import StrEnum
from typing import Literal

import pandas as pd
import pytest
from pydantic import BaseModel, ConfigDict

import evalkit
from tests.support.helpers import LABELS, number_of
from tests.support.stored import answer, right


class Tone(StrEnum):
    CALM = "calm"
    ANGRY = "angry"


class Ticket(BaseModel):
    model_config = ConfigDict(extra="forbid")
    topic: Literal["bill", "bug"]
    tone: Tone | None
    tags: list[Literal["app", "web", "urgent"]]
    why: str


def truth(number):
    tags = [["app", "urgent"], ["web"], []][number % 3]
    return {
        "topic": ["bill", "bug"][number % 2],
        "tone": ["calm", "angry"][number % 5 == 0],
        "tags": tags,
    }


def frozen(folder, label):
    rows = pd.DataFrame({"text": f"item {n}"} | truth(n) for n in range(90))
    return evalkit.freeze(rows, folder / "panel", text="text", label=label, schema=Ticket)


def raced(fake_runs, panel, seconds=0.2, **changes):
    numbers = [int(fields["text"].split()[1]) for fields in panel.items["fields"]]

    def script(asked):
        labels = truth(numbers[asked.number])
        changed = {key: change(labels[key]) for key, change in changes.items()}
        return answer(text=json.dumps(labels | changed | {"why": "so"}), seconds=seconds)

    return fake_runs.run(script, panel=panel, repeats=3)


def test_a_pydantic_model_is_frozen_with_every_label_in_its_rubric(tmp_path):
    rubric = (frozen(tmp_path, ["topic", "tone", "tags"]).path / "task.toml").read_text()
    assert "- tone: exactly one of calm, angry, null" in rubric
    assert "- tags: a list of all that apply, of app, web, urgent" in rubric


def test_each_field_has_its_own_accuracy_and_a_set_is_right_in_any_order(fake_runs, tmp_path):
    panel = frozen(tmp_path, ["topic", "tone", "tags"])
    run = raced(fake_runs, panel, tags=lambda tags: tags[::-1], tone=lambda _: "calm")
    (condition,) = evalkit.make_report(run).to_dict()["conditions"]
    assert {name: field["accuracy"] for name, field in condition["fields"].items()} == {
        "topic": 1,
        "tone": 0.8,
        "tags": 1,
    }
    assert condition["accuracy"] == 1
    assert list(condition["fields"]["tags"]["per_label"]) == ["app", "urgent", "web"]
    assert "tone" in str(evalkit.make_report(run))


@pytest.mark.parametrize("label", ["topic", ["topic", "tone", "tags"], ["tags", "topic"]], ids=str)
def test_reordered_tags_pass_and_changed_tags_fail_with_or_without_references(
    fake_runs, tmp_path, label
):
    panel = frozen(tmp_path, label)
    before = raced(fake_runs, panel)
    assert (
        evalkit.gate(before, raced(fake_runs, panel, tags=lambda tags: tags[::-1])).verdict
        == "pass"
    )
    result = evalkit.gate(before, raced(fake_runs, panel, tags=lambda tags: tags[:1])).to_dict()
    assert result["verdict"] == "fail"
    assert "in tags, 33.3% of labels changed" in result["reason"]
    assert {change["field"] for change in result["changes"]} == {"tags"}


def test_a_panels_own_labels_can_be_the_baseline(fake_runs, cli):
    panel = fake_runs.panel(60)
    same = fake_runs.run(right, panel=panel, repeats=3)
    other = fake_runs.run(
        lambda asked: right(asked) if asked.number > 14 else "neutral", panel=panel, repeats=3
    )
    assert cli("gate", panel, same).code == 0
    result = cli("gate", panel, other, "--json")
    assert result.code == 1
    assert len(result.json()["changed"]) == 10
    assert "was not raced on the items" in cli("gate", fake_runs.panel(3), same).err
    assert "no speed" in cli("gate", panel, same, "--max-slowdown", 0.1).err


def test_a_field_without_references_is_held_to_the_baseline(fake_runs, tmp_path):
    panel = frozen(tmp_path, "topic")
    runs = (
        raced(fake_runs, panel),
        raced(fake_runs, panel, seconds=0.1, tags=lambda _: ["web", "app"]),
    )
    (ruled_out,) = evalkit.make_report(*runs).to_dict()["recommendation"]["ruled_out"]
    assert ruled_out["reason"].startswith("100% of labels changed in tags")


def test_a_field_that_is_no_longer_given_is_no_pass_and_no_winner(fake_runs, tmp_path):
    panel = frozen(tmp_path, ["topic", "tone"])
    before = raced(fake_runs, panel)
    narrow = shutil.copytree(panel.path, tmp_path / "narrow")
    schema = {"properties": {"topic": {"enum": ["bill", "bug"]}}}
    (narrow / "schema.json").write_text(json.dumps(schema))
    after = raced(fake_runs, evalkit.load_panel(narrow), seconds=0.1)
    assert evalkit.gate(before, after).verdict == "inconclusive"
    assert "have no tone" in str(evalkit.gate(panel, after))
    (ruled_out,) = evalkit.make_report(before, after).to_dict()["recommendation"]["ruled_out"]
    assert ruled_out["reason"] == "it gives no tone; it gives no tags"


def test_a_variant_that_names_another_field_its_label_is_scored_field_by_field(harness, tmp_path):
    server = harness.mock(
        lambda call: call.answer(json.dumps(truth(number_of(call)) | {"why": ""}))
    )
    run = harness.run(
        server, panel=frozen(tmp_path, ["topic", "tone"]), variants={"t": {"label": "tone"}}
    )
    assert run.conditions["accuracy"].tolist() == [1, 1]
    assert run.report().to_dict()["flips"] == []


def test_fields_that_each_keep_their_labels_do_not_pass_if_together_they_change_too_many(
    fake_runs, tmp_path
):
    rows = pd.DataFrame({"text": f"item {n}"} for n in range(200))
    panel = evalkit.freeze(rows, tmp_path / "panel", text="text", schema=Ticket, label_path="topic")

    def changing(asked):
        changes = [{"topic": "bug"}, {"tone": "calm"}, {"tags": []}][asked.number % 3]
        return answer(
            text=json.dumps(truth(0) | {"why": ""} | (changes if asked.number < 9 else {}))
        )

    before = fake_runs.run(lambda _: answer(text=json.dumps(truth(0) | {"why": ""})), panel=panel)
    result = evalkit.gate(before, fake_runs.run(changing, panel=panel)).to_dict()
    assert {check["verdict"] for check in result["pairs"][0]["fields"].values()} == {"pass"}
    assert result["verdict"] == "inconclusive"
    assert "in any field, 4.5% of labels changed" in result["reason"]


def test_the_opening_gives_the_bound_of_all_fields_together(fake_runs):
    names = ["label", "second", "third"]
    schema = {"properties": {name: {"enum": LABELS} for name in names}, "required": names}
    panel = fake_runs.panel(600, schema=schema)

    def changing(every):
        def script(asked):
            shifts = {name: asked.number % every == n + 1 for n, name in enumerate(names)}
            return answer(text=json.dumps({name: LABELS[shifts[name]] for name in names}))

        return fake_runs.run(script, panel=panel)

    found = evalkit.gate(changing(1), changing(100)).to_dict()
    assert found["pairs"][0]["any_field"]["upper_bound"] == pytest.approx(0.044, abs=0.0005)
    assert "at most 4.4% would differ" in found["opening"]["points"][0]["text"]
