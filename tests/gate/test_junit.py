"""The gate as JUnit XML, read back by junitparser."""

import pytest
from junitparser import Error, Failure, JUnitXml

from tests.support.stored import Scripted, answer, right

HOSTILE = 'item {} ]]> </failure><testcase name="x"/> &amp; \x00\x1b[31m \ufffe\uffff \U0001f600'
NAME = 'a"<b>&\x07'


def cases_of(cli, before, after, *options):
    result = cli("gate", before, after, "-o", "gate.xml", *options)
    (suite,) = JUnitXml.fromfile("gate.xml")
    cases = {(case.classname, case.name): case for case in suite}
    failed = [type(found) for case in suite for found in case.result]
    assert (suite.tests, suite.skipped) == (len(cases), 0)
    assert (suite.failures, suite.errors) == (failed.count(Failure), failed.count(Error))
    assert (result.code == 0) == all(case.is_passed for case in suite)
    return cases


def test_each_check_of_each_condition_is_a_case_and_hostile_text_stays_text(fake_runs, cli):
    def changed(asked):
        return "neutral" if asked.concurrency == 2 and asked.number < 30 else asked.reference

    race = {"panel": fake_runs.panel(90, text=HOSTILE), "concurrency": [1, 2], "repeats": 3}
    before, after = (fake_runs.run(backends={NAME: s}, **race) for s in (right, changed))
    cases = cases_of(cli, before, after, "--max-slowdown", "10%")
    assert list(cases) == [
        (f'a"<b>&\\x07 at concurrency {level}', check)
        for level in (1, 2)
        for check in ("labels", "validity", "speed")
    ]
    ((where, name),) = (key for key, case in cases.items() if not case.is_passed)
    (failure,) = cases[where, name].result
    assert (where[-1], name, type(failure)) == ("2", "labels", Failure)
    assert 'positive → neutral: item 0 ]]> </failure><testcase name="x"/> &amp;' in failure.text


def test_undecided_is_an_error_and_not_a_pass(fake_runs, cli):
    panel = fake_runs.panel(12)
    cases = cases_of(cli, fake_runs.run(right, panel=panel), fake_runs.run(right, panel=panel))
    (error,) = cases["a at concurrency 1", "labels"].result
    assert isinstance(error, Error) and "needs 59 items" in error.message


@pytest.mark.parametrize("fault", ["missing", "unfinished", "replayed"])
def test_whatever_keeps_the_gate_from_passing_has_a_case(fake_runs, cli, fault):
    def replayed(asked):
        return answer(asked.reference, cache_hit=True)

    race = {"panel": fake_runs.panel(90), "repeats": 2}
    scripts = {"missing": [right], "unfinished": [right, right], "replayed": [right, replayed]}
    before, after = fake_runs.run(right, right, **race), fake_runs.run(*scripts[fault], **race)
    if fault == "unfinished":
        max((after / "passes").iterdir()).unlink()
    assert not all(case.is_passed for case in cases_of(cli, before, after).values())


def test_a_simulated_gate_says_so_in_every_case(fake_runs, cli):
    panel, script = fake_runs.panel(90), Scripted(identity={"simulated": True})
    cases = cases_of(cli, fake_runs.run(script, panel=panel), fake_runs.run(script, panel=panel))
    assert {where for where, _ in cases} == {"SIMULATED a at concurrency 1"}
