"""Detect measured rates that are unreliable."""

from collections.abc import Iterator
from statistics import fmean, geometric_mean, median, pstdev

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.scoring.steady import slot_groups_of
from evalkit.analysis.words import load_of
from evalkit.text import counted, figure, percent

_DRIFT = 1.25
_NOISE_FACTOR = 1.05
_UNEVEN = 0.1
_BUSY_SHARE = 0.2


def rate_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield findings on a backend's unsteady or drifting rates, and on a busy machine."""
    conditions = backend.conditions.items()
    counts = {
        key: f"{figure(rates[0])} against {figure(rates[1])} requests/s at {load_of(key)}"
        for key, passes in conditions
        if (rates := disagreeing_rates(passes))
    }
    if counts:
        message = (
            "The rate by the timed items differs from a plain count of all answers: "
            f"{'; '.join(counts.values())}. The lower rate is given. A long queue's latencies may "
            "differ from those shown."
        )
        yield Finding.on(counts, "unsteady_rate", message)
    if partial := [key for key, passes in conditions if any(map(_left_slots_out, passes))]:
        clause = "a replica got no timed item, so it is not in the rate"
        yield Finding.at(partial, "unsteady_rate", clause)
    if brief := [
        key for key, passes in conditions if key not in counts and _too_short_to_settle(passes[0])
    ]:
        clause = (
            "the panel is smaller than the concurrency and its items take uneven times, so a pass "
            "may end before the server has settled"
        )
        yield Finding.at(brief, "unsteady_rate", clause)
    drifts = {
        key: f"from {figure(rates[0])} to {figure(rates[1])} requests/s at {load_of(key)}"
        for key, passes in conditions
        if (rates := _drift(passes))
    }
    if evidence := "; ".join(drifts.values()):
        message = f"The rate drifted between the first passes and the last: {evidence}."
        yield Finding.on(drifts, "drift", message)
    busy = [
        (scored.condition, cpu.other_work)
        for scored in backend.passes
        if (cpu := scored.facts.end.cpu) and cpu.other_work > _BUSY_SHARE > cpu.idle
    ]
    if busy:
        affected, shares = zip(*busy, strict=True)
        message = (
            f"In {counted(len(busy), 'pass')}, other programs took up to {percent(max(shares))} of "
            "this machine's cores, so the rate may be low."
        )
        yield Finding.on(affected, "machine_busy", message)


def disagreeing_rates(passes: list[ScoredPass]) -> tuple[float, float] | None:
    """Return the mean rates by slot time and by count, if the two disagree."""
    rates = (scored.steady_rate for scored in passes)
    both = [(rate.by_slot_time, rate.by_count) for rate in rates if rate and rate.by_count]
    # A count that is higher changes no figure, and now and then is so by luck.
    if any(by_count < timed for timed, by_count in both) or 2 * len(both) > len(passes):
        return geometric_mean(pair[0] for pair in both), geometric_mean(pair[1] for pair in both)
    return None


def _left_slots_out(scored: ScoredPass) -> bool:
    """Return whether a pass's rate leaves out a replica that had no scored request."""
    return bool(scored.steady_rate and scored.steady_rate.slots_left_out)


def _too_short_to_settle(scored: ScoredPass) -> bool:
    """Return whether a pass has fewer requests than slots, and their durations are uneven."""
    if not scored.steady or len(scored.responses) >= scored.condition.concurrency:
        return False
    groups = ([r.slot_s for r in sent] for sent in slot_groups_of(scored.responses).values())
    return any(pstdev(times) > _UNEVEN * fmean(times) for times in groups)


def _drift(passes: list[ScoredPass]) -> tuple[float, float] | None:
    """Return the rates of the first and last third of the passes, if they show a steady trend."""
    rates = [len(scored.responses) / scored.seconds for scored in passes if not scored.failing]
    if passes[0].condition.load.rate:  # its rate is the one that was offered
        return None
    if len(rates) < 2:
        return None
    third = max(len(rates) // 3, 1)
    early = median(rates[:third])
    late = median(rates[-third:])
    low, high = sorted((early, late))
    in_order = low / _NOISE_FACTOR <= median(rates[third:-third] or rates) <= high * _NOISE_FACTOR
    return (early, late) if in_order and high > _DRIFT * low else None
