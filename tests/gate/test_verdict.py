"""The gate's verdicts, as users ask for them."""

import pytest

import evalkit
from tests.support.helpers import findings, frozen_with_counts, labelled
from tests.support.stored import Scripted, answer, failure, right


@pytest.mark.parametrize("verb", ["report", "gate"])
def test_runs_on_different_items_are_refused(fake_runs, cli, verb):
    runs = [fake_runs.run(right, panel=fake_runs.panel(size)) for size in (3, 4)]
    result = cli(verb, *runs)
    assert result.code == 2
    assert "different items" in result.err


def changing(fake_runs, *changed, name="a", seconds=0.02, **settings):
    def script(asked):
        label = "negative" if asked.number in changed else "positive"
        return answer(text=labelled(label, f"so {label}"), seconds=seconds)

    settings = {"repeats": 3, "concurrency": 8, "panel": fake_runs.panel(60)} | settings
    return fake_runs.run(backends={name: script}, **settings)


def test_the_gates_verdicts_and_exit_codes(fake_runs, cli):
    before = changing(fake_runs)
    same, one_changed, many = (
        changing(fake_runs, name="renamed"),
        changing(fake_runs, 5),
        changing(fake_runs, *range(6)),
    )
    assert [cli("gate", before, after).code for after in (same, one_changed, many)] == [0, 3, 1]
    assert [cli("gate", before, after, "--exact").code for after in (same, one_changed)] == [0, 1]
    assert cli("gate", before, one_changed, "--tolerance", 0.1).code == 0
    result = cli("gate", before, many, "--json").json()
    assert result["verdict"] == "fail"
    assert result["changed"] == [f"i00{n}" for n in range(6)]
    assert result["changes"][0]["after_rationale"] == "so negative"
    assert "**Before:** positive" in cli("gate", before, many, "--format", "md").out


def test_a_slowdown_fails_only_when_asked_about(fake_runs, cli):
    before, slower = changing(fake_runs), changing(fake_runs, seconds=0.03)
    assert cli("gate", before, slower).code == 0
    assert cli("gate", before, slower, "--max-slowdown", 0.2).code == 1
    assert cli("gate", before, slower, "--max-slowdown", 0.4).code == 0


def test_a_backend_that_the_candidate_could_not_measure_is_no_pass(harness, cli):
    panel, working = harness.panel(60), harness.simulator(first_token_s=0.01, gap_s=0)
    before = harness.run(working, working, panel=panel)
    broken = {"a": working.backend, "b": working.backend | {"model": "gone"}}
    after = harness.run(backends=broken, panel=panel, preflight=True)
    result = cli("gate", before.path, after.path, "--json")
    assert result.code == 3
    assert result.json()["unmeasured"] == ["b at concurrency 1"]


def test_runs_with_no_level_in_common_are_bad_input(fake_runs, cli):
    result = cli("gate", changing(fake_runs), changing(fake_runs, concurrency=4))
    assert result.code == 2
    assert "share no backend and concurrency" in result.err


def test_an_interrupted_candidate_does_not_pass(fake_runs, cli):
    before, after = changing(fake_runs), changing(fake_runs)
    max((after / "passes").iterdir()).unlink()
    assert cli("gate", before, after).code == 3


def gated(fake_runs, before, after, *, panel=None, concurrency=8, **rules):
    settings = {"panel": panel or fake_runs.panel(200), "repeats": 3, "concurrency": concurrency}
    runs = fake_runs.run(before, **settings), fake_runs.run(after, **settings)
    return evalkit.gate(*runs, **rules).to_dict()


def test_a_change_in_a_label_that_is_most_of_the_source_does_not_pass(fake_runs, tmp_path):
    panel = frozen_with_counts(tmp_path, [810] + [10] * 19, 200)
    common = panel.items.index[panel.items["label"] == "L0"][:4]
    result = gated(
        fake_runs,
        right,
        lambda asked: "L1" if asked.number in common else asked.reference,
        panel=panel,
    )
    labels = result["pairs"][0]["fields"]["label"]
    assert labels["effect"] < 0.05 < labels["upper_bound"]
    assert labels["effect_in_source"] == pytest.approx(0.81 * 0.4)
    assert result["verdict"] == "fail"
    assert "32.4% when weighted to your file's mix" in result["reason"]


def test_a_label_that_is_never_given_again_fails(fake_runs, tmp_path):
    panel = frozen_with_counts(tmp_path, [4] * 50, 200)
    result = gated(
        fake_runs, right, lambda asked: asked.reference.replace("L17", "L1"), panel=panel
    )
    assert "L17 lost 4 of 4 items" in findings(result, "label_lost")[0]["message"]
    assert "L17" in result["notes"][0]
    assert result["verdict"] == "fail"


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_lost_label_fails_although_the_overall_change_is_within_the_tolerance(
    fake_runs, tmp_path, cli, repeats
):
    panel = frozen_with_counts(tmp_path, [97, 97, 4, 2], "all")
    scripts = right, lambda asked: asked.reference.replace("L2", "L0")
    result = cli(
        "gate", *(fake_runs.run(s, panel=panel, repeats=repeats) for s in scripts), "--json"
    )
    assert result.json()["pairs"][0]["fields"]["label"]["upper_bound"] < 0.05
    assert result.code == 1
    assert "it loses the label L2 (4 of its 4 items get another)" in result.json()["reason"]
    assert (
        "These labels have under 3 items, too few to check one by one: L3."
        in result.json()["notes"]
    )


def test_no_change_on_a_panel_that_is_worth_too_few_rows_does_not_pass(fake_runs, tmp_path):
    result = gated(
        fake_runs, right, right, panel=frozen_with_counts(tmp_path, [810] + [10] * 19, 200)
    )
    assert result["verdict"] == "inconclusive"
    assert "this panel's mix is worth 12" in result["reason"]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("rounds", [(1, 2, 3), (1, 2), (2,)], ids=str)
def test_an_item_that_became_valid_is_mended_and_not_changed(fake_runs, exact, rounds):
    def cut_short(asked):
        cut = asked.number < 20 and asked.round in rounds
        return answer(asked.reference, finish_reason="length" if cut else "stop")

    result = gated(fake_runs, cut_short, right, exact=exact)
    labels = result["pairs"][0]["fields"]["label"]
    assert result["verdict"] == "pass"
    assert result["changed"] == []
    assert labels["effect"] == 0
    assert labels["mended"] == (20 if len(rounds) == 3 else 0)


def test_a_rate_over_wall_time_is_not_set_against_a_steady_one(fake_runs):
    def slow_failures(asked):
        return failure("timeout", seconds=0.2) if asked.number % 14 == 0 else right(asked)

    result = gated(fake_runs, slow_failures, right, max_slowdown=0.1)
    assert result["verdict"] == "inconclusive"
    assert "wall time" in result["reason"]


def test_replayed_answers_do_not_pass(harness):
    seen = set()

    async def gateway(call):
        stored = call.prompt in seen
        seen.add(call.prompt)
        await call.answer(**{"wait": 0.001, "write": 0} if stored else {})

    server, settings = harness.mock(gateway), {"panel": harness.panel(60), "warmup": 3}
    result = evalkit.gate(
        harness.run(server, **settings), harness.run(server, **settings)
    ).to_dict()
    assert result["verdict"] == "inconclusive"
    assert result["reason"].startswith("In the candidate, a gave stored answers from a cache")


def test_a_backend_that_the_candidate_left_out_passes_only_when_that_is_said(fake_runs, cli):
    panel = fake_runs.panel(60)
    before, after = fake_runs.run(right, right, panel=panel), fake_runs.run(right, panel=panel)
    assert "b is missing" in cli("gate", before, after).out
    assert cli("gate", before, after).code == 3
    assert cli("gate", before, after, "--backend", "a").code == 0
    assert cli("gate", before, after, "--backend", "c").code == 2


def test_a_setting_is_compared_whatever_it_is_called_and_a_masked_one_too(fake_runs):
    def backend(budget, route):
        return Scripted(extra_body={"thinking_token_budget": budget}, headers={"X-Route": route})

    differences = gated(fake_runs, backend(512, "quick"), backend(4096, "cheap"))["differences"]
    assert "4096" in differences[0]
    assert differences[1] == "a: a masked header or variable changed"
