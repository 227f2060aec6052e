"""The standard metrics and intervals match scikit-learn's and scipy's on seeded random input."""

import math
import random
from collections import Counter

import pytest
from pytest import approx
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from evalkit.analysis.metrics import NO_LABEL, confusion_of
from evalkit.analysis.statistics import (
    accuracy,
    agreement_between,
    clopper_pearson_lower,
    clopper_pearson_upper,
    label_scores,
    wilson,
)
from evalkit.task.answers import set_text
from tests.support.tables import table as labels_table

LABELS = list("abcdef")


@pytest.fixture(params=range(25))
def generator(request):
    return random.Random(request.param)


def draw_labels(generator):
    """Return references and answers. Some answers are invalid, and some labels are on one side."""
    references = generator.choices(LABELS[: generator.randint(1, 5)], k=generator.randint(5, 80))
    skill, wrong = generator.random(), [None, *generator.sample(LABELS, 2)]
    answers = [
        truth if generator.random() < skill else generator.choice(wrong) for truth in references
    ]
    return references, answers


def with_invalid_named(answers):
    return [NO_LABEL if answer is None else answer for answer in answers]


def assert_same_scores(scores, references, answers, labels):
    expected = metrics.precision_recall_fscore_support(
        references, answers, labels=labels, zero_division=math.nan
    )
    for score, *row in zip(scores.values(), *expected, strict=True):
        found = [score.precision, score.recall, score.f1, score.references]
        assert found == approx([None if math.isnan(value) else value for value in row])


@pytest.mark.filterwarnings("ignore:::sklearn")  # that kappa is undefined for a single label
def test_kappa_matches_scikit_learn(generator):
    references, answers = draw_labels(generator)
    valid = [pair for pair in zip(references, answers, strict=True) if None not in pair]
    expected = metrics.cohen_kappa_score(*zip(*valid, strict=True))
    assert agreement_between(references, answers).kappa == approx(
        None if math.isnan(expected) else expected
    )


def test_accuracy_precision_recall_and_f1_match_scikit_learn(generator):
    references, answers = draw_labels(generator)
    table, named = Counter(zip(references, answers, strict=True)), with_invalid_named(answers)
    assert_same_scores(
        label_scores(table), references, named, sorted({*references, *answers} - {None})
    )
    macro_f1 = metrics.f1_score(references, named, labels=sorted(set(references)), average="macro")
    assert accuracy(table).macro_f1 == approx(macro_f1)
    assert accuracy(table).accuracy == approx(metrics.accuracy_score(references, named))


def test_scores_of_label_sets_match_scikit_learn(generator):
    sides = [[generator.sample(LABELS, generator.randint(0, 3)) for _ in range(30)] for _ in "ab"]
    table = Counter(zip(*(map(set_text, side) for side in sides), strict=True))
    binarizer = MultiLabelBinarizer().fit(sides[0] + sides[1])
    assert_same_scores(label_scores(table, sets=True), *map(binarizer.transform, sides), None)


def test_the_confusion_matrix_matches_scikit_learn(generator):
    references, answers = draw_labels(generator)
    labels = [*LABELS, NO_LABEL]
    expected = metrics.confusion_matrix(references, with_invalid_named(answers), labels=labels)
    found = confusion_of(labels_table(answers, truth=references).columns[0])
    matrix = [[found.get(truth, {}).get(answer, 0) for answer in labels] for truth in labels]
    assert matrix == expected.tolist()


def test_intervals_of_a_share_match_scipy(generator):
    items, alpha = round(10 ** generator.uniform(0, 4)), generator.uniform(0.001, 0.1)
    for count in (0, generator.randint(0, items), items):
        test = binomtest(count, items)
        assert wilson(count / items, items) == approx(tuple(test.proportion_ci(method="wilson")))
        bounds = (
            clopper_pearson_lower(count, items, alpha),
            clopper_pearson_upper(count, items, alpha),
        )
        assert bounds == approx(tuple(test.proportion_ci(1 - 2 * alpha, method="exact")))
