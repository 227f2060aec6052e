"""The draw: its balance, its repeatability, and what it says about the rows it leaves out."""

import csv
from collections import Counter

import pytest

from evalkit.data.freeze.steps import freeze_panel
from evalkit.errors import InputError
from evalkit.render.panel import summary_text


@pytest.fixture
def draw(tmp_path):
    def draw(rows, **options):
        with (tmp_path / "in.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["text", "label", "x", "y"][: len(rows[0])], *rows])
        return freeze_panel(
            tmp_path / "in.csv", tmp_path / "panel", text="text", label="label", **options
        )

    return draw


def rows_with(**counts):
    return [(f"{label} {n}", label) for label, count in counts.items() for n in range(count)]


def texts_of(frozen):
    return [item.fields["text"] for item in frozen.panel.items]


def test_a_seed_keeps_its_draw_from_release_to_release(draw):
    rows = rows_with(a=20, b=20)
    assert (
        texts_of(draw(rows, size=4))
        == texts_of(draw(rows[::-1], size=4))
        == ["b 8", "b 16", "a 8", "a 2"]
    )
    assert set(texts_of(draw(rows, size=4, seed=1))) != set(texts_of(draw(rows, size=4)))


def test_a_short_label_is_named_with_its_shortfall(draw):
    with pytest.raises(InputError, match=r"label 'b' is short by 7 \(has 3 of 10\)"):
        draw(rows_with(a=50, b=3), size=20)


@pytest.mark.parametrize("seed", range(4))
def test_an_odd_item_goes_to_a_label_that_has_one_to_spare(draw, seed):
    origin = draw(rows_with(a=3, b=9, c=3), size=10, seed=seed).panel.origin
    assert origin.labels == {"a": 3, "b": 4, "c": 3}


def test_the_default_size_copes_with_uneven_labels_and_says_so(draw):
    frozen = draw(rows_with(a=300, b=4, c=150, d=60))
    assert frozen.panel.origin.labels == {"a": 88, "b": 4, "c": 68, "d": 60}
    assert "label 'b' is short by 46" in frozen.notes[0]


def test_the_default_size_takes_all_of_a_small_file(draw):
    assert draw(rows_with(a=9, b=1)).panel.origin.labels == {"a": 9, "b": 1}


def test_a_proportional_draw_follows_the_source_and_names_what_it_missed(draw):
    frozen = draw(rows_with(a=68, b=31, c=1), size=10, sampling="proportional")
    assert frozen.panel.origin.labels == {"a": 7, "b": 3}
    assert frozen.warnings == ["the panel has no item of 1 label: 'c'"]
    assert frozen.panel.variant.fields[0].choices == ["a", "b", "c"]


def test_raters_who_agree_against_the_reference_are_not_contested(draw):
    rows = [("p", "a", "B", "b "), ("q", "a", "a", "b"), ("r", "a", "1", "1.0")]
    items = draw(rows, raters=["x", "y"]).panel.items
    strata = {item.fields["text"]: item.stratum for item in items}
    assert strata == {"p": "clear", "q": "contested", "r": "clear"}


def test_odd_shares_do_not_tilt_the_strata(draw):
    rows = [(f"{text} {s}", label, s) for text, label in rows_with(a=5, b=5) for s in "uv"]
    origin = draw(rows, stratum="x", size=6).panel.origin
    assert origin.labels == {"a": 3, "b": 3}
    assert origin.strata == {"u": 3, "v": 3}


def test_an_empty_stratum_of_a_label_is_named(draw):
    rows = [("p", "a", "u"), ("q", "a", "v"), ("r", "b", "u"), ("s", "b", "u")]
    with pytest.raises(InputError, match="label 'b' in stratum 'v' is short by 1"):
        draw(rows, stratum="x", size=4)


UNTIDY = [("p", "a"), ("p", "A"), ("p", "b"), ("q", "a"), ("q", "b"), ("r", ""), ("", "b")]


def test_a_draw_holds_no_text_twice_and_accounts_for_every_row(draw):
    frozen = draw(UNTIDY)
    origin = frozen.panel.origin
    assert [(item.fields, item.label) for item in frozen.panel.items] == [({"text": "p"}, "a")]
    skipped = {"conflicting labels": 3, "duplicate text": 1, "no label": 1, "no text": 1}
    assert origin.skipped == skipped
    assert [(cell.label, cell.rows) for cell in origin.source_cells] == [("a", 3), ("b", 2)]
    assert "read 'A' as 'a' (1 row)" in frozen.notes[0]


def test_size_all_keeps_repeats_under_ids_that_do_not_depend_on_order(draw):
    items = draw(UNTIDY, size="all").panel.items
    assert Counter(item.label for item in items) == {"a": 3, "b": 2, None: 1}
    assert len({item.id for item in items}) == 6
    assert draw(UNTIDY[::-1], size="all").panel.items == items


def test_labels_that_only_look_alike_are_flagged_and_not_merged(draw):
    frozen = draw([("p", "ok"), ("q", "ok."), ("r", "1"), ("s", "-1"), ("t", "A+"), ("u", "A-")])
    assert len(frozen.panel.origin.labels) == 6
    assert [warning[:14] for warning in frozen.warnings] == ["'ok' and 'ok.'"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id": "x"}, "line 3 repeats the id '7' of line 2"),
        ({"id": "y"}, "line 2: the id is empty"),
        ({"size": 0}, "from 1 to 250,000"),
        ({"size": 250_001}, "from 1 to 250,000"),
        ({"size": 5, "sampling": "proportional"}, "3 too many"),
        ({"raters": ["x"]}, "at least two"),
        ({"raters": ["x", "X"]}, "one column twice"),
        ({"raters": ["x", "y"], "stratum": "x"}, "not both"),
        ({"sheet": "first"}, "only to a workbook"),
    ],
)
def test_options_that_cannot_be_met_are_not_ignored(draw, options, message):
    with pytest.raises(InputError, match=message):
        draw([("p", "a", "7", ""), ("q", "b", "7", "z")], **options)


def test_the_default_draw_adds_items_of_the_common_labels_to_the_balanced_one(draw):
    rows = rows_with(common=2660, **{f"rare{n}": 60 for n in range(19)})
    balanced, default = texts_of(draw(rows, sampling="balanced")), draw(rows)
    assert len(balanced) == 200
    assert set(balanced) < set(texts_of(default))
    assert Counter(default.panel.origin.labels.values()) == {10: 19, 105: 1}
    assert "Added 95 items of the commonest labels" in summary_text(default)
    assert "295 items, worth 150 random rows of your file" in summary_text(default)


@pytest.mark.parametrize("labels", [3, 77, 120])
def test_the_default_draw_of_an_even_source_is_the_balanced_one(draw, labels):
    rows = rows_with(**{f"label{n}": 900 // labels for n in range(labels)})
    assert texts_of(draw(rows)) == texts_of(draw(rows, size=200))
