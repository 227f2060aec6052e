"""Rendering items into prompts."""

import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit
from evalkit.task.task import renderer

PIECES = ["{{ text }}", "{{- b -}}", "{{ text | upper }}", "{# c #}", " ", "\n", "\r\n", "<a>", "}"]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.text(), st.text())
def test_a_template_gives_what_jinja_gives(template, text, other):
    fields = {"text": text, "b": other}
    assert renderer(template)("1", fields) == jinja2.Template(template).render(fields)


def test_a_missing_field_is_an_error():
    with pytest.raises(jinja2.UndefinedError):
        renderer("{{ body }}")("1", {"text": "x"})


@pytest.mark.parametrize(
    ("written", "shown"),
    [("2024-01-02", "2024-01-02"), ("09:30:00", "09:30:00"), ("[2024-01-02]", '["2024-01-02"]')],
)
def test_an_example_may_hold_an_unquoted_date(tmp_path, written, shown):
    (source := tmp_path / "rows.csv").write_text("text,label\nfine,a\npoor,b\n")
    panel = evalkit.freeze(source, tmp_path / "panel", text="text", label="label")
    with (panel.path / "task.toml").open("a") as task:
        task.write(
            f'\n[[examples]]\ntext = {written}\nanswer = {{ rationale = "", label = "a" }}\n'
        )
    (example,) = evalkit.load_panel(panel)._loaded.variant.examples
    assert shown in example.prompt
