"""Prompts that a server cut without saying so."""

import pytest

from tests.support.helpers import codes, findings
from tests.support.stored import answer


@pytest.mark.parametrize("preflight", [True, False])
def test_a_prompt_count_far_below_the_text_is_flagged(harness, preflight):
    panel = harness.panel(3, text="item {} " + "word " * 6000)
    server = harness.mock(lambda call: call.answer(prompt=2050))
    assert "prompt_truncated" in codes(harness.report(server, panel=panel, preflight=preflight))


def test_a_prompt_count_far_below_another_backends_is_flagged(fake_runs):
    report = fake_runs.report(
        lambda asked: answer(prompt_tokens=900 if asked.number == 5 else 100),
        lambda asked: answer(prompt_tokens=500 if asked.number == 5 else 110),
    )
    assert [finding["backend"] for finding in findings(report, "prompt_truncated")] == ["b"]
