"""Labels against the baseline's, and against the references."""

from pytest import approx

from tests.support.helpers import LABELS, labelled, number_of


def test_agreement_joins_by_id_and_a_failed_item_is_missing(lab):
    async def batched(call):
        number = number_of(call)
        if number == 7:
            return call.refuse(500)
        label = "negative" if number in (3, 40) else "positive"
        return await call.answer(labelled(label), wait=0.1 + number % 7 / 50)

    report = lab.report(
        lab.mock(), lab.mock(batched), panel=lab.panel(60), concurrency=8, repeats=2
    )
    steady, flipping = report["conditions"]
    assert flipping["agreement"] == {"same": 57, "different": 2, "missing": 1, "kappa": 0}
    assert steady["repeat_agreement"]["same"] == 60
    assert [flip["id"] for flip in report["flips"]] == ["i003", "i040"]


def test_accuracy_counts_every_attempt_and_is_given_by_stratum(lab):
    async def script(call):
        number = number_of(call)
        await call.answer(
            "no" if number == 0 else labelled(LABELS[number % 3 if number < 9 else 0])
        )

    condition = lab.condition(lab.mock(script))
    assert condition["accuracy"] == 9 / 12
    assert condition["macro_f1"] == approx((6 / 9 + 6 / 7 + 6 / 7) / 3)
    assert [one["accuracy"] for one in condition["strata"].values()] == approx([4 / 6, 5 / 6])
    assert condition["confusion"]["positive"] == {"(no valid answer)": 1, "positive": 3}
