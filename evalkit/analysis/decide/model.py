"""A recommendation: the figures that it rests on, and none of its words."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.measured_request import MeasuredRequest
from evalkit.analysis.stats.intervals import Interval, Ratio
from evalkit.record.conditions import Condition
from evalkit.record.race import Backend

Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    queue: Annotated[int, Meta(ge=1, le=10**18)] | None = None
    max_p95: Positive | None = None
    min_valid: Share = 0.99
    min_agreement: Share | None = None
    max_gpu_gib: Positive | None = None
    tolerance: Share = 0.05
    min_accuracy: Share | None = None


class Objection(msgspec.Struct, frozen=True):
    to: Literal[
        "validity",
        "unanswered",
        "agreement",
        "p95",
        "gpu_memory",
        "replayed",
        "accuracy",
        "less_accurate",
        "changed",
        "lacks",
        "late",
        "backlog",
    ]
    value: float | None  # None where it was not measured
    limit: float
    field: str | None = None  # where there are several
    against: Condition | None = None


class Judged(msgspec.Struct, frozen=True):
    figures: Figures
    objections: list[Objection]  # any one rules it out
    lead_over_it: Ratio | None = None  # the recommended condition's, where it has none


class Caution(msgspec.Struct, frozen=True):
    """A reason to check before acting."""

    about: str  # one of `cautions.py`'s own, or a finding's code
    value: float = 0.0
    backends: tuple[str, ...] = ()


class RunnerUp(msgspec.Struct, frozen=True):
    figures: Figures
    ratio: Ratio  # of the recommended condition over this one


class Leaders(msgspec.Struct, frozen=True):
    """The fastest of one decode variant."""

    best: Figures
    single_user: Figures | None


class Forecast(msgspec.Struct, kw_only=True):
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
    best: Figures
    limits: Limits = Limits()
    setups: list[Judged] = []  # each at its best load, the fastest first
    cautions: list[Caution] = []
    changed_at_most: float | None = None  # of the baseline's labels, in the worst field
    no_longer_given: list[str] = []
    baseline: Figures | None = None
    ruled_out: list[Judged] = []  # those that are faster
    runner_up: RunnerUp | None = None
    single_user: Figures | None = None
    leaders: list[Leaders] = []
    doubts: list[str] = []  # the codes of findings that make its speed less than it seems
    about_labels: list[Finding] = []
    close_rivals: int = 0  # setups that are not shown to be slower
    launched: Backend | None = None  # where evalkit started its server
    surely_holding: Figures | None = None  # the highest arrival rate that is shown to
    still_growing: bool = False
    forecast: Forecast | None = None
    by_forecast: bool = False  # it was chosen for the source's mix, not for the panel's
    request: MeasuredRequest | None = None
