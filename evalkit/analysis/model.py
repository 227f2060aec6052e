"""The data model of a report. Field names are its JSON keys; None is "not measured"."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal

import msgspec

from evalkit.analysis.comparison.changed_rows import ChangedRow
from evalkit.analysis.decide.decision import Decision
from evalkit.analysis.decide.model import RacedSetup, Recommendation
from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.stats.agreement import Agreement
from evalkit.analysis.stats.intervals import Interval, SpeedVerdict
from evalkit.store.conditions import Condition, Setup
from evalkit.store.costs import Spent
from evalkit.store.manifest import Host, Identity, RateStep, SearchStep
from evalkit.store.race import Prices, Setting
from evalkit.task.variant import DEFAULT_VARIANT


class SpeedComparison(msgspec.Struct, kw_only=True):
    """The speed of condition `a` relative to condition `b`."""

    a: Condition
    b: Condition
    workload: str | None = None
    ratio: float | None
    ratio_ci: Interval | None
    verdict: SpeedVerdict
    paired: bool
    repeats_needed: int | None


class ScalingStep(msgspec.Struct, kw_only=True):
    """How the rate responds to one increase in concurrency."""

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
        """Whether the rate still rises over this step."""
        return self.kind in ("scales", "slows")


class Scaling(msgspec.Struct, kw_only=True):
    """How one setup's rate changes across its concurrency levels."""

    setup: Setup
    workload: str | None = None
    knee: int | None  # None where the rate was still growing at the highest level
    steps: list[ScalingStep]
    # Why the rate stopped growing, by what the server says of itself.
    limited_by: Literal["kv_cache", "slots", "compute"] | None = None

    def stretches(self) -> Iterator[tuple[str, int, int]]:
        """Yield the kind, lowest level and highest level of consecutive steps of one kind."""
        for kind, group in groupby(self.steps, lambda step: step.kind):
            steps = list(group)
            yield kind, steps[0].low, steps[-1].high


class PairAgreement(Agreement, kw_only=True):
    """The agreement between the labels of two conditions."""

    a: Condition
    b: Condition


class InvalidAnswer(msgspec.Struct, kw_only=True):
    """An example of the invalid answers that a backend gave for one cause."""

    condition: Condition
    count: int = 1
    id: str
    outcome: str
    cause: str
    text: str
    excerpt: str  # of the whole text, around its fault


class PromptTokens(msgspec.Struct, kw_only=True):
    """Summary statistics of the prompts' lengths, in tokens."""

    mean: float
    median: float
    min: int
    max: int


class BackendSummary(msgspec.Struct, kw_only=True):
    """A backend's identity, configuration, prices and search results."""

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
        """The name of the backend that the user configured, of which this may be one setting."""
        return self.setting.backend if self.setting else self.name


class RunSummary(msgspec.Struct, kw_only=True):
    """When, where and with which options a run was measured."""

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
    setup_from: str | None  # the run whose choice it raced, with `run --use`


class PanelSummary(msgspec.Struct, kw_only=True):
    """A panel's identity, size and counts of labels and strata."""

    name: str
    digest: str
    items: int
    labels: dict[str, int]
    strata: dict[str, int]
    credit: str | None


class StudySummary(msgspec.Struct, kw_only=True):
    """A published study's authors, hardware and protocol."""

    name: str
    credit: str
    hardware: str
    protocol: str


class Analysis(msgspec.Struct, kw_only=True):
    """Everything that a report shows: figures, comparisons, findings and the recommendation."""

    kind: Literal["classification", "decode"]
    simulated: bool = False
    published: bool = False
    recommendation: Recommendation | None = None
    findings: list[Finding] = []
    baseline: Condition | None = None  # None where the first backend was not measured
    conditions: list[Figures]
    comparisons: list[SpeedComparison] = []
    scaling: list[Scaling] = []
    agreement: list[PairAgreement] = []
    flips: list[ChangedRow] = []
    examples: list[InvalidAnswer] = []
    backends: list[BackendSummary]
    runs: list[RunSummary] = []
    panel: PanelSummary | None = None
    study: StudySummary | None = None
    spent: Spent = Spent()
    setups: list[RacedSetup] = []  # each at its best load; it is no JSON key

    @property
    def decision(self) -> Decision | None:
        """The recommended setup, if there is one."""
        return self.recommendation.decision if self.recommendation else None

    @property
    def classified(self) -> list[ClassificationFigures]:
        """The figures of the classification conditions."""
        return [
            figures for figures in self.conditions if isinstance(figures, ClassificationFigures)
        ]

    @property
    def under_arrivals(self) -> bool:
        """Whether the load was an arrival rate, and not a concurrency."""
        return any(figures.condition.load.rate for figures in self.conditions)

    @property
    def baseline_figures(self) -> ClassificationFigures | None:
        """The first backend's figures on the default variant, or None if it was not measured.

        No other backend replaces it, as its agreement with itself would read as agreement with the
        first. A race of one chosen setup has that as its baseline.
        """
        first = next(iter(self.classified), None)
        if first is None or first.backend != self.backends[0].name:
            return None
        is_chosen = bool(self.runs and self.runs[0].setup_from)
        return first if is_chosen or first.condition.variant == DEFAULT_VARIANT else None

    @property
    def decoded(self) -> list[DecodeFigures]:
        """The figures of the decode conditions."""
        return [figures for figures in self.conditions if isinstance(figures, DecodeFigures)]


def describe_weights(backend: BackendSummary) -> str:
    """Name a backend's model, with its weight format and size where they are known."""
    identity = backend.identity
    if identity is None:
        return "unknown"
    size = identity.parameters and f"{identity.parameters / 1e6:,.0f}M parameters"
    known = [identity.weight_format, identity.quantization]
    facts = [backend.weights or " ".join(filter(None, known)), size]
    inside = ", ".join(fact for fact in facts if fact)
    return f"{identity.model} ({inside})" if inside else identity.model
