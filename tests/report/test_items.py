"""Items whose labels differ, and examples of failures, show all that a reader needs."""

import json

import pytest

import evalkit
from tests.support.helpers import SCHEMA, labelled
from tests.support.stored import answer, failure, right


def test_real_differences_come_whole_and_before_noise(fake_runs):
    def other(asked):
        is_other = asked.number == 7 or (asked.number == 1 and asked.round == 2)
        return answer(text=labelled("positive" if is_other else asked.reference, "my view"))

    panel = fake_runs.panel(text="item {} " + "goes on and " * 400 + "ends here")
    report = evalkit.make_report(
        fake_runs.run(right, other, panel=panel, repeats=3, concurrency=[1, 2])
    )
    real, noise = (
        report.render("md").split("## Items whose labels differ (1)")[1].split("## Items that vary")
    )
    assert "item 7 " + "goes on and " * 400 + "ends here" in real
    assert "**positive:** From b. b says: “my view”" in real
    assert "**Reference:**" in real
    assert "In some passes from b." in noise


def test_a_rationale_is_credited_only_to_a_condition_that_gave_it(fake_runs):
    panel = fake_runs.panel(schema=SCHEMA | {"required": ["label"]})

    def bare(asked):
        return answer(text='{"label": "neutral"}')

    flip = fake_runs.report(lambda _: "positive", bare, lambda _: "neutral", panel=panel)["flips"][
        0
    ]
    assert [(given["conditions"], given["rationale_from"]) for given in flip["answers"]] == [
        (["a c1"], "a c1"),
        (["b c1", "c c1"], "c c1"),
    ]


@pytest.mark.parametrize(
    ("facts", "shown", "remedy"),
    [
        (
            answer(text=labelled("neutral", "a" * 900 + "X" + "b" * 900).replace("X", "\n")),
            "a↵b",
            "structured output",
        ),
        (answer(text=labelled("neutral", "a" * 900) + " Done!"), "} Done!", "structured output"),
        (
            answer(text='{"label":' + "\n " * 400, finish_reason="length"),
            "[800 blank characters]",
            "max_tokens",
        ),
        (
            answer(text=json.dumps({"rationale": "a" * 900, "label": "meh", "x": "b" * 900})),
            '"meh"',
            "Simplify",
        ),
        (failure("timeout"), "timeout", "raise the race's timeout"),
    ],
)
def test_an_example_shows_its_fault_with_its_own_remedy(fake_runs, facts, shown, remedy):
    schema = SCHEMA | {"additionalProperties": True}
    report = evalkit.make_report(
        fake_runs.run(lambda _: facts, panel=fake_runs.panel(schema=schema))
    )
    found = report.to_dict()
    (example,), (finding,) = (
        found["examples"],
        (f for f in found["findings"] if f["code"] == "failures"),
    )
    assert shown in (example["excerpt"] or example["cause"])
    assert len(example["excerpt"]) < 600
    assert remedy in finding["remedy"]
    assert ("max_tokens" in finding["remedy"]) == (remedy == "max_tokens")
    assert shown in " ".join(report.render(full=True).split())
