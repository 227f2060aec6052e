"""Examples that are pasted at the end of a task, and advice on TOML that does not parse."""

import tomllib

import pytest

from evalkit.errors import InputError
from evalkit.files import read_toml
from evalkit.task.task import Task, read_task, task_text

PASTED = '\n[[examples]]\ntext = "Where is it?"\nanswer = { label = "late" }\n'
TASK = 'rubric = """\n[[examples]]\n"""\ntemplate = "{{ text }}"\n'


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("written", "own"),
    [("", 0), ("examples = []\n\n# A comment\n", 0), ('examples = [\n{ text = "a" },\n]\n', 1)],
)
def test_pasted_examples_follow_the_tasks_own(tmp_path, written, own, ending):
    (tmp_path / "task.toml").write_text(TASK + written + 2 * PASTED, newline=ending)
    texts = [example["text"] for example in read_task(tmp_path).examples]
    assert texts == own * ["a"] + 2 * ["Where is it?"]


def test_a_written_task_stays_plain_toml_with_pasted_examples():
    assert tomllib.loads(task_text(Task(rubric="r", template="t")) + PASTED)["examples"]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("a = word", "straight quotes"),
        ("a = \u201cword\u201d", "straight quotes"),
        ("a = 127.0.0.1:8000", "straight quotes"),
        ('a = "open\nb = 1', "straight quotes"),
        ('a = """open\nb = 1', "straight quotes"),
        ('a = "say "so" now"', "straight quotes"),
        ('a = "C:\\Users"', "backslashes"),
        ('a = "x"\na = "y"', None),
        ("[a]\n[a]", None),
        ("[a", None),
        ("a = True", None),
        ("a = 0,5", None),
        ("a = [1, 2", None),
        ("a =", None),
        ("a: 1", None),
        ("examples = 1\n[[examples]]", None),
    ],
)
def test_quotes_are_advised_only_where_they_can_be_the_cause(tmp_path, text, advice):
    (tmp_path / "a.toml").write_text(text + "\n", encoding="utf-8")
    with pytest.raises(InputError, match="not valid TOML") as raised:
        read_toml(tmp_path / "a.toml")
    said = str(raised.value).partition("TOML")[2]
    assert advice in said if advice else "quote" not in said


def test_a_fault_in_a_pasted_example_has_its_own_line(tmp_path):
    (tmp_path / "a.toml").write_text("examples = []\n\n[[examples]]\ntext = word\n")
    with pytest.raises(InputError, match="line 4"):
        read_toml(tmp_path / "a.toml")
