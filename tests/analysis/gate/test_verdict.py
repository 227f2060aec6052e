"""The gate's verdicts, as users ask for them."""

import pytest

from tests.support.helpers import labelled, number_of


@pytest.mark.parametrize("verb", ["report", "gate"])
def test_runs_on_different_items_are_refused(lab, cli, verb):
    runs = [lab.run(lab.simulator(), panel=lab.panel(size)).path for size in (3, 4)]
    result = cli(verb, *runs)
    assert result.code == 2
    assert "different items" in result.err


def changing(lab, *changed, name="a", wait=0.02, **settings):
    async def script(call):
        label = "negative" if number_of(call) in changed else "positive"
        await call.answer(labelled(label, f"so {label}"), wait=wait, write=0)

    settings = {"repeats": 3, "concurrency": 8, "panel": lab.panel(60)} | settings
    return lab.run(backends={name: lab.mock(script).url}, **settings).path


def test_the_gates_verdicts_and_exit_codes(lab, cli):
    before = changing(lab)
    same, one, many = changing(lab, name="renamed"), changing(lab, 5), changing(lab, *range(6))
    assert [cli("gate", before, after).code for after in (same, one, many)] == [0, 3, 1]
    assert [cli("gate", before, after, "--exact").code for after in (same, one)] == [0, 1]
    assert cli("gate", before, one, "--tolerance", 0.1).code == 0
    result = cli("gate", before, many, "--json").json()
    assert result["verdict"] == "fail"
    assert result["changed"] == [f"i00{n}" for n in range(6)]
    assert result["changes"][0]["after_rationale"] == "so negative"
    assert "- before: positive" in cli("gate", before, many, "--format", "md").out


def test_a_slowdown_fails_only_when_asked_about(lab, cli):
    before, slower = changing(lab), changing(lab, wait=0.03)
    assert cli("gate", before, slower).code == 0
    assert cli("gate", before, slower, "--max-slowdown", 0.2).code == 1
    assert cli("gate", before, slower, "--max-slowdown", 0.4).code == 0


def test_a_backend_that_the_candidate_could_not_measure_is_no_pass(lab, cli):
    panel, working = lab.panel(60), lab.simulator(first_token_s=0.01, gap_s=0)
    before = lab.run(working, working, panel=panel)
    broken = {"a": working.backend, "b": working.backend | {"model": "gone"}}
    after = lab.run(backends=broken, panel=panel, preflight=True)
    result = cli("gate", before.path, after.path, "--json")
    assert result.code == 3
    assert result.json()["unmeasured"] == ["b at concurrency 1"]


def test_runs_with_no_level_in_common_are_bad_input(lab, cli):
    result = cli("gate", changing(lab), changing(lab, concurrency=4))
    assert result.code == 2
    assert "share no backend and concurrency" in result.err


def test_an_interrupted_candidate_does_not_pass(lab, cli):
    before, after = changing(lab), changing(lab)
    max((after / "passes").iterdir()).unlink()
    assert cli("gate", before, after).code == 3
