"""Say early what a tune's budget will cover, and whether tuning can repay itself."""

from collections.abc import Iterator, Mapping

from evalkit.store.tuning import TuneFacts
from evalkit.text import duration

# About how many requests each part takes, where nothing goes wrong.
_FOR_A_SHAPE = 24
_FOR_THE_PANEL = 24
_FOR_THE_LOAD = 100
_ROWS_A_TOLERANCE = 5


def outlook(
    latencies_s: Mapping[str, float], other_backends: int, left_s: float, facts: TuneFacts
) -> Iterator[str]:
    """Yield the estimate, from each shape's time for one row alone. The baseline's comes first."""
    baseline_s = next(iter(latencies_s.values()))
    quickest_s = min(latencies_s.values())
    shapes_s = _FOR_A_SHAPE * sum(latencies_s.values())
    search_s = _FOR_THE_LOAD * quickest_s
    confirming_s = _rows_compared(facts) * (baseline_s + quickest_s)
    whole_s = shapes_s + search_s + confirming_s
    parts = (
        f"the shorter answers ({duration(shapes_s)}), the search for a concurrency "
        f"({duration(search_s)}) "
        "and a "
        f"confirmation ({duration(confirming_s)})"
    )
    if whole_s <= left_s:
        more = "; other backends and settings get the rest" if other_backends else ""
        yield f"By the first few answers, the budget should cover {parts}{more}."
    else:
        yield (
            f"By the first few answers, the budget may not cover {parts}. It does if the server "
            f"is {whole_s / max(left_s, 1):.1f} times as fast with many requests; if not, add "
            "--resume later."
        )
    yield from _if_too_short(facts, baseline_s, whole_s, 0 if other_backends else quickest_s)


def outlook_by_the_baseline(baseline_s: float, left_s: float, facts: TuneFacts) -> Iterator[str]:
    """Yield the estimate while only the baseline's time for one row is known."""
    own_s = (_FOR_A_SHAPE + _rows_compared(facts)) * baseline_s
    yield (
        f"By the first few answers, the baseline alone needs {duration(own_s)} for a tune, and "
        f"the budget has {duration(max(left_s, 0))} left. The other shapes are not timed yet."
    )
    yield from _if_too_short(facts, baseline_s, own_s, 0)


def _rows_compared(facts: TuneFacts) -> float:
    """Return about how many rows each side answers in a confirmation."""
    return _FOR_THE_PANEL + _ROWS_A_TOLERANCE / facts.aim.tolerance


def _if_too_short(
    facts: TuneFacts, baseline_s: float, tuning_s: float, tuned_s: float
) -> Iterator[str]:
    """Yield a warning if the baseline would finish the queue before a tune and its winner."""
    rows = facts.queue_rows or 0
    if rows and rows * baseline_s < tuning_s + rows * tuned_s:
        yield (
            f"Tuning is unlikely to save time: the baseline would label your {rows:,} rows in "
            f"{duration(rows * baseline_s)} or less. To do that, run `evalkit label` instead."
        )
