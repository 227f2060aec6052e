"""Quotas: how many items to draw from each combination of label and stratum."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping

from evalkit.data.freeze.spelling import natural_order

Group = tuple[str, str]  # a label and a stratum; either may be empty


def balanced(available: Mapping[Group, int], size: int, seed: int) -> dict[Group, int]:
    """Split `size` equally across labels, then across strata. A quota may exceed its rows."""
    labels = _sorted_labels(available)
    strata = sorted({stratum for _, stratum in available})
    given: Counter[str] = Counter()

    def most_it_can_give(label: str) -> int:
        counts = [available.get((label, stratum), 0) for stratum in strata]
        return sum(min(count, min(counts) + 1) for count in counts)

    quotas: dict[Group, int] = {}
    limits = {label: most_it_can_give(label) for label in labels}
    for label, share in _evenly(size, limits, lambda name: (0, _tie_breaker(name, seed))).items():
        limits = {stratum: available.get((label, stratum), 0) for stratum in strata}
        # An odd item goes to the stratum that is behind, so that the strata come out even too.
        shares = _evenly(share, limits, lambda name: (given[name], _tie_breaker(name, seed)))
        given.update(shares)
        quotas |= {(label, stratum): count for stratum, count in shares.items()}
    return quotas


def nearly_balanced(available: Mapping[Group, int], size: int, seed: int) -> dict[Group, int]:
    """Split `size` as equally as the rows allow, with large groups making up for small ones."""
    return _in_two_steps(
        available, size, lambda total, limits: _evenly_within_limits(total, limits, seed)
    )


def proportional(available: Mapping[Group, int], size: int, seed: int) -> dict[Group, int]:
    """Split `size` in proportion to the rows of each label, then of each stratum within it."""
    return _in_two_steps(
        available, size, lambda total, limits: _proportionally(total, limits, seed)
    )


def topped_up(
    quotas: Mapping[Group, int],
    available: Mapping[Group, int],
    source_rows: Mapping[Group, int],
    size: int,
) -> dict[Group, int]:
    """Raise each quota to the group's share of `size` random rows, as far as its rows allow."""
    total = sum(source_rows.values())
    raised = dict(quotas)
    if max(source_rows.values()) - min(source_rows.values()) <= 1:
        return raised  # a balanced draw already has the mix of an even source
    for group, limit in available.items():
        if size * source_rows[group] > total:
            share = min(math.ceil(size * source_rows[group] / total), limit)
            raised[group] = max(raised.get(group, 0), share)
    return raised


def _in_two_steps(
    available: Mapping[Group, int],
    size: int,
    divide: Callable[[int, dict[str, int]], dict[str, int]],
) -> dict[Group, int]:
    """Apply `divide` across labels, then across the strata within each label."""
    by_label: dict[str, dict[str, int]] = {label: {} for label in _sorted_labels(available)}
    for (label, stratum), count in available.items():
        by_label[label][stratum] = count
    totals = {label: sum(strata.values()) for label, strata in by_label.items()}
    return {
        (label, stratum): count
        for label, share in divide(size, totals).items()
        for stratum, count in divide(share, by_label[label]).items()
    }


def _evenly(
    total: int, limits: dict[str, int], priority: Callable[[str], tuple[int, bytes]]
) -> dict[str, int]:
    """Split a total equally. The remainder goes first to names with room, then by priority."""
    share, remainder = divmod(total, len(limits))
    rounded_up = set(
        sorted(limits, key=lambda name: (limits[name] <= share, priority(name)))[:remainder]
    )
    return {name: share + 1 if name in rounded_up else share for name in limits}


def _evenly_within_limits(total: int, limits: dict[str, int], seed: int) -> dict[str, int]:
    """Split a total equally, giving no name more than its limit and the rest to the others."""
    shares: dict[str, int] = {}
    for name in sorted(limits, key=limits.__getitem__):
        if limits[name] > total // (len(limits) - len(shares)):
            rest = {other: limit for other, limit in limits.items() if other not in shares}
            return shares | _evenly(total, rest, lambda name: (0, _tie_breaker(name, seed)))
        shares[name] = limits[name]
        total -= limits[name]
    return shares


def _proportionally(total: int, limits: dict[str, int], seed: int) -> dict[str, int]:
    """Split a total in proportion to the limits, by the largest-remainder method."""
    whole = sum(limits.values())
    shares = {name: total * limit // whole for name, limit in limits.items()}
    ranked = sorted(
        limits, key=lambda name: (-(total * limits[name] % whole), _tie_breaker(name, seed))
    )
    for name in ranked[: total - sum(shares.values())]:
        shares[name] += 1
    return shares


def _sorted_labels(available: Mapping[Group, int]) -> list[str]:
    return sorted({label for label, _ in available}, key=natural_order)


def _tie_breaker(name: str, seed: int) -> bytes:
    """Return a sort key that orders names pseudo-randomly, depending on the seed."""
    return hashlib.sha256(f"{seed}:{name}".encode()).digest()
