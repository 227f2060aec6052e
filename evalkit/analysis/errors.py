"""What checked rows show of a model's errors: the wrong rows, and each label's true share."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec

from evalkit.analysis.statistics import Interval, group_by_key, label_scores, labels_in, wilson


class WrongRow(msgspec.Struct):
    """A row whose label is not the right one."""

    id: str
    text: str | None  # None for a row of a private queue
    reference: str
    label: str | None  # None where there is no valid answer


def by_commonest_confusion(rows: Iterable[WrongRow]) -> list[WrongRow]:
    """Group wrong rows by their right and their given label, the largest group first."""
    groups = group_by_key(((row.reference, row.label), row) for row in rows)
    return [row for group in sorted(groups.values(), key=len, reverse=True) for row in group]


class LabelShare(msgspec.Struct):
    """A label's share of a file: by the model, and corrected by the checked rows."""

    model: float
    corrected: float
    ci: Interval


def corrected_shares(
    given: Mapping[str | None, int],
    checked: Mapping[tuple[str, str | None], int],
    labels: Iterable[str],
    *,
    is_set: bool = False,
) -> dict[str, LabelShare]:
    """Estimate each label's true share, from random rows counted by their (right, given) labels.

    `given` counts the whole file. For each label, that is split into the rows that the model gave
    it and the rest. The label's true rate in each part gets Wilson's interval, and the two are
    combined by the parts' known sizes (MOVER; Zou and Donner 2008).
    """
    rows = sum(given.values())
    drawn = sum(checked.values())
    accuracy = sum(count for (right, said), count in checked.items() if right == said) / drawn
    with_label = Counter[str]()
    for answer, count in given.items():
        with_label.update(dict.fromkeys(labels_in(answer, is_set=is_set), count))
    scores = label_scores(checked, sets=is_set)
    shares = {}
    for label in dict.fromkeys([*with_label, *scores, *labels]):
        said = right = missed = 0
        if score := scores.get(label):
            said = score.answers
            right = round(said * (score.precision or 0))
            missed = score.references - right
        parts = [
            _part(with_label[label] / rows, right, said, with_label[label], accuracy),
            _part(
                1 - with_label[label] / rows,
                missed,
                drawn - said,
                rows - with_label[label],
                1 - accuracy,
            ),
        ]
        estimates, below, above = zip(*parts, strict=True)
        share = sum(estimates)
        interval = max(share - math.hypot(*below), 0.0), min(share + math.hypot(*above), 1.0)
        shares[label] = LabelShare(with_label[label] / rows, share, interval)
    return dict(sorted(shares.items(), key=lambda pair: -pair[1].corrected))


def _part(weight: float, hits: int, checked: int, rows: int, guess: float) -> tuple[float, ...]:
    """Return one part's contribution to a share, and how far its interval reaches down and up.

    A part with no checked row may have any rate, and `guess` stands in for it.
    """
    rate = hits / checked if checked else guess
    low, high = wilson(rate, checked) if checked else (0.0, 1.0)
    if checked == rows:
        low = high = rate
    return weight * rate, weight * (rate - low), weight * (high - rate)
