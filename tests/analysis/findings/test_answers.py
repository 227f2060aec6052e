"""Findings about a backend's answers."""

from evalkit.analysis.decision import Limits
from evalkit.store.race import Condition, Load
from evalkit.store.reader import read_run
from evalkit.verbs.race.result import analyse_runs
from tests.support.helpers import findings
from tests.support.stored import answer, right


def cut_short_under_load(asked):
    crowded = asked.concurrency == 4 and asked.number < 3
    return answer(finish_reason="length" if crowded else "stop")


def test_a_finding_carries_its_condition_and_its_numbers(fake_runs):
    run = read_run(fake_runs.run(right, cut_short_under_load, concurrency=[1, 4]))
    (found,) = (f for f in analyse_runs([run], Limits()).findings if f.code == "failures")
    assert found.conditions == [Condition("b", "default", Load(4))]
    assert "(3 truncated)" in found.message


def test_a_report_gives_a_findings_condition_beside_its_words(fake_runs):
    (found,) = findings(fake_runs.report(cut_short_under_load, concurrency=[1, 4]), "failures")
    assert [condition["concurrency"] for condition in found["conditions"]] == [4]
    assert "3 of 12 (3 truncated), at concurrency 4" in found["message"]
