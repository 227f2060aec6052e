"""Folders of text files, in which a subfolder's name is the label."""

import pytest

from evalkit.data.freeze.steps import freeze_panel
from evalkit.errors import InputError
from tests.data.sources.reading import cells_of, table_of


@pytest.fixture
def folder(write, tmp_path):
    def folder(names):
        for name in names.split():
            write(f"data/{name}", f"in {name}")
        return tmp_path / "data"

    return folder


def test_each_file_is_an_item_with_its_path_as_the_id(folder, tmp_path):
    options = {"text": "text", "label": "label", "id": "file", "size": "all"}
    items = freeze_panel(folder("pos/1.TXT neg/1"), tmp_path / "panel", **options).panel.items
    assert {item.id: (item.fields["text"], item.label) for item in items} == {
        "pos/1.TXT": ("in pos/1.TXT", "pos"),
        "neg/1": ("in neg/1", "neg"),
    }


def test_hidden_files_are_left_out_in_silence(folder):
    table = table_of(folder("a/1.txt a/._1.txt a/Thumbs.db .git/x/1.txt __MACOSX/a/1.txt"))
    assert len(table.rows) == 1
    assert table.warnings == []


def test_other_files_are_left_out_and_named(folder):
    table = table_of(folder("a/1.txt a/2.png README.txt"))
    assert len(table.rows) == 1
    assert table.warnings[0].endswith("README.txt, a/2.png")


def test_a_split_gives_only_its_classes(folder):
    source = folder("train/pos/1.txt train/urls.txt test/neg/1.txt")
    assert cells_of(source, split="Train") == [("in train/pos/1.txt", "pos")]


def test_a_split_without_classes_has_no_labels(folder):
    assert cells_of(folder("train/a/1.txt test/1.txt"), split="test") == [("in test/1.txt", "")]


def test_a_class_may_be_named_like_a_split(folder):
    assert [row[1] for row in cells_of(folder("valid/1 invalid/1"))] == ["invalid", "valid"]


def test_a_file_in_another_encoding_is_named(write, tmp_path):
    write("data/a/1.txt", "café".encode("cp1252"))
    with pytest.raises(InputError, match=r"a/1\.txt is not UTF-8"):
        table_of(tmp_path / "data")
    assert cells_of(tmp_path / "data", encoding="cp1252") == [("café", "a")]


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        ("train/a/1.txt test/a/1.txt", None, "splits test, train: choose one with --split"),
        ("train/1.txt test/1.txt", None, "splits test, train: choose one with --split"),
        ("train/a/1.txt test/a/1.txt", "dev", "no split 'dev'; its splits are test, train"),
        ("a/1.txt b/1.txt", "a", "has no splits"),
        ("imdb/train/a/1.txt imdb/test/a/1.txt", None, "holds splits, not classes"),
        ("1.txt a/1.csv", None, "no subfolders of text files"),
    ],
)
def test_a_folder_whose_classes_are_unclear_is_refused(folder, names, split, message):
    with pytest.raises(InputError, match=message):
        table_of(folder(names), split=split)
