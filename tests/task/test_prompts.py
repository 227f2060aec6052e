"""Rendering items into prompts."""

import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalkit.task.task import renderer

PIECES = ["{{ text }}", "{{- b -}}", "{{ text | upper }}", "{# c #}", " ", "\n", "\r\n", "<a>", "}"]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.text(), st.text())
def test_a_template_gives_what_jinja_gives(template, text, other):
    fields = {"text": text, "b": other}
    assert renderer(template)("1", fields) == jinja2.Template(template).render(fields)


def test_a_missing_field_is_an_error():
    with pytest.raises(jinja2.UndefinedError):
        renderer("{{ body }}")("1", {"text": "x"})
