"""The data model of a recommendation."""

import msgspec

from evalkit.analysis.comparison.words import items_needed
from evalkit.analysis.decide.decision import LACKS_A_FIELD, Decision, SetupResult
from evalkit.analysis.figures.model import ClassificationFigures, Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.stats.intervals import Interval, Ratio


class RacedSetup(SetupResult, kw_only=True):
    """A condition of a race, with all of its figures."""

    figures: ClassificationFigures
    behind: Ratio | None = None  # the recommended condition's rate over this one's

    @property
    def why_not(self) -> str:
        """What rules it out, and how many items would decide where the panel cannot."""
        clauses = [violation.reason for violation in self.violations]
        is_whole = all(violation.verdict != LACKS_A_FIELD for violation in self.violations)
        if self.labels and self.labels.rows_needed and is_whole:
            clauses.append(f"{items_needed(self.labels)} would decide")
        return "; ".join(clauses)


class Leaders(msgspec.Struct, frozen=True):
    """The fastest conditions of one decode variant, overall and for a single user."""

    best: Figures
    single_user: Figures | None


class Forecast(msgspec.Struct, kw_only=True):
    """The estimated time and cost of labelling a queue of `items` rows."""

    items: int
    pass_rates: dict[int, float] = {}  # by round, in the source's mix
    withheld: bool = False  # serving could not be told from waiting
    weighted: bool = False
    unlike_the_panel: float = 0.0  # the share of the source's rows that no item stands for
    hours: float | None = None
    hours_ci: Interval | None = None
    cost: float | None = None
    cost_ci: Interval | None = None


class Recommendation(msgspec.Struct, kw_only=True):
    """The recommended condition, with the alternatives that it was chosen over."""

    best: Figures
    decision: Decision
    fastest_confirmed: Figures | None = None
    baseline: Figures | None = None
    ruled_out: list[RacedSetup] = []  # those that are faster
    runner_up: RacedSetup | None = None
    single_user: Figures | None = None
    leaders: list[Leaders] = []
    doubts: list[str] = []  # the codes of findings that make its speed less than it seems
    about_labels: list[Finding] = []
    close_rivals: int = 0  # setups that are not shown to be slower
    surely_holding: Figures | None = None  # the highest arrival rate that is shown to
    still_growing: bool = False
    forecast: Forecast | None = None
    baseline_forecast: Forecast | None = None
    by_forecast: bool = False  # it was chosen for the source's mix, not for the panel's
