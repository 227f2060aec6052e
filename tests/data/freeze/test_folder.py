"""The starter task and schema, the user's own, and the warnings about them."""

import enum
import json
from pathlib import Path

import pydantic
import pytest

from evalkit.data.freeze.steps import freeze_panel
from evalkit.data.panel import read_panel
from evalkit.errors import InputError
from evalkit.task.shapes.config import closed_object

TASK, SCHEMA = Path("panel/task.toml"), Path("panel/schema.json")


@pytest.fixture(autouse=True)
def in_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def frozen_from(labels, /, column="text", text="item", **options):
    records = [{column: f"{text} {n}", "label": label} for n, label in enumerate(labels)]
    Path("in.json").write_text(json.dumps(records))
    return freeze_panel("in.json", "panel", **{"text": column, "label": "label"} | options)


def object_of(**properties):
    return closed_object(properties)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def contents():
    return {path.name: path.read_bytes() for path in Path("panel").iterdir()}


@pytest.mark.parametrize("column", ["text", "My {{ column", "fields", 'it\'s "so"\\', "评论"])
def test_odd_names_labels_and_template_syntax_stay_text(column):
    labels, text = ['say """so"""', "back\\slash"], "{{ 7 * 7 }} {% if %} {#"
    panel = frozen_from(labels, column, text).panel
    assert panel.variant.task == read_panel("panel").variant.task
    assert sorted(read_panel("panel").variant.prompts.values()) == [f"{text} 0", f"{text} 1"]
    assert all(label in panel.variant.task.rubric for label in labels)


def test_the_starter_context_holds_the_longest_item():
    assert frozen_from("ab", text="1234567890" * 2000).panel.variant.task.context > 20_256


def test_without_labels_the_starter_works_and_says_what_to_edit():
    frozen = frozen_from("ab", label=None)
    assert read_panel("panel").variant.schema.accepts({"label": "any", "rationale": "Because."})
    assert str(SCHEMA) in frozen.warnings[0]


def test_an_unedited_starter_does_not_go_stale():
    frozen_from("ab")
    TASK.write_bytes(TASK.read_bytes().replace(b"\n", b"\r\n"))
    frozen_from(["new", "newer"], "review")
    panel = read_panel("panel")
    assert panel.variant.fields[0].choices == ["new", "newer"]
    assert "newer" in panel.variant.task.rubric


def test_an_edited_task_is_kept_and_its_misfits_are_named():
    frozen_from(["old", "older"])
    edit(TASK, "Classify", "Judge")
    before = TASK.read_bytes()
    warnings = frozen_from(["old", "novel"], text="word " * 9000).warnings
    assert TASK.read_bytes() == before
    assert "raise the context" in warnings[0]
    assert warnings[1].endswith("does not name the new labels novel")


def test_an_edited_schema_is_kept_through_every_later_freeze():
    frozen_from("ab")
    edit(SCHEMA, '"b"', '"c"')
    before = SCHEMA.read_bytes()
    for _ in range(2):
        assert "cannot produce the reference labels 'b'" in frozen_from("ab").warnings[0]
    with pytest.raises(InputError, match="never overwritten"):
        frozen_from("ab", schema=object_of(label={"enum": ["a", "b"]}))
    assert SCHEMA.read_bytes() == before


def test_a_kept_template_that_no_longer_fits_leaves_the_panel_as_it_was():
    frozen_from("ab")
    edit(TASK, "Classify", "Judge")
    before = contents()
    with pytest.raises(InputError, match="a column that the items lack"):
        frozen_from("ab", "review")
    assert contents() == before


def test_a_source_in_the_output_folder_is_not_overwritten():
    Path("items.jsonl").write_text('{"text": "a"}\n')
    with pytest.raises(InputError, match="would overwrite the source"):
        freeze_panel("items.jsonl", ".", text="text")


def test_a_nested_integer_label_is_described_and_remembered():
    schema = object_of(why={"type": "string"}, verdict={"$ref": "#/$defs/verdict"})
    schema["$defs"] = {"verdict": object_of(stars={"enum": [1, 2]})}
    with pytest.raises(InputError, match=r"--label-path one of why, verdict\.stars"):
        frozen_from([1, 2], schema=schema)
    assert frozen_from([1, 2], schema=schema, label_path="verdict.stars").warnings == []
    panel = frozen_from([2, 1]).panel
    assert panel.variant.task.label == "verdict.stars"
    assert panel.variant.fields[0].choices == ["1", "2"]
    assert (
        "- verdict: object\n  - stars: exactly one of these labels\n    - 1"
        in panel.variant.task.rubric
    )


@pytest.mark.parametrize(
    ("labels", "part", "unreachable"),
    [
        (["TRUE", "False"], {"type": "boolean"}, None),
        (["yes", "true"], {"type": "boolean"}, "'yes'"),
        ([1, 5], {"type": "integer", "minimum": 1, "maximum": 5}, None),
        ([0, 5, "NA"], {"type": "integer", "minimum": 1}, "'0', 'NA'"),
        (["Spam", "ham"], {"enum": ["spam", "ham"]}, None),
    ],
)
def test_only_labels_that_the_schema_cannot_give_are_flagged(labels, part, unreachable):
    warnings = frozen_from(labels, schema=object_of(label=part)).warnings
    assert len(warnings) == bool(unreachable)
    assert all(f"reference labels {unreachable}:" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"type": "string", "pattern": "^\\d+$"}, "crashes Ollama"),
        ({"type": "string", "pattern": "[a-z]"}, "inside ^ and $"),
        ({"type": "string", "maxLength": 5000}, "maxLength 5000"),
        ({"type": "number", "minimum": 0}, "minimum on a number"),
        ({"type": "array", "items": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    ],
)
def test_keywords_that_trouble_engines_are_flagged(part, named):
    (warning,) = frozen_from("ab", schema=object_of(label={"type": "string"}, more=part)).warnings
    assert named in warning


def test_a_property_named_like_a_keyword_is_not_flagged_but_an_optional_label_is():
    schema = object_of(label={"type": "string"}, contains={"type": "string", "maxLength": 3})
    optional, strict = frozen_from("ab", schema=schema | {"required": []}).warnings
    assert "does not require the label" in optional
    assert "label, contains may be left out: the strict mode" in strict


def test_an_open_object_is_flagged_for_strict_mode():
    schema = {"properties": {"label": {"type": "string"}}, "required": ["label"]}
    (warning,) = frozen_from("ab", schema=schema).warnings
    assert '"additionalProperties": false' in warning


def test_the_starter_bounds_its_rationale_and_replaces_one_that_did_not():
    schema = frozen_from("ab").panel.variant.schema.document
    assert schema["properties"]["rationale"].pop("maxLength") == 200
    TASK.with_name("schema.json").write_text(json.dumps(schema))
    assert frozen_from("abc").panel.variant.fields[0].choices == ["a", "b", "c"]


class Topic(enum.StrEnum):
    """billing: about a charge.

    other: all the rest.
    """

    BILLING = "billing"
    OTHER = "other"


@pytest.mark.parametrize("kind", [Topic, Topic | None, list[Topic]], ids=["one", "optional", "set"])
@pytest.mark.parametrize("own", [None, "The main subject."])
def test_the_rubric_has_the_docstrings_of_a_model_and_its_enum(kind, own):
    field = kind, pydantic.Field(description=own)
    model = pydantic.create_model("Ticket", __doc__="Route this ticket.", label=field)
    rubric = frozen_from(["billing", "other"], schema=model).panel.variant.task.rubric
    assert rubric.startswith("Route this ticket.\n")
    for said in ("billing: about a charge.", "other: all the rest", (own or "label").rstrip(".")):
        assert rubric.count(said) >= 1
    assert rubric.count("all the rest") == 1


def test_the_rubric_has_the_description_of_each_constant():
    choices = [{"const": "a", "description": "Apples."}, {"const": "b", "description": "Bolts."}]
    frozen = frozen_from(["a", "b"], schema=object_of(label={"oneOf": choices}))
    assert "label: a: Apples; b: Bolts; exactly one of" in frozen.panel.variant.task.rubric


@pytest.mark.parametrize("options", [{}, {"prompt": "Is it spam?"}])
def test_one_label_and_blank_cells_make_no_schema(options):
    labels = ["spam", "", "spam", None]
    with pytest.raises(InputError, match=r"only the label 'spam', and 2 blank cells.*fill the"):
        frozen_from(labels, **options)
    assert not Path("panel").exists()
    assert frozen_from(labels, labels="spam,ok").panel.variant.fields[0].choices == ["spam", "ok"]


def test_one_label_alone_is_not_the_only_answer_allowed():
    frozen = frozen_from(["spam", "spam"])
    assert frozen.panel.variant.fields[0].choices is None
    assert "without two labels any answer counts" in frozen.warnings[0]


def test_the_blank_cells_of_a_column_of_ticks_are_named():
    Path("in.csv").write_text("text,topic,urgent\none,a,x\ntwo,b,\nthree,a,\n")
    with pytest.raises(InputError, match="column urgent has only the label 'x', and 2 blank"):
        freeze_panel("in.csv", "panel", text="text", label=["topic", "urgent"])
