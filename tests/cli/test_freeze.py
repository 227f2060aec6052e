"""The command itself, on made-up rows and on public label files where those are present."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from evalkit.cli.main import exit_code_of
from evalkit.data.panel import read_panel
from tests.support.helpers import DATA, shared_data

EXPECTED = DATA / "wild" / "expected.json"
# Without the list one case stands for it, so that its absence is seen.
WILD = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else [{"file": EXPECTED.name}]


@pytest.fixture
def run(tmp_path, capsys):
    def run(source, flags, code=0):
        arguments = ["freeze", str(source), *flags.split(), "-o", str(tmp_path / "panel")]
        assert exit_code_of(arguments) == code
        return capsys.readouterr()

    return run


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("text,label\n\x1b[2J[bold]a,\x1b[31mx\n\x1b[2J[bold]b,y\n,y\n")
    return path


def test_json_is_alone_on_stdout_and_the_panel_names_no_folder(run, source, tmp_path):
    printed = run(source, "--text text --label label --json")
    origin = read_panel(tmp_path / "panel").origin
    assert json.loads(printed.out) == {
        "digest": origin.digest,
        "items": 2,
        "labels": {"\x1b[31mx": 1, "y": 1},
        "strata": {},
        "skipped": {"no text": 1},
    }
    assert origin.source == "in.csv"


def test_the_summary_accounts_for_the_rows_and_cannot_drive_the_terminal(run, source):
    out = run(source, "--text text --label label").out
    for fact in ("Read 3 rows", "Skipped 1 row: no text", "\\x1b[2J[bold]", "\\x1b[31mx", "77.7%"):
        assert fact in out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--text review", "no column 'review'; its columns are text, label"),
        ("--text text --label TEXT", "prompts would hold the answer"),
        ("--text text --size many", "--size must be all, or a whole number"),
        ("--text text --encoding klingon", "not a known text encoding"),
        ("--text text --no-header", "by its position"),
        ("--text text --schema {folder}/bad.json", "not a valid JSON Schema"),
    ],
)
def test_bad_input_gets_one_line_and_no_traceback(run, source, tmp_path, flags, cause):
    (tmp_path / "bad.json").write_text('{"type": "objekt"}')
    (line,) = run(source, flags.format(folder=tmp_path), code=2).err.splitlines()
    assert cause in line


def test_freezing_a_csv_loads_no_heavy_library(source, tmp_path):
    script = (
        "import sys; from evalkit import freeze;"
        "freeze(*sys.argv[1:], text='text');"
        "assert not {'pandas', 'pyarrow', 'datasets', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, source, tmp_path / "panel"], check=True)


@pytest.mark.parametrize("file", WILD, ids=lambda file: file["file"])
def test_files_from_the_wild_give_their_true_counts(run, file):
    path = shared_data(f"wild/{file['file']}")
    flags = f"--text {file['text_column']} --label {file['label_column']} --size all --json"
    if "cp1252" in file["format"]:
        assert "--encoding" in run(path, flags, code=2).err
        flags += " --encoding cp1252"
    result, expected = json.loads(run(path, flags).out), Counter()
    for label, count in file["label_counts"].items():
        expected[label.lower()] += count
    assert {label.lower(): count for label, count in result["labels"].items()} == expected
    assert result["items"] == file["rows"]
    assert result["skipped"] == {}


def test_three_raters_give_ten_items_in_each_label_and_stratum(run, tmp_path):
    flags = "--text question --text answer --label human --raters gpt_4o,llama_3_8b,mixtral_8x7b"
    run(shared_data("subjective-qa/specificity.csv"), f"{flags} --size 60")
    panel = read_panel(tmp_path / "panel")
    assert list(Counter((item.label, item.stratum) for item in panel.items).values()) == [10] * 6
    cells = panel.origin.source_cells
    assert sum(cell.rows for cell in cells if cell.stratum == "contested") == 309


def test_a_default_draw_misses_none_of_77_labels(run):
    printed = run(shared_data("banking77/test.csv"), "--text text --label category --json")
    assert Counter(json.loads(printed.out)["labels"].values()) == {3: 46, 2: 31}


def test_stray_quotes_in_circa_cost_no_row(run):
    flags = "--text question-x --text answer-y --label goldstandard1 --id id --size all --json"
    assert json.loads(run(shared_data("circa/circa.tsv"), flags).out)["items"] == 6853


def test_many_labels_are_summed_up(run, source):
    source.write_text("text,label\n" + "".join(f"row {n},intent_{n % 77}\n" for n in range(154)))
    out = run(source, "--text text --label label --size all").out
    assert "... and 65 more, with 2 items each" in out
    assert len(out.splitlines()) <= 50
