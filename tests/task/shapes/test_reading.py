"""What each shape asks, and how it judges an answer against its own contract."""

import json

import pytest

from evalkit.store.facts import Response
from evalkit.task.schema import Schema
from evalkit.task.shapes.bare import opening_in
from evalkit.task.shapes.config import OutputConstraint, UnsupportedShape, closed_object
from evalkit.task.task import Task
from evalkit.task.variant import TaskVariant
from tests.support.helpers import SCHEMA

ITEMS = {f"i{n}": {"text": f"item {n}"} for n in range(5)}
EXAMPLE = {"text": "an example", "answer": {"label": "neutral", "rationale": "so"}}


def variant(shape, schema=SCHEMA, form=None, **keys):
    task = Task(rubric="Label it.", template="Text: {{ text }}", shape=shape, **keys)
    return TaskVariant.rendered(task, Schema(schema), ITEMS, "task").constrained(form)


def read(shaped, text, finish="stop", items=1):
    response = Response(role="scored", items=("i",) * items, text=text, finish_reason=finish)
    return [parsed.label or parsed.outcome for parsed in shaped.read(response)]


def test_label_only_keeps_the_prompt_and_every_field_in_its_order():
    verdict = closed_object({"why": {"type": "string"}, "stars": {"$ref": "#/$defs/stars"}})
    schema = closed_object(
        {"urgent": {"type": "boolean"}, "note": {"type": "string"}, "verdict": verdict}
    )
    schema["$defs"] = {"stars": {"enum": [1, 2]}}
    plain, cut = (
        variant(shape, schema, label="verdict.stars") for shape in ("default", "label-only")
    )
    (request,) = cut.requests(["i0"])
    assert request.messages() == plain.requests(["i0"])[0].messages()
    stars = closed_object({"stars": {"enum": [1, 2]}})
    assert request.schema == closed_object({"urgent": {"type": "boolean"}, "verdict": stars})
    assert read(cut, '{"urgent": true, "verdict": {"stars": 2}}') == ["2"]
    assert read(cut, '{"urgent": true, "note": "", "verdict": {"stars": 2}}') == [
        "schema_violation"
    ]


@pytest.mark.parametrize(
    ("text", "opening"),
    [
        ('{\n  "label": "pos', '{\n  "label": '),
        ('{"label":true', '{"label":'),
        ('{"why": "x", "label": "a"}', None),
    ],
)
def test_an_answers_opening_is_taken_as_it_was_written(text, opening):
    assert opening_in(text, "label") == opening


@pytest.mark.parametrize(
    ("text", "finish", "reading"),
    [
        ("neutral", "stop", "neutral"),
        ('{ "label": "neutral', "stop", "neutral"),
        ("neut", "length", "truncated"),
        ("Neutral", "stop", "schema_violation"),
        ('neutral"}', "stop", "schema_violation"),
        ("", "stop", "empty"),
    ],
)
def test_a_prefilled_answer_is_a_label_with_or_without_its_opening(text, finish, reading):
    assert read(
        variant("prefilled", form=OutputConstraint("choice", '{ "label": ')), text, finish
    ) == [reading]


@pytest.mark.parametrize(
    ("values", "prefill", "choices"),
    [
        (["card", "card_fee"], '{"label": "', ('card"', 'card_fee"')),
        (['a "b"', "c"], '{"label": "', ('a \\"b\\"', "c")),
        ([1, 10], '{"label":', (" 1", " 10")),
        (["a", None], '{"label":', (' "a"', " null")),
    ],
)
def test_a_prefilled_label_is_spelled_as_json_would_go_on(values, prefill, choices):
    shaped = variant("prefilled", closed_object({"label": {"enum": values}}))
    (request,) = shaped.requests(["i0"])
    assert request.messages()[-1] == {"role": "assistant", "content": prefill}
    assert request.choices == choices
    assert read(shaped, choices[0]) == [str(values[0])]


@pytest.mark.parametrize(
    ("constraint", "text", "finish"),
    [("choice", "B", "length"), ("value", '"B"', "stop"), ("object", '{"letter": "B"}', "stop")],
)
def test_a_letter_stands_for_its_label(constraint, text, finish):
    shaped = variant("letter", form=OutputConstraint(constraint))
    assert "B: negative" in shaped.requests(["i0"])[0].rubric
    assert read(shaped, text, finish) == ["negative"]
    assert read(shaped, text.replace("B", "D")) == ["schema_violation"]


def test_a_pack_is_judged_item_by_item():
    shaped = variant("packed-3")
    assert [request.items for request in shaped.requests(ITEMS)] == [
        ("i0", "i1", "i2"),
        ("i3", "i4"),
    ]
    assert list(shaped.requests(ITEMS)[1].schema["properties"]) == ["1", "2"]
    assert read(shaped, '{"3": "neutral", "1": "maybe"}', items=3) == [
        "schema_violation",
        "schema_violation",
        "neutral",
    ]
    assert read(shaped, '{"1": "neutral", "2"', "length", items=2) == ["truncated"] * 2
    assert read(shaped, '["neutral"]', items=2) == ["schema_violation"] * 2


def test_a_marked_pack_shares_no_items_text_with_a_cache():
    (request, _) = variant("packed-3").requests(ITEMS)
    assert request.prompt[: request.opening].endswith("Text: ")
    assert "item 0" not in request.prompt[: request.opening]


@pytest.mark.parametrize(
    ("shape", "answer"),
    [
        ("default", json.dumps(EXAMPLE["answer"])),
        ("label-only", '{"label": "neutral"}'),
        ("letter", "C"),
        ("packed-2", '{"1": "neutral"}'),
    ],
)
def test_examples_are_earlier_turns_in_the_shapes_own_form(shape, answer):
    _, asked, answered, _ = variant(shape, examples=[EXAMPLE]).requests(["i0"])[0].messages()
    assert "Text: an example" in asked["content"]
    assert answered == {"role": "assistant", "content": answer}


@pytest.mark.parametrize(
    ("shape", "properties", "keys", "reason"),
    [
        ("letter", {"label": {"enum": list(range(27))}}, {}, "up to 26"),
        ("letter", {"label": {"type": "string"}}, {}, "from a list"),
        ("prefilled", {"label": {"enum": [1]}, "urgent": {"type": "boolean"}}, {}, "one field"),
        ("prefilled", {"label": {"enum": [1]}}, {"thinking": True}, "thinks"),
    ],
)
def test_a_shape_that_a_task_cannot_take_says_why(shape, properties, keys, reason):
    with pytest.raises(UnsupportedShape, match=reason):
        variant(shape, closed_object(properties), **keys)
