"""The data model of a recommendation. Its wording is in `report.words`."""

from typing import Literal

import msgspec

from evalkit.analysis.comparison.compare import Comparison
from evalkit.analysis.decide.decision import ConfirmedBy, Decision
from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.stats.intervals import Interval, Ratio
from evalkit.store.conditions import Condition


class Violation(msgspec.Struct, frozen=True):
    """A limit that a condition breaks, or is not shown to meet."""

    kind: Literal[
        "validity",
        "unanswered",
        "agreement",
        "p95",
        "gpu_memory",
        "replayed",
        "accuracy",
        "less_accurate",
        "changed",
        "lost_label",
        "not_compared",
        "lacks",
        "late",
        "backlog",
    ]
    value: float | None  # None where it was not measured
    limit: float
    field: str | None = None  # where there are several
    against: Condition | None = None


class AssessedCondition(msgspec.Struct, frozen=True):
    """A condition's figures, with its violations and its comparison with the reference."""

    figures: Figures
    violations: list[Violation]  # any one rules it out
    # Without a violation, it is provisional unless something confirms it.
    confirmed_by: ConfirmedBy | None = None
    labels: Comparison | None = None  # None for the reference, or if it broke another limit first
    accuracy: Comparison | None = None
    winner_ratio: Ratio | None = None  # the recommended condition's, where it has none


class RunnerUp(msgspec.Struct, frozen=True):
    """An eligible condition that was not recommended, and how far behind it is."""

    figures: Figures
    ratio: Ratio  # of the recommended condition over this one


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
    setups: list[AssessedCondition] = []  # each at its best load, and the baseline; fastest first
    fastest_confirmed: Figures | None = None
    baseline: Figures | None = None
    ruled_out: list[AssessedCondition] = []  # those that are faster
    runner_up: RunnerUp | None = None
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
