"""The user's own labels come back as they were given, in one field or several."""

import csv
import json

import numpy as np
import pandas as pd
import pytest

import evalkit
from evalkit.data.labels import read_fields
from tests.support.shaped import answer_correctly

TEXTS = [f"item {102 + n} waits" for n in range(6)]
FIELDS = {"topic": ["billing", "delivery", "other"], "urgency": {"low": "can wait", "high": ""}}
AS_OPTIONS = ["--labels", "topic=billing,delivery,other", "--labels", "urgency=low, high"]


@pytest.fixture
def server(harness):
    (harness.folder / "queue.csv").write_text("\n".join(["text", *TEXTS]))
    return harness.mock(answer_correctly)


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_mapping_of_lists_gives_a_field_for_each(server):
    job = evalkit.label(TEXTS, labels=FIELDS, backends={"a": server.backend}, quiet=True)
    rows = job.to_pandas()
    assert rows["predicted_topic"].tolist() == FIELDS["topic"] * 2
    assert rows["predicted_urgency"].tolist() == ["low", "high", "low"] * 2
    assert job.to_dict()["labels"]["urgency"] == {"low": 4, "high": 2}
    rubric = server.scored[0].body["messages"][0]["content"]
    assert 'and whose "urgency" is exactly one of these:\n- low: can wait\n- high\n' in rubric


def test_named_options_give_a_field_each(harness, cli, server):
    job = ["label", "queue.csv", "--backend", server.url, "-o", "out.csv"]
    unnamed = cli(*job, "--labels", "billing,other", "--labels", "urgency=low,high")
    assert (unnamed.code, "each needs a name" in unnamed.err, server.calls) == (2, True, [])
    assert cli(*job, *AS_OPTIONS).code == 0
    first = rows_of(harness.folder / "out.csv")[0]
    assert (first["predicted_topic"], first["predicted_urgency"]) == ("billing", "low")


def test_a_panel_scores_each_named_list_against_its_column(harness, cli, server):
    truth = {"text": TEXTS, "topic": FIELDS["topic"] * 2, "urgency": ["low", "high", "low"] * 2}
    pd.DataFrame(truth).to_csv(harness.folder / "gold.csv", index=False)
    columns = ["--text", "text", "--label", "urgency", "--label", "topic"]
    assert cli("freeze", "gold.csv", *columns, *AS_OPTIONS, "-o", "gold").code == 0
    assert harness.condition(server, panel=harness.folder / "gold")["accuracy"] == 1


@pytest.mark.parametrize(
    ("given", "fields"),
    [
        ("topic=a,b", {"topic": ["a", "b"]}),
        ("score=0,score=1", {"label": ["score=0", "score=1"]}),
        ("<=50K,>50K", {"label": ["<=50K", ">50K"]}),
        ("a,b=c", {"label": ["a", "b=c"]}),
        ({"a.b": range(2), "c": {"y", "x"}}, {"a_b": [0, 1], "c": ["x", "y"]}),
    ],
)
def test_a_name_is_told_from_a_label(given, fields):
    assert {name: list(labels) for name, labels in read_fields(given).items()} == fields


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"topic": ["a", "b"], "other": "the rest"}, "a list for each, or a description for each"),
        ({"topic": ["a", "b"], "Topic": ["c", "d"]}, "a name of its own"),
        ({"topic": ["a", "b"], "urgency": ["c"]}, "at least two labels"),
    ],
)
def test_unclear_fields_are_refused(given, message):
    with pytest.raises(evalkit.InputError, match=message):
        read_fields(given)


@pytest.mark.parametrize(
    "labels",
    [[0, 1, 2], np.array([5, 3, -1]), [True, False], [0.5, 1, 1.5], [1, 2, "unsure"], ["0", "1"]],
    ids=str,
)
def test_labels_keep_their_type(server, labels):
    frame = pd.DataFrame({"text": TEXTS, "truth": [labels[n % 3 % len(labels)] for n in range(6)]})
    job = evalkit.label(frame, text="text", labels=labels, backends=server.url, quiet=True)
    rows = job.to_pandas()
    assert rows["predicted_label"].tolist() == rows["truth"].tolist()
    assert rows["predicted_label"].dtype == rows["truth"].dtype


@pytest.mark.parametrize(
    ("labels", "written"),
    [
        (["+ve", "-ve", "@other"], ["+ve", "-ve", "@other"]),
        (["-", "=", "-1 (bad)"], ["-", "=", "-1 (bad)"]),
        (["=1+1", "+SUM(A1)", "-cmd|x!A0"], ["'=1+1", "'+SUM(A1)", "'-cmd|x!A0"]),
    ],
)
def test_a_csv_has_the_labels_as_given_unless_they_compute(harness, cli, server, labels, written):
    cli(
        "label",
        "queue.csv",
        f"--labels={json.dumps(labels)}",
        "--backend",
        server.url,
        "-o",
        "o.csv",
    )
    assert [row["predicted_label"] for row in rows_of(harness.folder / "o.csv")] == written * 2


def test_descriptions_that_look_like_lists_are_warned_of():
    with pytest.warns(UserWarning, match="for several fields, give lists"):
        assert list(read_fields({"topic": "a,b", "urgency": "c,d"})) == ["label"]
