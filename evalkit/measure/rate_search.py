"""`--rate auto`: the highest rate that holds, by bisection. The passes then confirm it afresh."""

from evalkit import clock
from evalkit.analysis.scoring.arrivals import backlog_grew, from_due
from evalkit.measure.search import Attempt, Scouted, search
from evalkit.record.conditions import Load
from evalkit.record.manifest import RateStep, SearchFacts
from evalkit.record.race import Race
from evalkit.task.variant import Variant

_CEILING_BUDGET = 0.25
_FIRST_TRY, _LOWEST_TRY = 0.75, 0.1  # of the closed loop's rate
_WITHIN = 1.05
_LIKELY_STEPS = 5
_FEWEST_REQUESTS, _MOST_REQUESTS = 60, 3000  # 95% takes 59 to show
# Lower rates are raced too, as the one that was found holds only about half of the time.
_LADDER = (0.8, 0.92, 1.0)


async def search_rates(
    race: Race, variant: Variant, attempt: Attempt
) -> tuple[SearchFacts, list[float]]:
    """Also returns the rates worth measuring."""
    ends_at = clock.now() + race.auto_seconds
    closed, _ = await search(_CEILING_BUDGET * race.auto_seconds, attempt)
    if not (ceiling := max(step.answers_per_s for step in closed.steps)):
        return closed, [1.0]  # its passes will show why nothing is answered
    low, high, rate = 0.0, _WITHIN * ceiling, _rounded(_FIRST_TRY * ceiling)
    steps: list[RateStep] = []
    stopped_by = None
    while not stopped_by:
        affordable = rate * (ends_at - clock.now()) / max(_LIKELY_STEPS - len(steps), 1) / 1.25
        requests = int(min(max(affordable, _FEWEST_REQUESTS), _MOST_REQUESTS))
        scouted = await attempt(Load(0, rate), requests)
        share = _on_time(scouted, variant, race) / requests
        steps.append(RateStep(arrival_rate=rate, requests=requests, on_time_share=share))
        holds = share >= race.on_time and not backlog_grew(
            [*map(from_due, scouted.own)], scouted.padding
        )
        low, high = (rate, high) if holds else (low, rate)
        rate = _rounded((low + high) / 2)
        if high <= _WITHIN * low:
            stopped_by = "it was found to within 5%"
        elif rate < _LOWEST_TRY * ceiling and not low:
            stopped_by = "no rate holds"
        elif clock.now() >= ends_at:
            stopped_by = "the time budget was spent"
    rates = sorted({_rounded(share * rate) for share in _LADDER}) if low else [rate]
    return SearchFacts(steps=closed.steps, rate_steps=steps, stopped_by=stopped_by), rates


def _on_time(scouted: Scouted, variant: Variant, race: Race) -> int:
    return sum(
        from_due(one).latency_s <= (race.deadline or 0) and variant.read(one)[0].outcome == "valid"
        for one in scouted.own
    )


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
