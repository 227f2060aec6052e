"""A comparison of labels in words, for a race, a gate or a tune."""

from collections.abc import Iterator, Sequence

from evalkit.analysis.comparison.compare import Comparison
from evalkit.analysis.comparison.lost_labels import FEWEST_LOST_ROWS, LostLabel
from evalkit.text import counted, listed, one_line, percent

_LONGEST_LABEL = 60
_LOST_NAMED = 3
_UNCHECKED_NAMED = 6


def lost_labels(labels: Sequence[LostLabel]) -> str:
    """Return a clause that names the lost labels, with their counts."""
    named = [
        f"{one_line(lost.label, _LONGEST_LABEL)} ({lost.lost:,} of its {lost.items:,} items get "
        "another)"
        for lost in labels
    ]
    return f"it loses the label{'s' if len(labels) > 1 else ''} {listed(named, _LOST_NAMED)}"


def noise_allowed_for(found: Comparison | None) -> Iterator[str]:
    """Yield the raw disagreement and the noise behind a bound, if it allows for any noise."""
    if not found or not found.reference_noise or found.disagreement is None:
        return
    yield (
        f"Before allowing for noise, {percent(found.disagreement)} differ, and the baseline "
        f"differs from itself on {percent(found.reference_noise)}."
    )
    if found.is_a_shift:
        yield f"Noise does not excuse a shift of {percent(found.shift or 0)} in label shares."


def items_needed(labels: Comparison) -> str:
    """Return a noun phrase for the panel that would decide an undecided comparison."""
    mix = (
        " in your file's own mix of labels (freeze --sampling proportional)"
        if labels.is_worth_fewer_rows
        else ""
    )
    return f"about {counted(labels.rows_needed or 0, 'item')}{mix}"


def not_checked(unchecked_labels: Sequence[str], failed: int, reference: str) -> Iterator[str]:
    """Yield sentences on the labels and the items that a comparison says nothing of."""
    if unchecked_labels:
        names = [one_line(label, _LONGEST_LABEL) for label in unchecked_labels]
        yield (
            f"These labels have under {FEWEST_LOST_ROWS} items, too few to check one by one: "
            f"{listed(names, _UNCHECKED_NAMED)}."
        )
    if failed:
        yield f"Not compared: {counted(failed, 'item')} to which {reference} gave no valid answer."
