"""The panels that come with evalkit."""

import json
import tomllib

import pytest

import evalkit
from evalkit import files as shipped


@pytest.mark.parametrize(
    ("name", "size", "seed"),
    [
        ("demo", "all", 0),
        ("reviews", "all", 0),
        ("support", "all", 0),
        ("earnings-evasion", 60, 20260731),
    ],
)
def test_the_shipped_panels_are_the_draws_that_they_say(tmp_path, name, size, seed):
    folder = shipped.shipped_panels()[name]
    columns = (
        {"text": "text"}
        if name != "earnings-evasion"
        else {"text": ["question", "answer"], "stratum": "stratum"}
    )
    again = evalkit.freeze(
        folder / "pool.jsonl", tmp_path, label="label", id="id", size=size, seed=seed, **columns
    )
    assert again.digest == evalkit.load_panel(name).digest
    assert "model-labelled" in json.loads((folder / "panel.json").read_text())["credit"]
    assert tomllib.loads((folder / "task.toml").read_text())["version"] == 1
