"""`--labels`, as it is typed and as it is saved."""

import enum

import pandas as pd
import pytest

from evalkit import InputError
from evalkit.data.labels import read_labels

DESCRIBED = {"spam": "unwanted, or paid for", "正常": ""}


@pytest.mark.parametrize(
    "typed",
    [
        "spam,正常",
        " spam , 正常, ",
        "spam,,正常,spam",
        '"spam","正常"',
        "spam\n正常",
        ["spam", "正常"],
    ],
)
def test_a_typed_list_may_be_untidy(typed):
    assert list(read_labels(typed)) == ["spam", "正常"]


def test_labels_may_hold_commas_and_be_any_python_values():
    assert list(read_labels('"yes, surely",no')) == ["yes, surely", "no"]
    assert list(read_labels([0, 1.0, True])) == ["0", "1", "true"]
    assert list(read_labels(enum.Enum("Mood", {"GOOD": "good", "BAD": "bad"}))) == ["good", "bad"]
    assert read_labels(DESCRIBED) == DESCRIBED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.csv", 'label,description\nspam,"unwanted, or paid for"\n正常,\n'),
        (
            "l.csv",
            "\ufeffOurs\r\n Description ;LABEL\r\nunwanted, or paid for;spam\r\n;\r\n;正常\r\n",
        ),
        ("l.jsonl", '{"label": "spam", "Description": "unwanted, or paid for"}\n{"label": "正常"}'),
        ("l.xlsx", None),
        ("l.parquet", None),
    ],
)
def test_a_file_gives_each_label_its_description(tmp_path, name, content):
    frame = pd.DataFrame({"label": list(DESCRIBED), "description": [DESCRIBED["spam"], None]})
    if content:
        (tmp_path / name).write_bytes(content.encode())
    else:
        (frame.to_excel if name.endswith("xlsx") else frame.to_parquet)(
            tmp_path / name, index=False
        )
    assert read_labels(str(tmp_path / name)) == read_labels(frame) == DESCRIBED


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "has none"),
        ("spam;ok", "only 'spam;ok': separate them with commas"),
        ("spam,Spam,ok", "'Spam' twice, also as 'spam'"),
        ("lables.csv", "does not exist"),
        (b"spam\nok\n", "needs a header, with the column label"),
        (b"label,description\nspam,a\nspam,b\nok,c\n", "line 3 gives the label 'spam' twice"),
        (b"label,description\nspam,a\n,b\nok,c\n", "line 3 has a description, but no label"),
        (b"label,description\nspam,a, b\nok,c\n", "line 2 has 3 cells"),
        ("label\ncafé\nthé\n".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, given, message):
    if isinstance(given, bytes):
        (tmp_path / "l.csv").write_bytes(given)
        given = tmp_path / "l.csv"
    with pytest.raises(InputError, match=message):
        read_labels(given)


def test_a_set_has_one_order_and_a_missing_value_is_no_label():
    for given in ({"b", "a"}, pd.array(["a", None, "b"], "string"), "['a', 'b']"):
        assert list(read_labels(given)) == ["a", "b"]
