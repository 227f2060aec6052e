"""Label columns that are not one plain label."""

import json

import pytest

from evalkit.data.freeze.steps import freeze_panel
from evalkit.errors import InputError


def frozen(tmp_path, cells, **options):
    rows = "".join(
        json.dumps({"text": f"t{n}", "label": cell, "Mood": "ab"[n % 2]}) + "\n"
        for n, cell in enumerate(cells)
    )
    (tmp_path / "rows.jsonl").write_text(rows)
    return freeze_panel(
        tmp_path / "rows.jsonl", tmp_path / "panel", **{"text": "text", "label": "label"} | options
    )


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["3,17", "17, 3", "3", ""], ","),
        (["3|17", "17|3|", "3", None], "|"),
        ([[3, 17], [17, 3], [3], []], None),
        (["['3', '17']", "('17', '3')", "['3']", "[]"], None),
        (["[ 3 17]", "['17' '3']", "[3]", "[]"], None),
    ],
)
def test_several_labels_in_a_cell_are_a_set_however_they_are_written(tmp_path, cells, separator):
    panel = frozen(tmp_path, cells, label_separator=separator).panel
    by_text = {item.fields["text"]: item.label for item in panel.items}
    assert by_text == {"t0": '["17", "3"]', "t1": '["17", "3"]', "t2": '["3"]', "t3": "[]"}
    assert panel.variant.schema.document["properties"]["label"]["items"]["enum"] == ["3", "17"]
    assert panel.origin.labels == {"3": 3, "17": 2}


@pytest.mark.parametrize(
    "cells",
    [
        ["3,17", "3", "17"],
        ["a; b", "b; c", "c; a"],
        ["joy fear", "joy", "fear"],
        [{"choice": "a"}, {"choice": "b"}],
    ],
    ids=str,
)
def test_labels_that_look_joined_get_a_warning_that_names_the_flag(tmp_path, cells):
    assert "--label-separator" in frozen(tmp_path, cells).warnings[0]


@pytest.mark.parametrize(
    "cells",
    [["very good", "good", "very bad", "bad"], ["Food, drink", "Cars, other"], ["n/a", "a"]],
    ids=str,
)
def test_plain_labels_with_such_characters_do_not(tmp_path, cells):
    assert frozen(tmp_path, cells).warnings == []


def test_two_label_columns_are_two_fields_named_after_them(tmp_path):
    for _ in range(2):
        panel = frozen(tmp_path, "xyx", label=["mood", "label"]).panel
        assert list(panel.variant.schema.document["properties"]) == ["Mood", "label", "rationale"]
        references = panel.references_for(panel.variant.fields)
        assert {name: sorted(labels.values()) for name, labels in references.items()} == {
            "Mood": ["a", "a", "b"],
            "label": ["x", "x", "y"],
        }


def test_a_kept_schema_that_lacks_a_label_columns_field_is_named(tmp_path):
    frozen(tmp_path, "xyx")
    schema = tmp_path / "panel" / "schema.json"
    schema.write_text(schema.read_text().replace("200", "60"))
    with pytest.raises(InputError, match=r"panel/schema.json has no field for .* Mood, only label"):
        frozen(tmp_path, "xyx", label=["label", "mood"])
