"""A race, put together from a file and flags."""

import pytest

import evalkit
from evalkit.verbs.race.race_file import read_race
from tests.support.helpers import (
    write_panel,
)

RACE = 'panel = "demo"\nconcurrency = [1, 2]\n[backends.a]\nurl = "http://127.0.0.1:1"\n'


def test_a_race_file_saved_on_windows_reads_the_same_or_names_the_encoding(tmp_path):
    path = tmp_path / "race.toml"
    path.write_text(RACE)
    plain = read_race(path, {}).race
    path.write_text('method = "Steady"\n' + RACE, encoding="utf-8-sig", newline="\r\n")
    assert read_race(path, {}).race == plain
    path.write_text(RACE, encoding="utf-16")
    with pytest.raises(evalkit.InputError, match="UTF-8"):
        read_race(path, {})


def test_flags_override_the_file_and_its_paths_are_relative_to_it(tmp_path):
    panel = write_panel(tmp_path / "mine")
    (tmp_path / "race.toml").write_text(RACE.replace("demo", "mine") + "concurrency = [16]\n")
    race = read_race(tmp_path / "race.toml", {"concurrency": 4, "model": {"a": "m"}}).race
    assert race.panel == str(panel)
    assert race.levels_of("a") == [4]
    assert race.backends["a"].model == "m"
