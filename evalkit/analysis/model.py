"""The shape of a report. Field names are its JSON keys; None is "not measured"."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal

import msgspec

from evalkit.analysis.decide.decision import Decision
from evalkit.analysis.decide.model import Judged, Recommendation
from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.stats.agreement import Agreement
from evalkit.analysis.stats.intervals import Interval, SpeedVerdict
from evalkit.store.conditions import Condition, Setup
from evalkit.store.manifest import Host, Identity, RateStep, SearchStep
from evalkit.store.race import Prices, Setting
from evalkit.task.variant import DEFAULT_VARIANT


class Comparison(msgspec.Struct, kw_only=True):
    """The verdict is on a against b."""

    a: Condition
    b: Condition
    workload: str | None = None
    ratio: float | None
    ratio_ci: Interval | None
    verdict: SpeedVerdict
    paired: bool
    repeats_needed: int | None


class ScalingStep(msgspec.Struct, kw_only=True):
    low: int
    high: int
    efficiency: float | None
    kind: Literal[
        "scales",
        "slows",
        "queueing",
        "saturation",
        "flat",
        "client_bound",
        "rate_limited",
        "failing",
    ]

    @property
    def grows(self) -> bool:
        return self.kind in ("scales", "slows")


class Scaling(msgspec.Struct, kw_only=True):
    setup: Setup
    workload: str | None = None
    knee: int | None  # None where the rate was still growing at the highest level
    steps: list[ScalingStep]
    # Why the rate stopped growing, by what the server says of itself.
    limited_by: Literal["kv_cache", "slots", "compute"] | None = None

    def stretches(self) -> Iterator[tuple[str, int, int]]:
        """Neighbouring steps of one kind, joined: the kind, and the lowest and highest level."""
        for kind, group in groupby(self.steps, lambda step: step.kind):
            steps = list(group)
            yield kind, steps[0].low, steps[-1].high


class GivenLabel(msgspec.Struct, kw_only=True):
    label: str
    rationale: str  # empty where none was given
    rationale_from: Condition | None = None
    conditions: list[Condition]
    only_sometimes: list[Condition] = []  # those that also gave another label


class Flip(msgspec.Struct, kw_only=True):
    id: str
    field: str
    steady: bool  # two conditions never gave it the same label, so repeats do not explain it
    text: str
    reference: str | None
    answers: list[GivenLabel]


class PairAgreement(Agreement, kw_only=True):
    a: Condition
    b: Condition


class InvalidAnswer(msgspec.Struct, kw_only=True):
    condition: Condition
    id: str
    outcome: str
    cause: str
    text: str
    excerpt: str  # of the whole text, around its fault


class PromptTokens(msgspec.Struct, kw_only=True):
    mean: float
    median: float
    min: int
    max: int


class BackendSummary(msgspec.Struct, kw_only=True):
    name: str
    run: int = 0
    identity: Identity | None
    setting: Setting | None = None
    weights: str | None = None
    replicas: int = 1
    managed: bool = False
    timed_on_copies: bool = False  # its cache would have served the items themselves
    stream: bool = True
    client: str = "evalkit"
    startup_s: float | None = None
    price_per_hour: float | None = None
    price_per_million: Prices | None = None
    race_cost: float | None = None  # of the tokens of every request, filler and checks included
    race_requests_uncounted: int | None = None  # which that leaves out
    prompt_tokens: PromptTokens | None = None
    mean_output_tokens: float | None = None
    level_agreement: Agreement | None = None
    search: list[SearchStep] = []
    rate_search: list[RateStep] = []
    search_stopped_by: str | None = None

    @property
    def family(self) -> str:
        """The backend that the user named, of which this may be one setting."""
        return self.setting.backend if self.setting else self.name


class RunSummary(msgspec.Struct, kw_only=True):
    name: str
    created: str
    evalkit: str
    host: Host
    method: str
    cache: str
    repeats: int
    warmup: int
    workers: int
    timeout_s: float
    requests_digest: str | None
    label_path: str
    resumed: bool


class PanelSummary(msgspec.Struct, kw_only=True):
    name: str
    digest: str
    items: int
    labels: dict[str, int]
    strata: dict[str, int]
    credit: str | None


class StudySummary(msgspec.Struct, kw_only=True):
    name: str
    credit: str
    hardware: str
    protocol: str


class Analysis(msgspec.Struct, kw_only=True):
    kind: Literal["classification", "decode"]
    simulated: bool = False
    published: bool = False
    recommendation: Recommendation | None = None
    findings: list[Finding] = []
    baseline: Condition | None = None  # None where the first backend was not measured
    conditions: list[Figures]
    comparisons: list[Comparison] = []
    scaling: list[Scaling] = []
    agreement: list[PairAgreement] = []
    flips: list[Flip] = []
    examples: list[InvalidAnswer] = []
    backends: list[BackendSummary]
    runs: list[RunSummary] = []
    panel: PanelSummary | None = None
    study: StudySummary | None = None
    setups: list[Judged] = []  # each at its best load; it is no JSON key

    @property
    def decision(self) -> Decision | None:
        """The recommended setup, if there is one."""
        return self.recommendation.decision if self.recommendation else None

    @property
    def classified(self) -> list[ClassificationFigures]:
        return [one for one in self.conditions if isinstance(one, ClassificationFigures)]

    @property
    def under_arrivals(self) -> bool:
        return any(one.condition.load.rate for one in self.conditions)

    @property
    def baseline_figures(self) -> ClassificationFigures | None:
        """Another backend never stands in: it would agree with itself, and pass for the first."""
        first = next(iter(self.classified), None)
        own = first and (first.backend, first.condition.variant)
        return first if first and own == (self.backends[0].name, DEFAULT_VARIANT) else None

    @property
    def decoded(self) -> list[DecodeFigures]:
        return [one for one in self.conditions if isinstance(one, DecodeFigures)]
