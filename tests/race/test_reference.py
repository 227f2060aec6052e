"""A recommendation that knows the labels."""

import pytest

import evalkit
from tests.support.helpers import LABELS, SCHEMA, codes, findings, frozen_with_counts
from tests.support.stored import answer, failure, right


def wrong_on(numbers, seconds):
    def script(asked):
        return answer(LABELS[(asked.number + (asked.number in numbers)) % 3], seconds=seconds)

    return script


def test_a_fast_but_inaccurate_backend_is_chosen_only_if_that_is_tolerated(fake_runs, cli):
    run = fake_runs.run(
        wrong_on(range(12), 0.2), wrong_on(range(49), 0.1), panel=fake_runs.panel(100)
    )
    choice = cli("report", run, "--json").json()["recommendation"]
    assert choice["backend"] == "a"
    assert choice["ruled_out"][0]["reason"].startswith("37 points less accurate than a")
    lenient = cli("report", run, "--json", "--tolerance", "50%").json()
    assert lenient["recommendation"]["backend"] == "b"
    assert "label for 37 of 100 items" in findings(lenient, "labels_differ")[0]["message"]
    floor = cli("report", run, "--json", "--tolerance", "50%", "--min-accuracy", "80%").json()
    assert floor["recommendation"]["backend"] == "a"


def labelled_by(harness, run, *limits, cli):
    """The JSON of `label --use` on a few rows, with servers named a and b."""
    (harness.folder / "queue.csv").write_text("text\nitem 1\nitem 2\n")
    backends = [f"--backend={name}={harness.mock().url}" for name in "ab"]
    output = harness.folder / f"out{len(limits)}.csv"
    return cli(
        "label", "queue.csv", "--use", run, *backends, *limits, "-o", output, "--json"
    ).json()


@pytest.mark.usefixtures("trusted_model")
@pytest.mark.parametrize("wrong", [range(12), range(6, 18)], ids=["same errors", "other errors"])
def test_a_backend_that_is_10_points_less_accurate_is_not_recommended_or_used(
    fake_runs, harness, cli, wrong
):
    run = fake_runs.run(wrong_on(range(6), 0.2), wrong_on(wrong, 0.1), panel=fake_runs.panel(60))
    choice = cli("report", run, "--json").json()["recommendation"]
    assert (choice["backend"], choice["confirmed"]) == ("a", True)
    (faster,) = choice["ruled_out"]
    assert faster["reason"].startswith("10 points less accurate than a")
    assert f"about {faster['items_needed']} items would decide" in faster["reason"]
    assert labelled_by(harness, run, cli=cli)["backend"] == "a"


@pytest.mark.usefixtures("trusted_model")
@pytest.mark.parametrize(("items", "winner"), [(200, "a"), (600, "b")])
def test_other_labels_are_recommended_only_once_they_are_shown_to_be_as_accurate(
    fake_runs, harness, cli, items, winner
):
    wrong = items * 15 // 100
    scripts = wrong_on(range(wrong), 0.2), wrong_on(range(wrong, 2 * wrong), 0.1)
    run = fake_runs.run(*scripts, panel=fake_runs.panel(items))
    choice = cli("report", run, "--json").json()["recommendation"]
    assert (choice["backend"], choice["confirmed"]) == (winner, True)
    assert choice["labels"]["confirmed_by"] == {"a": "reference", "b": "accuracy"}[winner]
    assert labelled_by(harness, run, cli=cli)["backend"] == winner
    assert "label --use needs --min-agreement 0.95" in " ".join(
        cli("report", run, "--min-agreement", 0.95).out.split()
    )
    assert labelled_by(harness, run, "--min-agreement", 0.95, cli=cli)["backend"] == "a"


def test_a_change_in_the_commonest_label_counts_for_its_share_of_the_source(fake_runs, tmp_path):
    panel = frozen_with_counts(tmp_path, [2660] + [60] * 19)
    common = list(panel.items.index[panel.items["label"] == "L0"])

    def changing(asked):
        return answer("L1" if asked.number in common[::4] else asked.reference, seconds=0.1)

    choice = fake_runs.report(right, changing, panel=panel)["recommendation"]
    assert (len(common), choice["backend"]) == (105, "a")
    assert choice["ruled_out"][0]["reason"].startswith("18 points less accurate")  # 27 of 105


def test_a_backend_that_never_gives_a_rare_label_is_not_recommended(fake_runs, tmp_path):
    def no_rare_label(asked):
        return answer(asked.reference.replace("L2", "L0"), seconds=0.1)

    panel = frozen_with_counts(tmp_path, [298, 298, 4], "all")
    choice = fake_runs.report(right, no_rare_label, panel=panel)["recommendation"]
    assert choice["backend"] == "a"
    assert (
        choice["ruled_out"][0]["reason"] == "it loses the label L2 (4 of its 4 items get another)"
    )


def test_a_provisional_recommendation_says_so_and_names_the_fastest_confirmed(
    fake_runs, harness, cli
):
    run = fake_runs.run(
        wrong_on((), 0.3), wrong_on((), 0.2), wrong_on({1}, 0.1), panel=fake_runs.panel(60)
    )
    report = cli("report", run, "--json").json()
    choice = report["recommendation"]
    assert (choice["backend"], choice["confirmed"]) == ("c", False)
    assert choice["fastest_confirmed"]["backend"] == "b"
    assert report["opening"]["headline"].startswith("Probably fastest, not yet confirmed: c")
    assert "About 140 items would tell" in findings(report, "panel_too_small")[0]["message"]
    assert "use this" not in cli("report", run).out.lower()
    assert not codes(fake_runs.report(right, wrong_on((), 0.1))) & {
        "panel_too_small",
        "labels_differ",
    }


def test_a_much_more_accurate_backend_becomes_the_reference(fake_runs):
    scripts = wrong_on(range(60), 0.1), wrong_on((), 0.3), wrong_on({1}, 0.2)
    choice = fake_runs.report(*scripts, panel=fake_runs.panel(198))["recommendation"]
    assert (choice["backend"], choice["confirmed"]) == ("c", True)
    assert choice["labels"]["reference"]["backend"] == "b"


@pytest.mark.parametrize("refused", [130, 198])
def test_a_rate_limited_baseline_does_not_hide_that_a_rival_is_wrong(fake_runs, refused):
    def limited(asked):
        return failure(status=429) if asked.number < refused else right(asked)

    scripts = limited, wrong_on(range(130), 0.1), wrong_on((), 0.15)
    choice = fake_runs.report(*scripts, panel=fake_runs.panel(198))["recommendation"]
    assert (choice["backend"], choice["confirmed"]) == ("c", False)


def test_accuracy_on_the_labelled_rows_does_not_confirm_a_change_in_all_the_others(
    fake_runs, tmp_path
):
    rows = [f"item {n},{LABELS[n % 3] if n < 90 else ''}" for n in range(300)]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    columns = {"text": "text", "label": "label", "size": "all"}
    panel = evalkit.freeze(tmp_path / "rows.csv", tmp_path / "p", **columns)
    scripts = (
        lambda asked: answer(asked.reference or "neutral"),
        lambda asked: answer(asked.reference or "positive", seconds=0.1),
    )
    assert fake_runs.report(*scripts, panel=panel)["recommendation"]["backend"] == "a"


def test_of_two_that_tie_the_confirmed_one_is_chosen(fake_runs):
    report = fake_runs.report(wrong_on({1}, 0.2), wrong_on((), 0.204), panel=fake_runs.panel(30))
    assert (report["recommendation"]["backend"], report["recommendation"]["confirmed"]) == (
        "a",
        True,
    )


def test_a_baseline_that_breaks_a_limit_is_still_the_reference(fake_runs):
    run = fake_runs.run(wrong_on((), 2), wrong_on({1}, 0.1), panel=fake_runs.panel(60))
    caveats = " ".join(evalkit.make_report(run, max_p95=1).to_dict()["recommendation"]["caveats"])
    assert "about 140 items. No setup within the limits is confirmed." in caveats


def test_a_load_that_changes_the_baselines_labels_is_not_recommended(fake_runs):
    def swayed(asked):
        return wrong_on(range(12 * (asked.concurrency > 1)), 0.2)(asked)

    report = fake_runs.report(swayed, concurrency=[1, 4], panel=fake_runs.panel(60))
    assert report["recommendation"]["concurrency"] == 1


@pytest.mark.parametrize(("changed", "winner"), [(0, "b"), (2, "b"), (20, "a")])
@pytest.mark.parametrize("repeats", [1, 3])
def test_without_references_the_baselines_labels_are_kept(
    fake_runs, tmp_path, changed, winner, repeats
):
    (tmp_path / "rows.csv").write_text("text\n" + "\n".join(f"item {n}" for n in range(60)))
    panel = evalkit.freeze(tmp_path / "rows.csv", tmp_path / "p", text="text", schema=SCHEMA)
    report = fake_runs.report(
        wrong_on((), 0.2), wrong_on(range(changed), 0.1), panel=panel, repeats=repeats
    )
    assert report["recommendation"]["backend"] == winner
    assert report["recommendation"]["confirmed"] == (changed != 2)


def test_of_tied_loads_the_lightest_is_chosen(fake_runs):
    def saturated(asked):
        return answer(
            asked.reference, seconds={1: 0.2, 4: 0.2, 8: 0.39, 16: 0.775}[asked.concurrency]
        )

    choice = fake_runs.report(saturated, concurrency=[1, 4, 8, 16], panel=fake_runs.panel(48))[
        "recommendation"
    ]
    assert choice["concurrency"] == 4


def test_a_model_that_gives_everything_one_label_is_named(fake_runs):
    report = fake_runs.report(right, lambda _: "neutral", panel=fake_runs.panel(30))
    assert [finding["message"] for finding in findings(report, "one_label")] == [
        "b gives 100% of items the label neutral."
    ]


def test_python_has_each_labels_results_and_each_items_text(fake_runs):
    run = evalkit.load_run(fake_runs.run(wrong_on({0, 3}, 0.1)))
    labels = run.labels.set_index("label")
    assert labels.loc["positive", "recall"] == 0.5
    assert labels.loc["negative", "precision"] == pytest.approx(4 / 6)
    assert run.responses["item_text"][3] == "item 3 is here"


def test_labels_are_still_held_to_something_where_the_first_backend_failed(harness, tmp_path):
    (tmp_path / "rows.csv").write_text("text\n" + "\n".join(f"item {n}" for n in range(30)))
    panel = evalkit.freeze(tmp_path / "rows.csv", tmp_path / "p", text="text", schema=SCHEMA)
    quick = harness.simulator(label_seed=1, first_token_s=0.01)
    backends = {
        "gone": {"url": harness.mock(engine="vllm").url, "model": "gone"},
        "a": harness.simulator().backend,
        "b": quick.backend,
    }
    choice = harness.report(backends=backends, panel=panel, preflight=True)["recommendation"]
    assert (choice["backend"], choice["confirmed"]) == ("a", False)


def test_of_two_that_tie_at_one_load_the_more_accurate_is_chosen(fake_runs):
    report = fake_runs.report(
        wrong_on((), 0.2), wrong_on({1, 2, 3}, 0.195), panel=fake_runs.panel(48)
    )
    assert report["recommendation"]["backend"] == "a"
