"""The records of an analysis: the user's limits, each setup's result and the decision.

`Analysis` holds all that a race's report shows, including summaries of its runs, backends and
panel.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Literal, NamedTuple, TypedDict

import msgspec
from msgspec import Meta

from evalkit.analysis.answers import ChangedRow
from evalkit.analysis.backends import ScoredBackend
from evalkit.analysis.compare import Comparison
from evalkit.analysis.errors import WrongRow
from evalkit.analysis.figures import ClassificationFigures, Figures
from evalkit.analysis.finding import Finding
from evalkit.analysis.statistics import Agreement, Interval, Ratio, SpeedVerdict
from evalkit.analysis.words import items_needed
from evalkit.store.costs import Spent
from evalkit.store.manifest import ExampleRequest, Host, Identity, RateStep, Recording, SearchStep
from evalkit.store.race import Backend, Condition, Prices, Setting, Setup
from evalkit.task.task import renderer
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant

Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
# Why a setup is confirmed: it is the reference, it is the reference stopped early, it keeps its
# labels, or it is as accurate.
ConfirmedBy = Literal["reference", "construction", "labels", "accuracy"]

LACKS_A_FIELD = "lacks a field"


class MeasuredRequest(NamedTuple):
    """An example request, with the variant, backend and concurrency that it was sent with."""

    sent: ExampleRequest
    items: list[dict[str, str]]  # the fields of those that it asked about
    variant: TaskVariant
    backend: Backend
    concurrency: int

    def with_placeholder_items(self) -> "MeasuredRequest":
        """Return the request with a placeholder for each item, which may be a private row."""
        items = [{field: f"Your {field} goes here" for field in item} for item in self.items]
        render = renderer(self.variant.task.template)
        prompts = {str(number): render(str(number), item) for number, item in enumerate(items)}
        request = self.variant.shape.requests(prompts, 0)[0]
        return self._replace(sent=self.sent.about(request), items=items)


def measured_request(backend: ScoredBackend, condition: Condition) -> MeasuredRequest | None:
    """Return the example request of a condition, or None if the run did not record one."""
    setup = backend.facts.setups[condition.variant]
    panel = backend.run.panel
    variant = backend.run.variants[condition.variant].constrained(setup.form)
    if not panel or not setup.request or not isinstance(variant, TaskVariant):
        return None
    fields = {item.id: item.fields for item in panel.items}
    items = [fields[key] for key in variant.first_request.items]
    at_once = condition.concurrency
    if condition.load.rate:
        passes = backend.conditions[condition]
        at_once = max(sum(c.peak_in_flight for c in scored.facts.end.clients) for scored in passes)
    request = MeasuredRequest(setup.request, items, variant, backend.config, at_once)
    if backend.run.has_private_rows:
        return request.with_placeholder_items()
    return request


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """What the user requires of a setup, and the size of the queue that it is for."""

    queue: Annotated[int, Meta(ge=1, le=10**18)] | None = None
    max_p95: Positive | None = None
    min_valid: Share = 0.99
    min_agreement: Share | None = None
    max_gpu_gib: Positive | None = None
    tolerance: Share = 0.05
    min_accuracy: Share | None = None


class LimitOptions(TypedDict, total=False):
    """The keywords that limit which setup a report may recommend."""

    queue: int | None
    max_p95: float | None
    min_valid: float | None
    min_agreement: float | None
    max_gpu_gib: float | None
    tolerance: float | None
    min_accuracy: float | None


class Violation(NamedTuple):
    """Something that rules a setup out: a limit that it breaks, or is not shown to meet."""

    verdict: str  # in a few words, for a table
    reason: str
    is_about_labels: bool = False


class SetupResult(msgspec.Struct, kw_only=True):
    """How one setup did in a race or a tune, against the baseline."""

    condition: Condition
    valid_per_s: float = 0.0
    valid_per_s_ci: Interval | None = None
    speedup: float | None = None
    cost_per_1000: float | None = None
    violations: list[Violation] = []
    confirmed_by: ConfirmedBy | None = None  # with neither this nor a violation, it is provisional
    labels: Comparison | None = None  # None for the reference, or if it broke another limit first
    accuracy_loss: Comparison | None = None


class Decision(msgspec.Struct, kw_only=True):
    """A chosen setup, with its reference, its bound, its limits and its warnings."""

    condition: Condition
    baseline: Condition | None = None
    reference: Condition | None = None  # the baseline, unless another is more accurate
    stands_in: bool = False  # the reference replaces a baseline that gave no labels
    confirmed_by: ConfirmedBy | None = None
    labels: Comparison | None = None  # None for the reference itself
    accuracy: Comparison | None = None  # where there are reference labels
    limits: Limits = Limits()
    fastest_confirmed: Condition | None = None  # it is `condition`, unless that is provisional
    valid_per_s: float | None = None  # in the queue's own mix, where that is known
    caveats: list[Finding] = []  # reasons to check the result before acting on it
    no_longer_given: list[str] = []  # parts of the task's answer that the setup leaves out
    request: MeasuredRequest | None = None
    launched: Backend | None = None  # where evalkit started its server

    @property
    def is_provisional(self) -> bool:
        """Whether it seems to keep the reference's labels, but that is not confirmed."""
        return self.reference is not None and self.confirmed_by is None


class RacedSetup(SetupResult, kw_only=True):
    """A condition of a race, with all of its figures."""

    figures: ClassificationFigures
    behind: Ratio | None = None  # the recommended condition's rate over this one's

    @property
    def why_not(self) -> str:
        """What rules it out and, if the panel is too small to decide, how many items would."""
        clauses = [violation.reason for violation in self.violations]
        is_whole = all(violation.verdict != LACKS_A_FIELD for violation in self.violations)
        if self.labels and self.labels.rows_needed and is_whole:
            clauses.append(f"{items_needed(self.labels)} would decide")
        return "; ".join(clauses)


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
    reason: str = ""  # where it is not that `best` is the fastest within the limits
    doubts: list[str] = []  # the codes of findings that make its speed less than it seems
    about_labels: list[Finding] = []
    close_rivals: int = 0  # setups that are not shown to be slower
    surely_holding: Figures | None = None  # the highest arrival rate that is shown to hold
    with_confidence: Condition | None = None  # the same request with a confidence, if it was raced
    still_growing: bool = False
    forecast: Forecast | None = None
    baseline_forecast: Forecast | None = None
    by_forecast: bool = False  # it was chosen for the source's mix, not for the panel's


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
    # Why the rate stopped growing, according to the server's own metrics.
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


class WrongItems(msgspec.Struct):
    """The items that one condition gets wrong, by the commonest confusions."""

    condition: Condition
    items: list[WrongRow]


class CascadeSaving(msgspec.Struct, kw_only=True):
    """An estimate for a long queue on which a cheap setup labels the rows that it is sure of."""

    first_stage: Condition
    model: Condition
    tolerance: float
    first_stage_share: float  # of the rows
    time_saved: float  # as a share of the model's alone; under 0 if the cascade takes longer
    cost_saved: float | None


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
    recording: Recording | None = None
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
    race_requests_uncounted: int | None = None  # the requests that `race_cost` leaves out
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
    has_another_mix: bool  # of labels and strata than its source


class StudySummary(msgspec.Struct, kw_only=True):
    """A published study's authors, hardware and protocol."""

    name: str
    credit: str
    hardware: str
    protocol: str
    data: str | None = None  # where its items and answers are published


class Analysis(msgspec.Struct, kw_only=True):
    """Everything that a report shows: figures, comparisons, findings and the recommendation."""

    kind: Literal["classification", "decode"]
    simulated: bool = False
    published: bool = False
    recorded: bool = False  # some answers were made elsewhere
    recommendation: Recommendation | None = None
    findings: list[Finding] = []
    baseline: Condition | None = None  # None where the first backend was not measured
    conditions: list[Figures]
    comparisons: list[SpeedComparison] = []
    scaling: list[Scaling] = []
    agreement: list[PairAgreement] = []
    flips: list[ChangedRow] = []
    wrong: list[WrongItems] = []  # of the first few setups, each at its first load
    cascade: CascadeSaving | None = None
    examples: list[InvalidAnswer] = []
    backends: list[BackendSummary]
    runs: list[RunSummary] = []
    panel: PanelSummary | None = None
    study: StudySummary | None = None
    spent: Spent = Spent()
    setups: list[RacedSetup] = []  # each at its best load; not printed as JSON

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
    def timed(self) -> list[Figures]:
        """The figures of the conditions that have a speed."""
        return [figures for figures in self.conditions if not figures.recorded]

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
        if is_chosen or first.condition.variant == DEFAULT_VARIANT:
            return first
        return None

    @property
    def settings(self) -> dict[str, Setting]:
        """The backends' settings, by their internal names."""
        return {backend.name: backend.setting for backend in self.backends if backend.setting}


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
