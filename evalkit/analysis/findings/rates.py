"""Findings that a rate is less than it seems."""

from collections.abc import Iterator
from statistics import fmean, geometric_mean, median, pstdev

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.scoring.steady import slot_groups_of

_DRIFT = 1.25
_WOBBLE = 1.05
_UNEVEN = 0.1
_CROWDED = 0.2


class CountDisagrees(Finding, frozen=True, kw_only=True):
    code: str = "unsteady_rate"
    rates: list[tuple[float, float]]  # for each condition: by slot time, and by the count


class SlotsLeftOut(Finding, frozen=True, kw_only=True):
    code: str = "unsteady_rate"


class OneWave(Finding, frozen=True, kw_only=True):
    code: str = "unsteady_rate"


class Drift(Finding, frozen=True, kw_only=True):
    code: str = "drift"
    rates: list[tuple[float, float]]  # for each condition: early, and late


class MachineBusy(Finding, frozen=True, kw_only=True):
    code: str = "machine_busy"
    other_work: float  # the most, as a share of the cores
    passes: int


def rate_findings(backend: ScoredBackend) -> Iterator[Finding]:
    name, conditions = backend.name, backend.conditions.items()
    if counts := {key: rates for key, own in conditions if (rates := _disagreement(own))}:
        yield CountDisagrees(backend=name, conditions=[*counts], rates=[*counts.values()])
    if partial := [key for key, own in conditions if any(map(_left_slots_out, own))]:
        yield SlotsLeftOut(backend=name, conditions=partial)
    if brief := [key for key, own in conditions if key not in counts and _one_wave(own[0])]:
        yield OneWave(backend=name, conditions=brief)
    if drifts := {key: rates for key, own in conditions if (rates := _drift(own))}:
        yield Drift(backend=name, conditions=[*drifts], rates=[*drifts.values()])
    if busy := [(one.condition, share) for one in backend.passes if (share := _crowding(one))]:
        crowded = list(dict.fromkeys(condition for condition, _ in busy))
        most = max(share for _, share in busy)
        yield MachineBusy(backend=name, conditions=crowded, other_work=most, passes=len(busy))


def _crowding(one: ScoredPass) -> float | None:
    cpu = one.facts.end.cpu
    return cpu.other_work if cpu and cpu.other_work > _CROWDED > cpu.idle else None


def _disagreement(passes: list[ScoredPass]) -> tuple[float, float] | None:
    rates = (one.steady_rate for one in passes)
    both = [(rate.by_slot_time, rate.by_count) for rate in rates if rate and rate.by_count]
    # A count that is higher changes no figure, and now and then is so by luck.
    if any(counted < timed for timed, counted in both) or 2 * len(both) > len(passes):
        return geometric_mean(one[0] for one in both), geometric_mean(one[1] for one in both)
    return None


def _left_slots_out(one: ScoredPass) -> bool:
    return bool(one.steady_rate and one.steady_rate.slots_left_out)


def _one_wave(one: ScoredPass) -> bool:
    """Items of uneven length take several turns of each slot to settle into a steady state."""
    if not one.steady or len(one.responses) >= one.condition.concurrency:
        return False
    groups = ([r.slot_s for r in sent] for sent in slot_groups_of(one.responses).values())
    return any(pstdev(times) > _UNEVEN * fmean(times) for times in groups)


def _drift(passes: list[ScoredPass]) -> tuple[float, float] | None:
    """The first third of the passes against the last, where those between lie between."""
    rates = [len(one.responses) / one.seconds for one in passes if not one.failing]
    if passes[0].condition.load.rate:  # its rate is the one that was offered
        return None
    if len(rates) < 2:
        return None
    third = max(len(rates) // 3, 1)
    early, late = median(rates[:third]), median(rates[-third:])
    low, high = sorted((early, late))
    in_order = low / _WOBBLE <= median(rates[third:-third] or rates) <= high * _WOBBLE
    return (early, late) if in_order and high > _DRIFT * low else None
