"""The gate's verdicts, as users ask for them."""

import pytest

from tests.support.helpers import labelled
from tests.support.stored import answer, right


@pytest.mark.parametrize("verb", ["report", "gate"])
def test_runs_on_different_items_are_refused(shelf, cli, verb):
    runs = [shelf.run(right, panel=shelf.panel(size)) for size in (3, 4)]
    result = cli(verb, *runs)
    assert result.code == 2
    assert "different items" in result.err


def changing(shelf, *changed, name="a", seconds=0.02, **settings):
    def script(asked):
        label = "negative" if asked.number in changed else "positive"
        return answer(text=labelled(label, f"so {label}"), seconds=seconds)

    settings = {"repeats": 3, "concurrency": 8, "panel": shelf.panel(60)} | settings
    return shelf.run(backends={name: script}, **settings)


def test_the_gates_verdicts_and_exit_codes(shelf, cli):
    before = changing(shelf)
    same, one, many = (
        changing(shelf, name="renamed"),
        changing(shelf, 5),
        changing(shelf, *range(6)),
    )
    assert [cli("gate", before, after).code for after in (same, one, many)] == [0, 3, 1]
    assert [cli("gate", before, after, "--exact").code for after in (same, one)] == [0, 1]
    assert cli("gate", before, one, "--tolerance", 0.1).code == 0
    result = cli("gate", before, many, "--json").json()
    assert result["verdict"] == "fail"
    assert result["changed"] == [f"i00{n}" for n in range(6)]
    assert result["changes"][0]["after_rationale"] == "so negative"
    assert "- before: positive" in cli("gate", before, many, "--format", "md").out


def test_a_slowdown_fails_only_when_asked_about(shelf, cli):
    before, slower = changing(shelf), changing(shelf, seconds=0.03)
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


def test_runs_with_no_level_in_common_are_bad_input(shelf, cli):
    result = cli("gate", changing(shelf), changing(shelf, concurrency=4))
    assert result.code == 2
    assert "share no backend and concurrency" in result.err


def test_an_interrupted_candidate_does_not_pass(shelf, cli):
    before, after = changing(shelf), changing(shelf)
    max((after / "passes").iterdir()).unlink()
    assert cli("gate", before, after).code == 3
