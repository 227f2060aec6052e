"""Phrases that several reports share, for conditions, loads, intervals and comparisons."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from evalkit.analysis.compare import Comparison
from evalkit.analysis.lost_labels import MIN_LOST_ROWS, LostLabel
from evalkit.analysis.statistics import Interval, group_by_key
from evalkit.store.race import Condition
from evalkit.text import counted, duration, figure, listed, one_line, percent

IN_YOUR_CURRENCY = "in the currency of your prices"
IN_THE_SOURCES_MIX = "when weighted to your file's mix of labels"
EXAMPLE_QUEUE = 10_000  # items, where the size of the queue is not known

_MAX_LABEL_CHARS = 60
_MAX_LOST_LABELS_NAMED = 3
_MAX_UNCHECKED_LABELS_NAMED = 6


def interval(bounds: Interval | None, shown: Callable[[float], str] = figure) -> str:
    """Return " (95% interval LOW to HIGH)", or nothing if there is no interval."""
    if not bounds:
        return ""
    return f" (95% interval {shown(bounds[0])} to {shown(bounds[1])})"


def time_against(seconds: float, baseline_s: float | None) -> str:
    """Format a duration, with the baseline's where that is known and reads differently."""
    now = duration(seconds)
    if baseline_s and duration(baseline_s) != now:
        return f"{now}, against {duration(baseline_s)} with the baseline"
    return now


def short_name(condition: Condition) -> str:
    """Return a condition's short name, such as "vllm c8"."""
    return f"{condition.setup} {condition.load.short}"


def distinct_name(condition: Condition, among: Iterable[Condition]) -> str:
    """Name a condition by its setup, and by its load too if another has the same setup."""
    if any(other != condition and other.setup == condition.setup for other in among):
        return f"{condition.setup} at {condition.load.size:g}"
    return str(condition.setup)


def _variant_suffix(condition: Condition) -> str:
    """Return the part of a setup's name that follows its backend's. The default has none."""
    return str(condition.setup).removeprefix(condition.backend)


def load_of(condition: Condition) -> str:
    """Name a condition's load, with its variant unless that is the default."""
    return f"{condition.load}{_variant_suffix(condition)}"


def list_loads(conditions: Iterable[Condition]) -> str:
    """List the loads of some conditions, by variant."""
    by_variant = group_by_key((_variant_suffix(each), str(each.load)) for each in conditions)
    return listed([join_loads(names) + variant for variant, names in by_variant.items()])


def join_loads(names: Iterable[str]) -> str:
    """Join the names of loads, saying "concurrency" only once: "concurrency 1, 4, 16"."""
    first, *others = names
    return ", ".join([first, *(name.removeprefix("concurrency ") for name in others)])


def from_to(low: str, high: str) -> str:
    """Return "LOW to HIGH", or a single value where both read the same."""
    return low if low == high else f"{low} to {high}"


def no_longer_gives(paths: Sequence[str]) -> list[str]:
    """Return a sentence on the parts of the answer that a setup omits, if any."""
    if not paths:
        return []
    return [f"Its answers have no {listed(paths)}."]


def lost_labels(labels: Sequence[LostLabel]) -> str:
    """Return a clause that names the lost labels, with their counts."""
    named = []
    for lost in labels:
        name = one_line(lost.label, _MAX_LABEL_CHARS)
        named.append(f"{name} ({lost.lost:,} of its {lost.items:,} items get another)")
    noun = "labels" if len(labels) > 1 else "label"
    return f"it loses the {noun} {listed(named, _MAX_LOST_LABELS_NAMED)}"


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
    phrase = f"about {counted(labels.rows_needed or 0, 'item')}"
    if labels.is_worth_fewer_rows:
        phrase += " in your file's own mix of labels (freeze --sampling proportional)"
    return phrase


def not_checked(unchecked_labels: Sequence[str], failed: int, reference: str) -> Iterator[str]:
    """Yield sentences on the labels and the items that a comparison could not check."""
    if unchecked_labels:
        names = [one_line(label, _MAX_LABEL_CHARS) for label in unchecked_labels]
        yield (
            f"These labels have under {MIN_LOST_ROWS} items, too few to check one by one: "
            f"{listed(names, _MAX_UNCHECKED_LABELS_NAMED)}."
        )
    if failed:
        yield f"Not compared: {counted(failed, 'item')} to which {reference} gave no valid answer."
