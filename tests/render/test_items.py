"""Items whose labels differ, and examples of failures, show all that a reader needs."""

import json

import pytest

import evalkit
from tests.support.helpers import LABELS, SCHEMA, labelled
from tests.support.stored import answer, failure, right
from tests.support.tuned import Upgradable, tune_on_a_queue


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
    assert "**Reference label:**" in real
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
            "--max-tokens",
        ),
        (
            answer(text=json.dumps({"rationale": "a" * 900, "label": "meh", "x": "b" * 900})),
            '"meh"',
            "Simplify",
        ),
        (failure("timeout"), "timeout", "raise --timeout"),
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


def test_an_item_names_every_backend_and_those_without_a_valid_answer(fake_runs):
    scripts = [right] * 6 + [lambda _: "neutral", lambda _: failure()]
    text = evalkit.make_report(fake_runs.run(*scripts)).render("md")
    assert "**positive:** From a, b, c, d, e and f." in text
    assert "**No valid answer:** From h." in text


def test_each_cause_of_failure_has_its_own_example_count_and_remedy(fake_runs):
    def script(asked):
        if (n := asked.number) < 10:
            return failure(error=f"HTTP 500: CUDA out of memory. Tried to allocate {n}.50 MiB")
        if n < 15:
            return failure(error=f"HTTP 400: The maximum context length is 4096, not {5000 + n}")
        return answer(text=f"```json\n{labelled('neutral')}\n```") if n < 17 else asked.reference

    report = evalkit.make_report(fake_runs.run(script, panel=fake_runs.panel(30)))
    assert [example["count"] for example in report.to_dict()["examples"]] == [10, 5, 2]
    memory, length, fence = report.render("md").split("## Failures")[1].split(" from a, ")[1:]
    assert "out of memory" in memory and "smaller weights" in memory
    assert "4096" in length and "Raise the server's context length" in length
    assert "Markdown code fence" in fence and "Expecting value" not in fence


def test_a_tune_lists_the_changed_rows_and_quotes_only_the_panels(harness):
    server = Upgradable(harness)
    server.short_changes = lambda number: number % 2 == 0
    report = evalkit.make_report(tune_on_a_queue(harness, server))
    found = report.to_dict()
    (short,) = (setup for setup in found["tried"] if setup["variant"] == "label-only")
    assert len(found["changes"]) == round(short["changed"] * short["rows"]) > 3
    for change in found["changes"]:
        assert LABELS.index(change["after"]) == (LABELS.index(change["before"]) + 1) % 3
        assert (change["text"] is None) == change["id"].startswith("queue-")
    page = report.render("html")
    assert all(f"Row {change['id']}" in page for change in found["changes"])
