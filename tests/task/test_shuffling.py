"""The variant `shuffled`, and the rubric's lists of labels."""

import random
import re

import pytest

import evalkit
from evalkit import InputError
from evalkit.task.answers import Field
from evalkit.task.rubric import descriptions_in, listed_labels, reordered, without_format
from tests.support.helpers import LABELS, labelled, number_of

FIELDS = [Field("topic", ("tax", "tax return", "other")), Field("tone", ("calm", "other"))]
RUBRIC = """Sort the mail. Is it about tax, tax return or other?

Answer with one JSON object whose "topic" is exactly one of these:
- tax: what is owed
  and when
- tax return
- other: no tax
and whose "tone" is exactly one of these:
1. calm
2. other: not calm
- rationale: why
Never guess.
"""


def test_each_entry_belongs_to_its_own_field():
    described = {(e.field, e.label): e.description for e in listed_labels(RUBRIC, FIELDS)}
    assert described == {
        ("topic", "tax"): "what is owed and when",
        ("topic", "tax return"): "",
        ("topic", "other"): "no tax",
        ("tone", "calm"): "",
        ("tone", "other"): "not calm",
    }


def test_only_the_format_is_left_out_for_a_decision():
    assert without_format(RUBRIC, FIELDS, ["rationale"]) == (
        "Sort the mail. Is it about tax, tax return or other?\n\nNever guess."
    )


def test_labels_move_with_their_descriptions_in_lists_and_in_sentences():
    orders = {"topic": ["other", "tax", "tax return"], "tone": ["other", "calm"]}
    lines = reordered(RUBRIC, FIELDS, orders).splitlines()
    assert lines[0].endswith("about other, tax or tax return?")
    assert lines[3:7] == ["- other: no tax", "- tax: what is owed", "  and when", "- tax return"]
    assert lines[8:] == ["1. other: not calm", "2. calm", "- rationale: why", "Never guess."]


def order_in(call):
    schema = call.body["response_format"]["json_schema"]["schema"]
    return tuple(schema["properties"]["label"]["enum"])


def prefers_the_first(noise=0.0):
    """A tenth of the items get whichever label is listed first."""
    draw = random.Random(0)

    async def script(call):
        number = number_of(call)
        label = order_in(call)[0] if number % 10 == 0 else LABELS[number % 3]
        await call.answer(labelled(draw.choice(LABELS) if draw.random() < noise else label))

    return script


@pytest.fixture
def panel(harness):
    rows = "".join(f"item {n} is here,{LABELS[n % 3]}\n" for n in range(200))
    (source := harness.folder / "rows.csv").write_text(f"text,label\n{rows}")
    return evalkit.freeze(source, harness.folder / "gold", text="text", label="label", size="all")


def test_each_pass_has_another_seeded_order_in_the_rubric_and_the_schema(harness, panel):
    def orders(**settings):
        server = harness.mock(prefers_the_first())
        harness.run(server, panel=panel, variants=["shuffled"], repeats=3, **settings)
        for call in server.scored:
            listed = re.findall(r"(?m)^  - (\w+)$", call.body["messages"][0]["content"])
            assert tuple(listed) == order_in(call)
        return list(dict.fromkeys(map(order_in, server.scored)))

    first = orders()
    assert len(first) == 4 and first == orders() != orders(seed=1)


def test_it_counts_the_flips_and_is_never_recommended(harness, panel):
    server = harness.mock(prefers_the_first())
    report = harness.run(server, panel=panel, variants=["shuffled"], repeats=5).report()
    effect = report.to_dict()["conditions"][1]["order"]
    assert (effect["changed"], effect["baseline_noise"]) == (pytest.approx(0.08, abs=0.005), 0)
    assert "of labels flip in another order, beyond the server's own" in " ".join(
        str(report).split()
    )
    assert report.to_dict()["recommendation"]["variant"] == "default"


def test_noise_is_not_taken_for_flips(harness, panel):
    server = harness.mock(prefers_the_first(noise=0.15))
    report = harness.report(server, panel=panel, variants=["shuffled"], repeats=5)
    effect = report["conditions"][1]["order"]
    assert effect["disagreement"] > 0.2 and effect["changed"] == pytest.approx(0.06, abs=0.03)


def test_it_is_not_recommended_even_where_it_is_faster_and_changes_nothing(harness):
    async def script(call):
        seconds = 1 if list(order_in(call)) == LABELS else 0.1
        await call.answer(labelled(LABELS[number_of(call) % 3]), wait=seconds)

    run = harness.run(harness.mock(script), panel=harness.panel(90), variants=["shuffled"])
    assert run.report().to_dict()["recommendation"]["variant"] == "default"
    assert "The rubric has no list of the labels" in str(run.report())


def test_a_gate_leaves_it_out_and_no_queue_is_labelled_with_it(harness, panel):
    server = harness.mock(prefers_the_first())
    runs = [harness.run(server, panel=panel, variants=["shuffled"], seed=n) for n in (0, 1)]
    assert evalkit.gate(*runs).verdict == "pass"
    job = {"panel": panel, "backends": server.url, "variants": ["shuffled"]}
    for verb in (lambda: evalkit.label(["item 1"], **job), lambda: evalkit.tune(**job)):
        with pytest.raises(InputError, match="shuffled is a test"):
            verb()


def test_a_rubric_that_lists_the_labels_twice_keeps_both_lists_and_their_descriptions():
    fields = [Field("label", ("billing", "other"))]
    rubric = "Pick.\n- billing: refunds\n- other: the rest\nOne of:\n- billing\n- other"
    assert reordered(rubric, fields, {"label": ["other", "billing"]}) == (
        "Pick.\n- other: the rest\n- billing: refunds\nOne of:\n- other\n- billing"
    )
    assert descriptions_in(rubric, fields)["label", "billing"] == "refunds"
