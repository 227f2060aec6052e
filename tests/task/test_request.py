"""Where the marker of an unscored request goes."""

import re

import pytest

from evalkit.task.schema import Schema
from evalkit.task.task import Task
from evalkit.task.variant import TaskVariant

LONG = "A message from a customer of ours: "


@pytest.mark.parametrize(
    ("template", "texts", "marked"),
    [
        ("{{ text }}", ["I won", "I lost"], "# I won"),
        ("Label this:\n{{ text }}", ["I won", "I lost"], "Label this:\n# I won"),
        ("Label this: {{ text }}", [LONG + "hello"], f"Label this: # {LONG}hello"),
        ("{{ text }}", [LONG + "hello", LONG + "help"], LONG + "# hello"),
        ("{% set o = '" + LONG + "' %}{{ o }}{{ text }}", ["yes", "no"], LONG + "# yes"),
    ],
)
def test_the_marker_follows_what_all_prompts_open_with(template, texts, marked):
    items = {str(n): {"text": text} for n, text in enumerate(texts)}
    variant = TaskVariant.rendered(Task(rubric="", template=template), Schema({}), items, "")
    (request,) = variant.requests(["0"])
    assert re.sub("[0-9a-f]{8}", "#", request.marked().prompt) == marked
