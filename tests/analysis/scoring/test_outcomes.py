"""What makes an answer valid, and where its label is."""

import pytest

import evalkit
from tests.support.helpers import codes, findings, labelled
from tests.support.mock import GOOD
from tests.support.stored import answer


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("It is positive.", "invalid_json"),
        (f"```json\n{GOOD}\n```", "invalid_json"),
        (GOOD + GOOD, "invalid_json"),
        ('{"label": "positive", "rationale": NaN}', "invalid_json"),
        ('{"label": "neutral", "label": "positive", "rationale": ""}', "invalid_json"),
        ("[" * 100_000, "invalid_json"),
        (labelled("Positive"), "schema_violation"),
        ('{"label": "positive", "rationale": "", "extra": 1}', "schema_violation"),
    ],
    ids=lambda value: value[:20],
)
def test_nothing_is_repaired(fake_runs, text, outcome):
    report = fake_runs.report(lambda _: answer(text=text), panel=fake_runs.panel(2))
    assert report["conditions"][0]["outcomes"] == {outcome: 2}
    assert "schema_not_enforced" in codes(report)


@pytest.mark.parametrize("start", ['{"label": "positive",', GOOD])
def test_whitespace_up_to_the_cap_is_truncation_even_after_a_whole_object(fake_runs, start):
    report = fake_runs.report(lambda _: answer(text=start + "\n" * 200, finish_reason="length"))
    assert report["conditions"][0]["outcomes"] == {"truncated": 12}
    assert "whitespace" in report["examples"][0]["cause"]
    assert "12 truncated" in findings(report, "failures")[0]["message"]


def test_a_nested_boolean_label_is_read_and_what_cannot_match_is_found(fake_runs):
    schema = {"properties": {"verdict": {"properties": {"ok": {"type": "boolean"}}}}}
    panel = fake_runs.panel(3, schema=schema, task='label = "verdict.ok"')
    run = evalkit.load_run(
        fake_runs.run(lambda _: answer(text='{"verdict": {"ok": true}}'), panel=panel)
    )
    assert run.responses["label"].tolist() == ["true"] * 3
    assert findings(run.report().to_dict(), "unreachable_labels")
    assert findings(fake_runs.report(lambda _: answer(text="{}"), panel=panel), "no_label")
