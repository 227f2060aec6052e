"""`run --answers`: answers that were made elsewhere are scored like a server's."""

import json

import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, cohen_kappa_score

import evalkit
from evalkit import InputError
from evalkit.data.labels import typed_label
from evalkit.task.answers import Field
from tests.support.helpers import LABELS, findings, labelled, shared_data, write_panel
from tests.support.shaped import answer_correctly

ITEMS = 60
IDS = [f"i{n:03}" for n in range(ITEMS)]
RIGHT = [LABELS[n % 3] for n in range(ITEMS)]


@pytest.fixture
def panel(tmp_path):
    return write_panel(tmp_path / "panel", ITEMS)


@pytest.fixture
def record(panel, tmp_path):
    runs = iter(range(100))

    def run(answers, **settings):
        if isinstance(answers, dict):
            answers = pd.DataFrame({"id": IDS} | answers)
        output = settings.pop("output", tmp_path / f"recorded{next(runs)}")
        return evalkit.run(
            panel=panel, answers={"old": answers}, output=output, quiet=True, **settings
        )

    return run


def figures(run):
    return run.report().to_dict()["conditions"][0]


def batch_line(item, text, status=200):
    choice = {"message": {"content": text}, "finish_reason": "stop"}
    body = {"model": "gpt", "choices": [choice], "usage": {"completion_tokens": 9}}
    if status != 200:
        body = {"error": {"message": "it broke"}}
    line = {"id": "batch_req_1", "custom_id": item, "error": None}
    return json.dumps(line | {"response": {"status_code": status, "body": body}}) + "\n"


def test_it_is_marked_as_recorded_and_has_no_speed_in_any_format(record):
    run = record({"label": RIGHT})
    report = run.report()
    found = report.to_dict()
    (condition,) = found["conditions"]
    assert (found["recorded"], found["recommendation"], condition["recorded"]) == (True, None, True)
    assert (condition["accuracy"], condition["valid"]) == (1, ITEMS)
    timed = [key for key in condition if key.endswith("_s") or key in ("concurrency", "speedup")]
    assert {condition[key] for key in timed} == {None}
    assert run.responses.latency_s.isna().all()
    assert report.conditions.valid_per_s.isna().all()
    for format in ("text", "md", "html"):
        text = report.render(format, full=True)
        assert "RECORDED" in text and "items/s" not in text and "concurrency 0" not in text


def test_replies_are_validated_and_each_run_is_a_pass(record):
    first = [*map(labelled, RIGHT)]
    second = [labelled("(positive)"), "no JSON", labelled("neutral", "other words"), *first[3:]]
    frame = pd.DataFrame(
        {"id": IDS * 2, "Run": [10] * ITEMS + [9] * ITEMS, "reply": second + first}
    )
    found = figures(record(frame))
    assert found["outcomes"] == {"valid": 118, "schema_violation": 1, "invalid_json": 1}
    assert found["by_pass"] == {
        "items": ITEMS,
        "identical_replies": 57,
        "identical_labels": 58,
        "ever_invalid": 2,
        "right": [60, 58],
        "invalid": [0, 2],
    }
    assert found["by_pass_and_stratum"]["b"]["right"] == [30, 29]


def test_labels_may_be_spelt_as_people_do_and_any_other_is_invalid(record):
    found = figures(record({"label": [" Positive", "NEGATIVE", "so-so", *RIGHT[3:]]}))
    assert found["outcomes"] == {"valid": 59, "schema_violation": 1}
    assert found["by_pass"]["identical_replies"] is None


def test_ids_that_are_missing_unknown_or_repeated_are_named_and_not_guessed(record):
    rows = [*zip(IDS[2:], RIGHT[2:], strict=True)]
    rows += [("i001", ""), ("x1", "neutral"), ("i002", "neutral"), ("i003", "negative")]
    report = record(pd.DataFrame(rows, columns=["id", "label"])).report().to_dict()
    (condition,) = report["conditions"]
    assert (condition["attempted"], condition["accuracy"]) == (57, 1)
    ids = report["backends"][0]["recording"]["ids"]
    assert {kind: found["first"] for kind, found in ids.items()} == {
        "missing": ["i000", "i001"],
        "unknown": ["x1"],
        "repeated": ["i002"],
        "conflicting": ["i003"],
    }
    assert "2 ids: i000, i001" in findings(report, "missing_answers")[0]["message"]
    assert "x1" in findings(report, "unused_answers")[0]["message"]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"id": range(ITEMS), "label": RIGHT}, "freeze the panel with --id"),
        ({"key": IDS, "label": RIGHT}, "no column 'id'"),
        ({"id": IDS, "guess": RIGHT}, "FILE:COLUMN"),
        ({"id": IDS * 2, "label": RIGHT + RIGHT[1:] + RIGHT[:1]}, "a column `run`"),
        ({"id": IDS, "label": RIGHT, "run": ["a"] * 59 + [""]}, "on some rows only"),
    ],
)
def test_a_file_that_cannot_be_matched_is_refused_and_leaves_no_run(
    record, tmp_path, columns, cause
):
    with pytest.raises(InputError, match=cause):
        record(pd.DataFrame(columns), output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet", "a.jsonl"])
def test_a_column_of_any_format_is_named_after_a_colon(cli, panel, name):
    frame = pd.DataFrame({"ID": IDS, "label": "neutral", "Mine": RIGHT})
    {
        "csv": lambda: frame.to_csv(name, sep=";"),
        "xlsx": lambda: frame.to_excel(name, index=False),
        "parquet": lambda: frame.to_parquet(name),
        "jsonl": lambda: frame.to_json(name, orient="records", lines=True),
    }[name[2:]]()
    report = cli("run", "--panel", panel, "--answers", f"{name}:mine", "--answers", name, "--json")
    accuracies = {one["backend"]: one["accuracy"] for one in report.json()["conditions"]}
    assert accuracies == {"mine": 1, "a": pytest.approx(1 / 3)}


def test_beside_a_server_they_are_the_baseline_and_are_never_recommended(harness, record, tmp_path):
    server = harness.mock(answer_correctly)
    settings = {"backends": {"new": server.url}, "concurrency": [1, 4], "repeats": 2}
    run = record({"label": RIGHT}, **settings)
    report = run.report().to_dict()
    assert [one["backend"] for one in report["conditions"]] == ["old", "new", "new"]
    choice = report["recommendation"]
    assert (choice["backend"], choice["confirmed"]) == ("new", True)
    assert choice["labels"]["reference"]["backend"] == "old"
    assert {one["speedup"] for one in report["conditions"]} == {None}
    assert not report["comparisons"] and "RECORDED" in run.report(queue=500).render("html")

    (queue := tmp_path / "queue.csv").write_text("text\nitem 1 waits\n")
    job = evalkit.label(queue, use=run, backends={"new": server.url}, quiet=True)
    assert job.to_pandas().predicted_label.tolist() == ["negative"]
    again = evalkit.reproduce(run, backends={"new": server.url}, output=tmp_path / "r", quiet=True)
    assert again.verdict == "reproduced"


def test_a_resumed_run_needs_the_same_answers(record):
    run = record({"label": RIGHT})
    assert figures(record({"label": RIGHT}, output=run.path, resume=True))["passes"] == 1
    with pytest.raises(InputError, match="--answers have changed"):
        record({"label": ["neutral"] * ITEMS}, output=run.path, resume=True)


def test_a_batchs_output_is_the_baseline_of_a_gate_against_a_server(harness, tmp_path):
    panel = harness.panel(90)
    lines = [batch_line(f"i{n:03}", labelled(LABELS[n % 3])) for n in range(3, 90)]
    expired = {"custom_id": "i000", "response": None, "error": {"code": "batch_expired"}}
    lines += [json.dumps(expired) + "\n", batch_line("i001", "", 429), batch_line("i002", "", 500)]
    (file := tmp_path / "output.jsonl").write_text("".join(reversed(lines)))
    batch = evalkit.run(panel=panel, answers=f"batch={file}", output=tmp_path / "batch")
    assert figures(batch)["outcomes"] == {"valid": 87, "server_error": 1}

    same = harness.run(harness.mock(answer_correctly), panel=panel, concurrency=[1, 4])
    gate = evalkit.gate(batch, same)
    found = gate.to_dict()
    assert (gate.verdict, found["items"], len(found["pairs"])) == ("pass", 88, 2)
    assert findings(found, "missing_answers") and "RECORDED" in gate.render("html")
    other = harness.run(harness.mock(lambda call: call.answer(labelled("neutral"))), panel=panel)
    assert evalkit.gate(batch, other).verdict == "fail"
    with pytest.raises(InputError, match="no speed"):
        evalkit.gate(batch, same, max_slowdown=0.1)

    # What a candidate lacks may be just what it got wrong.
    assert evalkit.gate(same, batch).verdict == "inconclusive"
    assert evalkit.gate(panel, batch).verdict == "inconclusive"


def test_a_history_follows_recorded_runs(record):
    runs = [record({"label": labels}) for labels in (RIGHT, RIGHT, ["neutral"] * ITEMS)]
    history = evalkit.make_report(*runs, history=True)
    entries = history.to_dict()["history"]
    assert [entry["verdict"] for entry in entries] == [None, "pass", "fail"]
    assert {entry["valid_per_s"] for entry in entries} == {None}
    assert "RECORDED" in history.render("html")


def test_three_published_columns_agree_with_scikit_learn(cli):
    source = shared_data("subjective-qa/specificity.csv")
    models = ["gpt_4o", "llama_3_8b", "mixtral_8x7b"]
    texts = ["--text", "question", "--text", "answer"]
    cli("freeze", source, *texts, "--label", "human", "--id", "id", "--size", "all", "-o", "p")
    answers = [f"--answers={model}={source}:{model}" for model in models]
    report = cli("run", "--panel", "p", *answers, "--json").json()
    frame = pd.read_csv(source)
    assert [one["accuracy"] for one in report["conditions"]] == pytest.approx(
        [accuracy_score(frame.human, frame[model]) for model in models]
    )
    assert len(report["agreement"]) == 3
    for pair in report["agreement"]:
        assert pair["kappa"] == pytest.approx(cohen_kappa_score(frame[pair["a"]], frame[pair["b"]]))


def test_a_file_that_both_runs_have_is_not_gated_against_itself(harness, record):
    wrong = harness.mock(lambda call: call.answer(labelled("neutral")))
    live = {"concurrency": 1, "repeats": 1, "preflight": False}
    some = pd.DataFrame({"id": IDS[:10], "label": RIGHT[:10]})
    after = record({"label": RIGHT}, backends={"new": wrong.url}, **live)
    assert evalkit.gate(record({"label": RIGHT}), after).verdict == "fail"
    right = {"new": harness.mock(answer_correctly).url}
    runs = [record(some, backends=right, **live) for _ in range(2)]
    gate = evalkit.gate(*runs, max_slowdown=0.1).to_dict()
    assert (gate["verdict"], gate["items"]) == ("pass", ITEMS)


def test_a_partial_file_stays_the_baseline(harness, record):
    most = pd.DataFrame({"id": IDS[:50], "label": "neutral"})
    server = {"backends": {"new": harness.mock(answer_correctly).url}, "concurrency": 1}
    report = record(most, **server).report().to_dict()
    assert report["conditions"][1]["agreement"]["different"] == 34
    assert not report["recommendation"]["labels"]["stands_in"]


def test_two_partial_files_are_compared_on_what_they_share(panel, tmp_path):
    frame = pd.DataFrame({"id": IDS, "label": RIGHT})
    run = evalkit.run(panel=panel, answers={"a": frame[1:], "b": frame[:-1]}, output=tmp_path / "r")
    assert run.report().to_dict()["agreement"][0]["same"] == ITEMS - 2


def test_a_labelled_files_answers_are_its_predictions_and_not_its_own_labels(record):
    found = figures(record({"label": RIGHT, "predicted_label": ['{"a": 1}', *["neutral"] * 59]}))
    assert (found["valid"], found["accuracy"]) == (59, pytest.approx(1 / 3))


def test_only_a_whole_number_loses_its_point_zero(record):
    runs = ["v1.0.2", "v1.2", "3.0"]
    frame = pd.DataFrame({"id": IDS * 3, "run": sorted(runs * ITEMS), "label": RIGHT * 3})
    assert figures(record(frame))["by_pass"]["right"] == [ITEMS] * 3
    field = Field(("label",), (1, 11, 15))
    assert typed_label(field, "11.0") == "11"
    with pytest.raises(ValueError, match="is no label"):
        typed_label(field, "1.05")
