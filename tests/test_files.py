"""The stamp that opens every stored file."""

import pytest

from evalkit import InputError, files


def test_a_file_with_no_version_stays_version_1(monkeypatch):
    monkeypatch.setitem(files.VERSIONS, "race", 5)
    assert files.version_of({"repeats": 2}, "race", "race.toml") == 1


def test_a_new_version_of_one_kind_leaves_the_others_as_they_are(monkeypatch):
    monkeypatch.setitem(files.VERSIONS, "run", 5)
    assert files.version_of(files.stamp("run"), "run", "manifest.json") == 5
    assert files.stamp("panel") == {"format": "evalkit.panel", "version": 1}
    with pytest.raises(InputError, match="upgrade evalkit"):
        files.version_of({"version": 2}, "panel", "panel.json")
