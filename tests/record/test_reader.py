"""A run that was edited or damaged is refused."""

import pytest


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("panel/items.jsonl", "item 3", "item 4", "was edited"),
        ("panel/task.toml", "Label it", "Label us", "task or schema"),
        ("panel/task.toml", 'label = "label"', 'label = "rationale"', "task or schema"),
        ("panel/schema.json", "neutral", "unsure", "task or schema"),
        ("panel/task.toml", "schema.json", "../manifest.json", "outside"),
        ("manifest.json", '"version": 2', '"version": 3', "upgrade evalkit"),
        ("passes/*", '"i003"', '"i004"', "each item once"),
        ("passes/*", '"i003"', '"i003', "damaged"),
    ],
)
def test_an_edited_run_is_caught(lab, cli, file, old, new, cause):
    server = lab.mock()
    run = lab.run(server).path
    (path,) = run.glob(file)
    path.write_text(path.read_text().replace(old, new, 1))
    result = cli("reproduce", run, "--backend", f"a={server.url}")
    assert result.code == 2
    assert cause in result.err
