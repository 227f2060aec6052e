"""`label --cascade student`."""

import asyncio
import json
import sqlite3
import subprocess
from collections import Counter
from contextlib import closing
from itertools import pairwise

import pandas as pd
import psutil
import pytest

import evalkit
from benchmarks.cascade import stored
from benchmarks.cascade_bound import cascaded, hidden_label_lost
from benchmarks.replay import replaying
from evalkit import clock
from evalkit.text import percent
from evalkit.verbs.label.cascade import first_stage as student
from evalkit.verbs.label.cascade.classifier import Classifier
from tests.label.cascade.queues import changed, texts, truth
from tests.label.sent import rows_in, times_sent
from tests.support.helpers import EVALKIT, LABELS, SCHEMA, shared_data, wait_until
from tests.support.shaped import answer_correctly

pytestmark = pytest.mark.usefixtures("trusted_model")


class InProcess:
    """The classifier without its process. A call takes `seconds` on the loop's clock."""

    seconds = 0

    def __init__(self):
        self._classifier = Classifier()

    def call(self, method, *arguments):
        result = getattr(self._classifier, method)(*arguments)
        return asyncio.ensure_future(asyncio.sleep(self.seconds, result))

    def close(self):
        pass


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(student, "ClassifierProcess", InProcess)


def label(label_jobs, server, source, **settings):
    return label_jobs.label(server, source, **{"cascade": "student", "concurrency": 16} | settings)


def test_it_labels_the_clear_rows_and_says_which(harness, label_jobs):
    server, children = harness.mock(answer_correctly), psutil.Process().children()
    result = label(label_jobs, server, [*texts(2000), ""])
    *rows, empty = label_jobs.rows()
    summary, sent = result.to_dict(), times_sent(server)
    cascade, own = summary["cascade"], [row for row in rows if row["labelled_by"] == "student"]
    assert (result.exit_code, set(sent.values()), 0 < changed(rows) < 0.05) == (0, {1}, True)
    assert {int(row["n"]) for row in rows if row["labelled_by"] == "a"} == set(sent)
    assert len(own) == cascade["first_stage_rows"] == cascade["requests_saved"] == 2000 - len(sent)
    assert (len(own) > 1000, {row["predicted_rationale"] for row in own}) == (True, {""})
    assert (empty["outcome"], empty["labelled_by"]) == ("no_text", "")
    assert (summary["changed_at_most"], summary["reused"]) == (0.05, 0)
    assert cascade["first_stage_differs"] == pytest.approx(changed(own), abs=0.04)
    assert cascade["saved_s"] == pytest.approx(summary["spent_s"] * len(own) / len(sent), rel=0.2)
    assert set(cascade["label_loss"]["label"]) == set(LABELS)
    text = " ".join(str(result).split())
    assert "of the rows that the student labelled differ from the model's labels" in text
    assert text.endswith("differ from those of a at concurrency 16, with 95% confidence.")
    assert psutil.Process().children() == children


def test_a_useless_one_is_given_up_and_costs_no_extra_request(harness, label_jobs, in_process):
    server = harness.mock(answer_correctly)
    summary = label(label_jobs, server, texts(1500, unclear=1)).to_dict()
    assert times_sent(server) == dict.fromkeys(range(1500), 1)
    assert (set(label_jobs.column("labelled_by")), changed(label_jobs.rows())) == ({"a"}, 0)
    assert (summary["changed_at_most"], summary["cascade"]["first_stage_differs"]) == (0, None)


@pytest.mark.parametrize("rows", [0, 1, 30])
def test_a_small_queue_goes_to_the_model(harness, label_jobs, rows):
    result = label(label_jobs, harness.mock(answer_correctly), [*texts(rows), ""])
    assert label_jobs.column("labelled_by") == ["a"] * rows + [""]
    assert "The model labelled every row" in str(result)


def test_the_server_has_work_while_it_trains(harness, label_jobs, in_process, monkeypatch):
    monkeypatch.setattr(InProcess, "seconds", 3)
    times = []

    async def script(call):
        times.extend(clock.now() for _ in rows_in(call))
        await answer_correctly(call)

    summary = label(label_jobs, harness.mock(script), texts(1500, 0.3), concurrency=1).to_dict()
    assert summary["cascade"]["first_stage_rows"] > 300
    assert max(later - earlier for earlier, later in pairwise(times)) < 1.5  # one answer's time


def test_equal_rows_get_one_label_and_count_once_each(harness, label_jobs, in_process):
    server, once = harness.mock(answer_correctly), texts(1200)
    summary = label(label_jobs, server, once + once[:300] * 5).to_dict()
    rows = label_jobs.rows()
    assert len({(row["text"], row["predicted_label"], row["labelled_by"]) for row in rows}) == 1200
    by = Counter(label_jobs.column("labelled_by"))
    assert (summary["cascade"]["first_stage_rows"], by.total()) == (by["student"], 2700)
    assert summary["cascade"]["requests_saved"] == 1200 - times_sent(server).total()


def test_values_keep_their_types_in_several_fields(harness, label_jobs, in_process):
    fields = {"label": {"enum": [1, 2, 3]}, "urgent": {"enum": [True, False, None]}}
    panel = harness.panel(schema=SCHEMA | {"properties": fields, "required": [*fields]})
    output = harness.folder / "out.parquet"
    settings = {"panel": panel, "output": output}
    summary = label(
        label_jobs, harness.mock(answer_correctly), texts(1200, 0), **settings
    ).to_dict()
    own = pd.read_parquet(output).query("labelled_by == 'student'")
    pairs = set(zip(own["predicted_label"], own["predicted_urgent"], strict=True))
    assert pairs == {(1, True), (2, False), (3, None)}
    assert list(summary["cascade"]["label_loss"]) == ["label", "urgent"]


def test_a_saved_request_is_a_whole_pack(harness, label_jobs, in_process):
    server = harness.mock(answer_correctly)
    cascade = label(label_jobs, server, texts(1200), variants=["packed-4"]).to_dict()["cascade"]
    assert 0 < cascade["requests_saved"] == cascade["first_stage_rows"] // 4
    assert times_sent(server).total() == cascade["model_rows"]


def test_its_labels_are_never_taken_for_the_models(harness, label_jobs, in_process):
    server, queue = harness.mock(answer_correctly), label_jobs.queue(texts(1200))
    label(label_jobs, server, queue)
    label_jobs.label(server, queue, resume=True)
    assert (times_sent(server), changed(label_jobs.rows())) == (dict.fromkeys(range(1200), 1), 0)
    assert "labelled_by" not in label_jobs.rows()[0]


def test_a_written_row_keeps_its_label_in_another_order_at_another_port_and_among_new_rows(
    harness, label_jobs, in_process
):
    server, rows = harness.mock(answer_correctly), texts(1200)
    label(label_jobs, server, rows)
    before, sent = label_jobs.column("predicted_label"), times_sent(server)
    label(label_jobs, server, rows[::-1], resume=True)
    assert (label_jobs.column("predicted_label"), times_sent(server)) == (before[::-1], sent)
    moved = harness.mock(answer_correctly)
    label(label_jobs, moved, rows, resume=True)
    assert label_jobs.column("predicted_label") == before
    label(label_jobs, moved, rows, resume=True, limit=100)
    for more in (texts(50, first=1200), texts(1500, first=1200)):
        summary = label(label_jobs, moved, rows + more, resume=True).to_dict()
        assert label_jobs.column("predicted_label")[:1200] == before
        assert changed(label_jobs.rows()) <= summary["changed_at_most"] <= 0.05
    assert "student" in label_jobs.column("labelled_by")[1250:]


def test_copies_of_written_rows_raise_the_bound_and_are_warned_of(harness, label_jobs, in_process):
    server, rows = harness.mock(answer_correctly), texts(1200)
    label(label_jobs, server, rows)
    summary = label(label_jobs, server, rows + rows[:600], resume=True).to_dict()
    assert changed(label_jobs.rows()) <= summary["changed_at_most"] < 0.07
    assert "resume without --cascade" in summary["warnings"][-1]


def test_a_lower_tolerance_or_no_cascade_replaces_the_written_labels(
    harness, label_jobs, in_process
):
    server, rows = harness.mock(answer_correctly), texts(1200)
    label(label_jobs, server, rows)
    assert (
        label(label_jobs, server, rows, resume=True, tolerance=0.01).to_dict()["changed_at_most"]
        <= 0.01
    )
    label_jobs.label(server, rows, resume=True)
    label(label_jobs, server, rows, resume=True)
    assert (changed(label_jobs.rows()), set(label_jobs.column("labelled_by"))) == (0, {"a"})


@pytest.mark.parametrize("hides_in", [1, 3])
def test_a_label_of_1_percent_that_it_cannot_learn_keeps_half_of_its_rows(in_process, hides_in):
    lost = [hidden_label_lost(seed, 4000, hides_in).rare_lost for seed in range(6)]
    assert sum(share > 0.5 for share in lost) <= 1


def test_a_labels_loss_is_an_interval_that_holds_it(harness, label_jobs, in_process):
    result = label(label_jobs, harness.mock(answer_correctly), texts(2000))
    for name, (low, high) in result.to_dict()["cascade"]["label_loss_ci"]["label"].items():
        assert (
            low <= changed([row for row in label_jobs.rows() if truth(row["text"]) == name]) < high
        )
        assert f"{percent(low)} to {percent(high)}" in str(result)


def test_it_reads_past_an_opening_that_every_row_has(harness, label_jobs, in_process):
    rows = ["Please read with care. " * 200 + text for text in texts(900)]
    summary = label(label_jobs, harness.mock(answer_correctly), rows).to_dict()
    assert summary["cascade"]["first_stage_rows"] > 100


def test_a_check_that_only_the_cascade_needs_counts_against_its_saving(
    harness, label_jobs, in_process
):
    server, queue = harness.mock(answer_correctly), label_jobs.queue(texts(1200))
    settings = {"backends": {"a": server.backend}, "concurrency": 4, "variants": ["label-only"]}
    evalkit.tune(
        panel=label_jobs.panel, rows=queue, output=(tune := harness.folder / "t"), **settings
    )
    plain = label_jobs.label(server, queue, use=tune, output=harness.folder / "plain.csv").to_dict()
    cascaded = label_jobs.label(server, queue, use=tune, cascade="student")
    saved_s = plain["spent_s"] - cascaded.to_dict()["spent_s"]
    assert cascaded.to_dict()["cascade"]["saved_s"] == pytest.approx(saved_s, rel=0.25)
    assert "longer than without a cascade" in " ".join(str(cascaded).split())


def test_a_damaged_state_is_not_used(harness, label_jobs, in_process):
    server, queue = harness.mock(answer_correctly), label_jobs.queue(texts(1200))
    label(label_jobs, server, queue)
    sent = times_sent(server).total()
    with closing(sqlite3.connect(f"{label_jobs.output}.journal")) as journal, journal:
        journal.execute("UPDATE cascades SET state = substr(state, 2)")
    label(label_jobs, server, queue, resume=True)
    assert (times_sent(server).total() > sent, set(times_sent(server).values())) == (True, {1})


def test_a_sampled_row_that_the_model_fails_counts_against_it(harness, label_jobs, in_process):
    async def script(call):
        is_failed = any(row % 4 == 0 for row in rows_in(call))
        await (call.answer("no") if is_failed else answer_correctly(call))

    summary = label(label_jobs, harness.mock(script), texts(1200, 0)).to_dict()
    assert summary["cascade"]["first_stage_rows"] < 300


def test_a_process_that_dies_stops_the_job_with_its_cause(
    harness, label_jobs, monkeypatch, tmp_path
):
    (broken := tmp_path / "broken.py").write_text("raise MemoryError('no room')")
    monkeypatch.setattr("evalkit.verbs.label.cascade.classifier.__file__", str(broken))
    with pytest.raises(evalkit.EvalkitError, match=r"student's process ended .*no room.*--resume"):
        label(label_jobs, harness.mock(answer_correctly), texts(600))


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"label": {"type": "array", "items": {"enum": LABELS}}}, "label is a set"),
        ({"tags": {"type": "array", "items": {"enum": LABELS}}}, "tags is a set"),
        ({"label": {"type": "string"}}, "labels from a list"),
    ],
)
def test_a_task_that_it_cannot_take_is_refused_before_any_request(
    harness, label_jobs, field, message
):
    panel = harness.panel(schema=SCHEMA | {"properties": SCHEMA["properties"] | field})
    with pytest.raises(evalkit.InputError, match=message):
        label(label_jobs, server := harness.mock(answer_correctly), 20, panel=panel)
    assert not server.hits


def test_kills_lose_nothing_and_keep_the_sample_and_the_ranking(tmp_path):
    labels = {text: truth(text) for text in texts(2500, 0.4)}
    pd.DataFrame({"text": [*labels]}).to_csv(tmp_path / "queue.csv", index=False)

    def state():
        with closing(sqlite3.connect(tmp_path / "out.csv.journal")) as journal:
            return journal.execute(
                "SELECT state FROM cascades WHERE identity NOT LIKE 'written%'"
            ).fetchall()

    with replaying(labels.get, delay_s=0.005) as server:
        job = [*EVALKIT, "label", "queue.csv", "--labels", ",".join(LABELS), "-o", "out.csv"]
        job += ["--backend", f"a={server.url}", "-c", "2", "--cascade", "student", "--resume"]
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        for requests in (100, 450):
            with subprocess.Popen(job, **options) as process:
                wait_until(lambda: len(server.texts) >= requests)  # noqa: B023
                (child,) = psutil.Process(process.pid).children()
                process.kill()
            wait_until(lambda: not child.is_running() or child.status() == "zombie")  # noqa: B023
        with subprocess.Popen(job, **options) as process:
            assert any(b"The first stage keeps" in line for line in process.stderr)
            process.kill()
        frozen = state()
        summary = json.loads(subprocess.run([*job, "--json"], **options, check=True).stdout)
    rows = pd.read_csv(tmp_path / "out.csv").to_dict("records")
    assert (state(), len(frozen), changed(rows) < 0.06) == (frozen, 1, True)
    assert (
        len(server.texts) - len(set(server.texts)) <= 3 * 2 + 4 * 20
    )  # in flight at each kill, and checks
    assert summary["cascade"]["model_rows"] == len(set(server.texts)) < 2000


@pytest.mark.parametrize(("name", "most"), [("banking77-gpt4", 0.65), ("clinc150", 0.22)])
def test_on_real_labels_it_spares_many_requests(in_process, name, most):
    shared_data("cascade")
    rows, labels = stored(name)
    given, requests = cascaded(rows, labels, student.Student())
    assert requests <= most * len(rows)
    assert sum(labels[text] != ours for text, ours in zip(rows, given, strict=True)) < 0.05 * len(
        rows
    )


def test_a_queue_beyond_its_pool_is_ranked_whole(in_process, monkeypatch):
    monkeypatch.setattr(student, "_POOL_ROWS", 1500)
    monkeypatch.setattr(student, "_TEXTS_A_CALL", 1000)
    rows = texts(6000, first=3)
    given, requests = cascaded(rows, {text: truth(text) for text in rows}, student.Student())
    assert requests < 2000
    assert sum(truth(text) != ours for text, ours in zip(rows, given, strict=True)) < 300


@pytest.mark.parametrize(
    "words", [["好极了", "太差了", "星期一"], ["!", "?", "#"], ["a", "a", "a"]]
)
def test_any_script_and_a_single_label_can_be_learned(in_process, words):
    rows = [f"{n}{words[n % 3]}" for n in range(1500)]
    labels = {text: words.index(text.lstrip("0123456789")) for text in rows}
    given, requests = cascaded(rows, labels, student.Student())
    assert (given, requests < 800) == ([*labels.values()], True)
