"""Labels against the baseline's, and against the references."""

from pytest import approx

from tests.support.stored import answer, failure


def test_agreement_joins_by_id_and_a_failed_item_is_missing(fake_runs):
    def batched(asked):
        if asked.number == 7:
            return failure()
        return "negative" if asked.number in (3, 40) else "positive"

    report = fake_runs.report(
        lambda _: "positive", batched, panel=fake_runs.panel(60), concurrency=8, repeats=2
    )
    steady, flipping = report["conditions"]
    assert flipping["agreement"] == {"same": 57, "different": 2, "missing": 1, "kappa": 0}
    assert steady["repeat_agreement"]["same"] == 60
    assert [flip["id"] for flip in report["flips"]] == ["i003", "i040"]


def test_accuracy_counts_every_attempt_and_is_given_by_stratum(fake_runs):
    def script(asked):
        if asked.number == 0:
            return answer(text="no")
        return asked.reference if asked.number < 9 else "positive"

    condition = fake_runs.condition(script)
    assert condition["accuracy"] == 9 / 12
    assert condition["macro_f1"] == approx((6 / 9 + 6 / 7 + 6 / 7) / 3)
    assert [stratum["accuracy"] for stratum in condition["strata"].values()] == approx(
        [4 / 6, 5 / 6]
    )
    assert condition["confusion"]["positive"] == {"(no valid answer)": 1, "positive": 3}


def test_a_change_in_accuracy_is_of_the_items_that_both_sides_saw(fake_runs):
    def limited(asked):
        return failure(status=429) if asked.number < 6 else asked.reference

    def wrong_on_three(asked):
        return "neutral" if asked.number in (6, 7, 9) else asked.reference

    rival = fake_runs.report(limited, wrong_on_three)["conditions"][1]
    assert rival["fields"]["label"]["accuracy_change"] == -3 / 6
