"""The figures of a condition under arrivals: what was on time, and whether its rate holds."""

from collections.abc import Sequence

from evalkit.analysis.figures.model import ClassificationFigures
from evalkit.analysis.figures.shared import quantile
from evalkit.analysis.scoring.arrivals import backlog_grew, was_cut
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.shares import share_over_passes
from evalkit.record.race import Race


def add_arrivals(figures: ClassificationFigures, passes: Sequence[ScoredPass], race: Race) -> None:
    figures.rate_basis = "arrivals"
    grew = sum(backlog_grew(one.responses, one.padding) for one in passes)
    figures.backlog_grew = 2 * grew > len(passes) or any(was_cut(one.responses) for one in passes)
    lateness = [r.late_s for one in passes for r in one.responses if r.failure != "unsent"]
    figures.lateness_p95_s, figures.lateness_max_s = quantile(lateness, 0.95), max(lateness)
    if deadline_s := race.deadline:
        on_time = [
            sum(
                result.reading.outcome == "valid" and result.timed.latency_s <= deadline_s
                for result in one.results
            )
            for one in passes
        ]
        due = len(passes[0].results)
        figures.deadline_s, figures.on_time_target = deadline_s, race.on_time
        figures.on_time_share = sum(on_time) / (due * len(passes))
        low, high = figures.on_time_share_ci = share_over_passes(on_time, due)
        # One pass says nothing of how much the next would differ.
        is_shown = low >= race.on_time and (len(passes) > 1 or figures.on_time_share == 1)
        figures.holds = False if high < race.on_time else is_shown or None
    if figures.backlog_grew:
        figures.holds = False
