"""A run that was edited or damaged is refused."""

import shutil

import pytest

from tests.support.stored import right


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("panel/items.jsonl", "item 3", "item 4", "was edited"),
        ("panel/task.toml", "Label it", "Label us", "task or schema"),
        ("panel/task.toml", 'label = "label"', 'label = "rationale"', "task or schema"),
        ("panel/schema.json", "neutral", "unsure", "task or schema"),
        ("panel/task.toml", "schema.json", "../manifest.json", "outside"),
        ("manifest.json", '"version": 4', '"version": 5', "upgrade evalkit"),
        ("passes/*", '"i003"', '"i004"', "each item once"),
        ("passes/*", '"i003"', '"i003', "damaged"),
        ("passes/*", "positive", "negative", "was edited or added"),
        ("passes/*", '"slot_s"', '"other"', "has no slot_s"),
        ("passes/*", '"round":1', '"round":2', "does not belong"),
    ],
)
def test_an_edited_run_is_caught(harness, cli, file, old, new, cause):
    server = harness.mock()
    run = harness.run(server).path
    (path,) = run.glob(file)
    path.write_text(path.read_text().replace(old, new, 1))
    result = cli("reproduce", run, "--backend", f"a={server.url}")
    assert result.code == 2
    assert cause in result.err
    assert cause in cli("gate", run, run).err


def test_a_pass_from_another_run_is_caught(fake_runs, cli):
    run, other = fake_runs.run(right, repeats=2), fake_runs.run(lambda _: "neutral", repeats=2)
    max((run / "passes").iterdir()).unlink()
    shutil.copy(max((other / "passes").iterdir()), run / "passes" / "000009-a.jsonl")
    assert "was edited or added" in cli("gate", other, run).err


def test_windows_line_ends_are_no_edit(fake_runs, cli):
    run = fake_runs.run(right)
    for path in [*run.glob("passes/*"), *run.glob("variants/*"), run / "SHA256SUMS"]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("report", run).code == 0
