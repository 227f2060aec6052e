"""Comparing prompts on a panel."""

import tomllib

import pytest

import evalkit
from evalkit.task.task import Task, task_text
from tests.support.helpers import LABELS, findings, labelled, number_of


def by_instruction(wrong_items):
    """A server that is wrong on the items listed under the first word of its system message."""

    async def script(call):
        number = number_of(call)
        wrong = wrong_items[call.body["messages"][0]["content"].split()[0]]
        await call.answer(labelled(LABELS[(number + (number in wrong)) % 3]))

    return script


def test_a_prompt_is_compared_by_what_it_fixed_and_broke(harness):
    server = harness.mock(by_instruction({"Label": range(20), "Think": range(12, 23)}))
    report = harness.run(server, panel=harness.panel(200), prompt="Think twice.").report()
    assert "prompt fixed 12, broke 3: +4.5 points (0.8 to 8.9)." in " ".join(str(report).split())
    row = report.conditions.set_index("variant").loc["prompt"]
    assert (row["fixed"], row["broke"], row["accuracy_change"]) == (12, 3, pytest.approx(0.045))


def test_a_prompt_replaces_the_instruction_and_keeps_the_list_of_labels(harness):
    (rows := harness.folder / "rows.csv").write_text("text,label\nitem 0,positive\nitem 1,negative")
    panel = evalkit.freeze(rows, harness.folder / "gold", text="text", label="label")
    server = harness.mock()
    harness.run(server, panel=panel, prompt=["First.", "Second."])
    own, *others = sorted({call.body["messages"][0]["content"] for call in server.scored})
    answer_format = own[own.index("\n\nAnswer with") :]
    assert "- negative" in answer_format
    assert others == [f"First.{answer_format}", f"Second.{answer_format}"]


def test_the_wrong_items_are_listed_with_their_text_by_the_commonest_confusion(harness):
    report = harness.run(harness.mock(by_instruction({"Label": [0, 1, 4]}))).report()
    (wrong,) = report.to_dict()["wrong"]
    assert [(item["text"], item["label"]) for item in wrong["items"]] == [
        ("item 1 is here", "neutral"),
        ("item 4 is here", "neutral"),
        ("item 0 is here", "negative"),
    ]
    assert "item 4 is here" in report.render("html")


def test_an_example_that_is_an_item_is_named_and_left_out_of_every_accuracy(harness):
    example = {"text": "Item 3  is here", "answer": {"label": "positive", "rationale": "why"}}
    server = harness.mock(by_instruction({"Label": [3, 4]}))
    report = harness.report(server, variants={"shown": {"examples": [example]}})
    assert "i003" in findings(report, "example_in_panel")[0]["message"]
    assert [one["accuracy"] for one in report["conditions"]] == [pytest.approx(10 / 11)] * 2


@pytest.mark.parametrize("rubric", ["One.\n\n- a\n- b\n", 'Say """x""" \\n\n"', "a\r\nb"])
def test_a_rubric_is_written_on_several_lines_and_reads_back_unchanged(rubric):
    text = task_text(Task(rubric=rubric, template="{{ text }}"))
    assert tomllib.loads(text)["rubric"] == rubric
    assert ('rubric = """' in text) == ("\r" not in rubric)
