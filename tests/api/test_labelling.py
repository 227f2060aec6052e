"""From a file or a DataFrame and a list of labels, with no panel."""

import csv
import json
import os
import stat
import subprocess
from contextlib import nullcontext

import datasets
import pandas as pd
import pytest

import evalkit
from tests.label.sent import times_sent
from tests.support.helpers import EVALKIT, LABELS
from tests.support.shaped import answer_correctly

TEXTS = [f"item {102 + n} waits" for n in range(6)]
RIGHT = LABELS * 2


@pytest.fixture
def server(harness):
    return harness.mock(answer_correctly)


@pytest.fixture
def queue(tmp_path):
    pd.DataFrame({"id": range(6), "body": TEXTS}).to_csv(tmp_path / "queue.csv", index=False)
    return tmp_path / "queue.csv"


def column(path, name):
    with path.open(newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def test_one_command_labels_a_file_and_shows_its_task(cli, server, queue, tmp_path):
    flags = ["--text", "body", "--labels", ",".join(LABELS), "--prompt", "Judge the mood."]
    done = cli("label", queue, *flags, "--backend", server.url, "-o", "out.csv")
    assert (done.code, column(tmp_path / "out.csv", "predicted_label")) == (0, RIGHT)
    rubric, item = server.scored[0].body["messages"]
    assert rubric["content"].splitlines()[0] == "Judge the mood."
    assert item["content"] in TEXTS
    assert all(line in done.err for line in rubric["content"].splitlines())
    assert list(
        server.scored[0].body["response_format"]["json_schema"]["schema"]["properties"]
    ) == ["label"]


@pytest.mark.usefixtures("trusted_model")
def test_a_first_look_is_completed_by_resuming(cli, server, queue, tmp_path):
    command = [
        "label",
        queue,
        "--text",
        "body",
        "--labels",
        ",".join(LABELS),
        "--backend",
        server.url,
    ]
    assert "the first 2 rows" in cli(*command, "-o", "out.csv", "--limit", 2).out
    assert column(tmp_path / "out.csv", "predicted_label") == RIGHT[:2]
    server.calls.clear()
    assert cli(*command, "-o", "out.csv", "--resume", "--json").json()["reused"] == 2
    assert (column(tmp_path / "out.csv", "predicted_label"), len(server.calls)) == (RIGHT, 4)


def test_a_first_look_at_parquet_keeps_its_range_of_ids(server, tmp_path):
    pd.DataFrame({"text": TEXTS}, index=pd.RangeIndex(100, 106)).to_parquet(tmp_path / "q.parquet")
    found = evalkit.label(tmp_path / "q.parquet", labels=LABELS, backends=server.url, limit=2)
    assert list(found.to_pandas().index) == [100, 101]


def test_a_running_job_shows_its_labels(server, monkeypatch):
    statuses = []
    monkeypatch.setattr(
        "evalkit.stderr.Progress.showing",
        lambda *a: nullcontext(statuses.append(a[-1])),
    )
    evalkit.label([*TEXTS, "item 201 waits"], labels=LABELS, backends=server.url)
    assert set(statuses[0]().split(": ")[-1].split(", ")) == {
        "positive 3",
        "negative 2",
        "neutral 2",
    }


@pytest.mark.usefixtures("trusted_model")
def test_a_frame_comes_back_with_its_index_and_the_cell_can_run_twice(
    server, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(
        {"body": TEXTS, 5: [1, "a", None, {}, 2.5, b""]}, index=pd.Index(list("aabcde"), name="id")
    )
    before = frame.copy()
    for _ in range(2):
        result = evalkit.label(frame, text="body", labels=LABELS, backends=server.url)
        pd.testing.assert_frame_equal(
            result.to_pandas(), before.assign(predicted_label=RIGHT, outcome="valid")
        )
    pd.testing.assert_frame_equal(frame, before)
    assert (len(server.scored), result.to_dict()["warnings"], list(tmp_path.iterdir())) == (
        6,
        [],
        [],
    )


@pytest.mark.parametrize("kind", ["list", "series", "records", "dataset"])
def test_other_python_sources_are_labelled_too(server, kind):
    source = {
        "list": TEXTS,
        "series": pd.Series(TEXTS, index=range(10, 16), name="review"),
        "records": [{"text": text} for text in TEXTS],
        "dataset": datasets.Dataset.from_dict({"text": TEXTS}),
    }[kind]
    rows = evalkit.label(source, labels=LABELS, backends=server.url).to_pandas()
    assert list(rows["predicted_label"]) == RIGHT
    assert (rows.index[0], rows.columns[0]) == ((10, "review") if kind == "series" else (0, "text"))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_written_output_is_read_back(server, queue, tmp_path, suffix):
    queue.chmod(0o600)
    output = tmp_path / f"out.{suffix}"
    rows = evalkit.label(
        queue, text="body", labels=LABELS, backends=server.url, output=output
    ).to_pandas()
    assert (list(rows["id"]), list(rows["predicted_label"])) == (list("012345"), RIGHT)
    assert stat.S_IMODE(output.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": None}, "give --labels, --use RUN, or --panel"),
        ({"labels": None, "prompt": "Judge it."}, "--prompt goes with --labels"),
        ({"panel": "demo"}, "take no --labels"),
        ({"prompt": "Judge this: {text}"}, "leave out {text}"),
        ({"limit": 0}, "--limit must be"),
        ({"backends": "ollama"}, "URL or NAME=URL"),
    ],
)
def test_what_is_unclear_is_refused(server, settings, message):
    with pytest.raises(evalkit.InputError, match=message):
        evalkit.label(TEXTS, **{"labels": LABELS, "backends": server.url} | settings)
    assert server.calls == []


@pytest.mark.usefixtures("trusted_model")
def test_a_tune_needs_no_panel_and_its_next_command_works(cli, harness, tmp_path):
    server = harness.mock(answer_correctly, engine="vllm")
    pd.DataFrame({"body": [f"item {102 + n} waits" for n in range(300)]}).to_csv(tmp_path / "q.csv")
    flags = [
        "--rows",
        "q.csv",
        "--text",
        "body",
        "--labels",
        ",".join(LABELS),
        "-c",
        4,
        "-o",
        "run",
    ]
    found = cli("tune", *flags, "--backend", server.url, "--json").json()
    assert (found["verdict"], found["baseline"]["accuracy"]) == ("confirmed", None)
    assert "label-only" not in {setup["variant"] for setup in found["tried"]}
    assert "waits" not in json.dumps(found)
    assert f"--backend {server.url} " in found["next_command"]
    server.calls.clear()
    assert cli(*found["next_command"].split()[1:]).code == 0
    assert column(tmp_path / "labelled.csv", "predicted_label") == LABELS * 100
    assert len(times_sent(server)) < 220


def test_freeze_takes_labels_and_never_overwrites_an_edit(queue, tmp_path):
    def rubric(**options):
        evalkit.freeze(queue, tmp_path / "panel", text="body", **options)
        return (tmp_path / "panel/task.toml").read_text()

    assert "- spam: unwanted" in rubric(labels={"spam": "unwanted", "ok": ""})
    assert "- ham" in rubric(labels="spam,ham", prompt="Sort the mail.")
    assert "Sort the mail." in rubric(size=3)
    (tmp_path / "panel/task.toml").write_text(rubric().replace("Sort", "File"))
    with pytest.raises(evalkit.InputError, match="is your own"):
        rubric(labels="spam,ok")


def test_a_shell_completes_verbs_options_and_files():
    def completed(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        env = os.environ | words | {"_EVALKIT_COMPLETE": "bash_complete"}
        return subprocess.run(EVALKIT, env=env, capture_output=True, text=True, check=True).stdout

    assert completed("evalkit la") == "plain,label\n"
    assert completed("evalkit label --labe") == "plain,--labels\n"
    assert completed("evalkit label que") == "file,que\n"


def test_large_ids_beside_missing_ones_keep_every_digit(server, tmp_path):
    records = [{"id": 2**60 + 1, "text": TEXTS[0]}, {"id": None, "text": TEXTS[1]}]
    evalkit.label(records, labels=LABELS, backends=server.url, output=tmp_path / "out.jsonl")
    again = evalkit.label(tmp_path / "out.jsonl", labels=LABELS, backends=server.url)
    assert list(again.to_pandas()["id"]) == [2**60 + 1, None]
    assert stat.S_IMODE((tmp_path / "out.jsonl.journal").stat().st_mode) == 0o600


def test_an_output_inside_a_folder_of_parts_is_refused(server, tmp_path):
    pd.DataFrame({"text": TEXTS}).to_parquet(tmp_path / "part-0.parquet")
    with pytest.raises(evalkit.InputError, match="would be read as a part"):
        evalkit.label(tmp_path, labels=LABELS, backends=server.url, output=tmp_path / "o.parquet")
