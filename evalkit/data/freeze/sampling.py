"""Set a quota for each label and stratum, and draw that many items from a pool.

The draw depends only on the seed and the rows.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from heapq import nsmallest
from typing import Literal

import msgspec

from evalkit.data.freeze.pool import Pool, Row
from evalkit.data.panel import Cell, Item
from evalkit.data.sources.table import MAX_PANEL_BYTES
from evalkit.errors import InputError
from evalkit.text import counted, listed, natural_order, one_line

Group = tuple[str, str]  # a label and a stratum; either may be empty

DEFAULT_SIZE = 200
# A default panel is as informative as up to this many random rows of its source.
DEFAULT_EFFECTIVE_SIZE = 150
SAMPLINGS = ("balanced", "proportional")
_MAX_PHRASES_SHOWN = 10

Size = int | Literal["all"] | None


def balanced_quotas(available: Mapping[Group, int], size: int, seed: int) -> dict[Group, int]:
    """Split `size` equally across labels, then across strata. A quota may exceed its rows."""
    labels = _sorted_labels(available)
    strata = sorted({stratum for _, stratum in available})
    given: Counter[str] = Counter()

    def balanced_capacity(label: str) -> int:
        counts = [available.get((label, stratum), 0) for stratum in strata]
        return sum(min(count, min(counts) + 1) for count in counts)

    quotas: dict[Group, int] = {}
    limits = {label: balanced_capacity(label) for label in labels}
    for label, share in _divide_evenly(size, limits, seed, {}).items():
        limits = {stratum: available.get((label, stratum), 0) for stratum in strata}
        # An odd item goes to the stratum that is behind, so that the strata come out even too.
        shares = _divide_evenly(share, limits, seed, given)
        given.update(shares)
        quotas |= {(label, stratum): count for stratum, count in shares.items()}
    return quotas


def nearly_balanced_quotas(
    available: Mapping[Group, int], size: int, seed: int
) -> dict[Group, int]:
    """Split `size` as equally as the rows allow, with large groups making up for small ones."""
    return _divide_by_label_then_stratum(_divide_evenly_within_limits, available, size, seed)


def proportional_quotas(available: Mapping[Group, int], size: int, seed: int) -> dict[Group, int]:
    """Split `size` in proportion to the rows of each label, then of each stratum within it."""
    return _divide_by_label_then_stratum(_divide_proportionally, available, size, seed)


def topped_up_quotas(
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


def _divide_by_label_then_stratum(
    divide: Callable[[int, dict[str, int], int], dict[str, int]],
    available: Mapping[Group, int],
    size: int,
    seed: int,
) -> dict[Group, int]:
    """Apply `divide` across labels, then across the strata within each label."""
    by_label: dict[str, dict[str, int]] = {label: {} for label in _sorted_labels(available)}
    for (label, stratum), count in available.items():
        by_label[label][stratum] = count
    totals = {label: sum(strata.values()) for label, strata in by_label.items()}
    return {
        (label, stratum): count
        for label, share in divide(size, totals, seed).items()
        for stratum, count in divide(share, by_label[label], seed).items()
    }


def _divide_evenly(
    total: int, limits: dict[str, int], seed: int, given: Mapping[str, int]
) -> dict[str, int]:
    """Split a total equally.

    The remainder goes first to names below their limit, then to those `given` least so far.
    """
    share, remainder = divmod(total, len(limits))

    def priority(name: str) -> tuple[bool, int, bytes]:
        return limits[name] <= share, given.get(name, 0), _tie_breaker(name, seed)

    shares = dict.fromkeys(limits, share)
    for name in sorted(limits, key=priority)[:remainder]:
        shares[name] += 1
    return shares


def _divide_evenly_within_limits(total: int, limits: dict[str, int], seed: int) -> dict[str, int]:
    """Split a total equally, giving no name more than its limit and the rest to the others."""
    shares: dict[str, int] = {}
    for name in sorted(limits, key=limits.__getitem__):
        if limits[name] > total // (len(limits) - len(shares)):
            rest = {other: limit for other, limit in limits.items() if other not in shares}
            return shares | _divide_evenly(total, rest, seed, {})
        shares[name] = limits[name]
        total -= limits[name]
    return shares


def _divide_proportionally(total: int, limits: dict[str, int], seed: int) -> dict[str, int]:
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


def draw(pool: Pool, size: Size, sampling: str | None, seed: int) -> tuple[list[Item], list[Cell]]:
    """Draw the items, and count the source's rows by label and stratum.

    Skipped rows, notes and warnings are recorded on the pool. With neither a size nor a sampling,
    common labels get further items after the balanced draw.
    """
    rank: Callable[[Row], bytes] = partial(_random_rank, b"%d:" % seed)
    if size == "all":
        usable = chosen = pool.rows
        _warn_of_repeated_texts(pool)
    else:
        usable = _complete_rows(pool)
        groups: dict[Group, list[Row]] = defaultdict(list)
        for row in _distinct_rows(usable, pool):
            groups[pool.group_of(row)].append(row)
        available = {group: len(rows) for group, rows in groups.items()}
        wanted = _choose_quotas(available, size, sampling or "balanced", seed, pool)
        if size is None and sampling is None:
            wanted = _top_up_common_labels(wanted, available, usable, pool)
        chosen = [row for group in wanted for row in nsmallest(wanted[group], groups[group], rank)]
        _warn_of_absent_labels(usable, chosen, pool)
    if sum(len(row.content) for row in chosen) > MAX_PANEL_BYTES:
        raise InputError(
            f"a panel holds at most {MAX_PANEL_BYTES // 10**6} MB of text: give a smaller --size"
        )
    ordered = sorted(
        chosen, key=lambda row: (rank(row), row.id, row.label, row.stratum, row.further_labels)
    )
    return _to_items(ordered, pool), _source_cells(usable, pool)


def _random_rank(salt: bytes, row: Row) -> bytes:
    """Return a row's pseudo-random sort key, which depends only on the salt and its content."""
    return hashlib.sha256(salt + row.content).digest()


def _warn_of_repeated_texts(pool: Pool) -> None:
    """Warn if several rows have the same text, and count the texts whose labels conflict."""
    labels = defaultdict(set)
    for row in pool.rows:
        labels[row.content].add(row.label)
    if repeats := len(pool.rows) - len(labels):
        conflicts = sum(len(given - {""}) > 1 for given in labels.values())
        pool.warnings.append(
            f"kept {counted(repeats, 'row')} whose text another row has "
            f"({counted(conflicts, 'text')} with conflicting labels); a server's cache may answer "
            "repeats faster, and a draw with --size leaves them out"
        )


def _complete_rows(pool: Pool) -> list[Row]:
    """Return the rows that have a label and a stratum, where the source has those at all."""
    rows = pool.rows
    for part in ("label", "stratum"):
        if any(getattr(row, part) for row in pool.rows):
            complete = [row for row in rows if getattr(row, part)]
            pool.skipped[f"no {part}"] += len(rows) - len(complete)
            rows = complete
    return rows


def _distinct_rows(rows: list[Row], pool: Pool) -> Iterable[Row]:
    """Keep one row for each text, with its commonest label. Drop a text whose labels tie."""
    distinct: dict[bytes, Row] = {}
    copies: dict[bytes, list[Row]] = {}
    for row in rows:
        if (first := distinct.setdefault(row.content, row)) is not row:
            copies.setdefault(row.content, [first]).append(row)
    for content, same in copies.items():
        (label, votes), *others = Counter(row.label for row in same).most_common()
        if others and others[0][1] == votes:
            pool.skipped["conflicting labels"] += len(same)
            del distinct[content]
            continue
        pool.skipped["conflicting labels"] += len(same) - votes
        pool.skipped["duplicate text"] += votes - 1
        agreeing = (row for row in same if row.label == label)
        distinct[content] = min(agreeing, key=lambda row: (row.id, row.stratum, row.further_labels))
    return distinct.values()


def _choose_quotas(
    available: dict[Group, int], size: int | None, sampling: str, seed: int, pool: Pool
) -> dict[Group, int]:
    """Return how many items to draw from each group, or raise if the rows are too few."""
    total = sum(available.values())
    skipped = ", ".join(f"{reason}: {count:,}" for reason, count in sorted((+pool.skipped).items()))
    supply = counted(total, "usable text")
    if skipped:
        supply += f" (rows skipped for {skipped})"
    if not total:
        raise InputError(f"the source has {supply}; --size all keeps every row")
    if size is None and total <= DEFAULT_SIZE:
        pool.notes.append(f"Took every usable text: the default size is {DEFAULT_SIZE}.")
        return available
    count = size or DEFAULT_SIZE
    if sampling == "proportional" or len(available) == 1:
        if count > total:
            raise InputError(
                f"--size {count} is {count - total:,} too many: the source has {supply}"
            )
        return proportional_quotas(available, count, seed)
    wanted = balanced_quotas(available, count, seed)
    short = [
        f"{_group_name(group)} is short by {quota - has:,} (has {has:,} of {quota:,})"
        for group, quota in wanted.items()
        if quota > (has := available.get(group, 0))
    ]
    if not short:
        return wanted
    shortfall = listed(short, _MAX_PHRASES_SHOWN)
    if size is not None:
        raise InputError(
            f"cannot draw {size:,} balanced items from {supply}: {shortfall}. Give a "
            "smaller --size, no --size (as even as the rows allow), or --sampling proportional"
        )
    pool.notes.append(f"The draw is as even as the rows allow: {shortfall}.")
    return nearly_balanced_quotas(available, count, seed)


def _top_up_common_labels(
    wanted: dict[Group, int], available: dict[Group, int], usable: list[Row], pool: Pool
) -> dict[Group, int]:
    """Add items of the common labels, so that the panel gives useful bounds on a skewed source."""
    raised = topped_up_quotas(
        wanted, available, Counter(map(pool.group_of, usable)), DEFAULT_EFFECTIVE_SIZE
    )
    if added := sum(raised.values()) - sum(wanted.values()):
        pool.notes.append(
            f"Added {counted(added, 'item')} of the commonest labels, so that the panel is worth "
            f"up to {DEFAULT_EFFECTIVE_SIZE} random rows of the source."
        )
    return raised


def _warn_of_absent_labels(usable: list[Row], chosen: list[Row], pool: Pool) -> None:
    """Warn of the source's labels that no chosen row has."""

    def labels(rows: list[Row]) -> set[str]:
        return set(pool.single_labels({row.label for row in rows}))

    if absent := labels(usable) - labels(chosen):
        names = [repr(one_line(label, 60)) for label in sorted(absent, key=natural_order)]
        pool.warnings.append(
            f"the panel has no item of {counted(len(names), 'label')}: "
            f"{listed(names, _MAX_PHRASES_SHOWN)}"
        )


def _group_name(group: Group) -> str:
    """Name a group for a message, as in "label 'spam' in stratum 'clear'"."""
    parts = zip(("label", "stratum"), group, strict=True)
    return " in ".join(f"{part} {one_line(name, 60)!r}" for part, name in parts if name)


def _to_items(rows: list[Row], pool: Pool) -> list[Item]:
    """Convert rows to panel items, adding a numeric suffix to an id that is repeated."""
    items = []
    seen: Counter[str] = Counter()
    for row in rows:
        id = row.id or hashlib.sha256(row.content).hexdigest()[:12]
        seen[id] += 1
        texts = dict(zip(pool.fields, msgspec.json.decode(row.content), strict=True))
        unique = id if seen[id] == 1 else f"{id}-{seen[id]}"
        more = {
            column.name: label
            for column, label in zip(pool.columns[1:], row.further_labels, strict=True)
            if label
        }
        items.append(
            Item(unique, texts, row.label or None, row.stratum or None, more or msgspec.UNSET)
        )
    return items


def _source_cells(rows: list[Row], pool: Pool) -> list[Cell]:
    """Count the rows in each combination of label and stratum, in natural order."""
    counts = Counter(map(pool.group_of, rows))
    groups = sorted(counts, key=lambda group: tuple(map(natural_order, group)))
    return [
        Cell(label or None, stratum or None, counts[label, stratum]) for label, stratum in groups
    ]
