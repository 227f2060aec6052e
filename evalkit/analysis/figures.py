"""The records that hold one condition's figures.

Field names are JSON keys, and None means "not measured".
"""

from typing import Literal

import msgspec

from evalkit.analysis.statistics import Accuracy, Agreement, Interval, LabelScore, quotient
from evalkit.analysis.words import load_of
from evalkit.store.race import Condition
from evalkit.text import figure


class ClientFigures(msgspec.Struct, kw_only=True):
    """The load on the client itself, at its worst over the passes."""

    transport: str
    bound: bool
    cpu_share: float
    loop_lag_s: float
    achieved_concurrency: float
    peak_concurrency: int


class Figures(msgspec.Struct, kw_only=True):
    """The figures that classification and decode conditions share."""

    condition: Condition
    workload: str | None = None  # what a decode variant is called in tables
    run: int = 0  # an index into the report's runs
    simulated: bool = False
    published: bool = False
    recorded: bool = False  # its answers were made elsewhere, so it has no speed
    passes: int | None = None
    pass_rates: dict[int, float] = {}  # by round
    attempted: int | None = None
    unanswered: int | None = None
    outcomes: dict[str, int] | None = None
    ttft_p50_s: float | None = None
    ttft_p50_s_ci: Interval | None = None
    output_tokens_per_s: float | None = None
    output_tokens_per_s_ci: Interval | None = None
    mean_output_tokens: float | None = None
    cached_share: float | None = None
    draft_acceptance: float | None = None
    server_waiting: float | None = None  # requests, on average
    kv_cache_peak: float | None = None
    preemptions: int | None = None
    held_share: float | None = None  # of its slots' time, for a rate limit
    gpu_gib: float | None = None
    gpu_memory_of: str | None = None
    gpu_busy: float | None = None
    gpu_watts: float | None = None
    server_gib: float | None = None
    server_cpu_cores: float | None = None
    client: ClientFigures | None = None

    @property
    def rate(self) -> float | None:
        """The figure that conditions are ranked by."""
        raise NotImplementedError

    @property
    def rate_with_unit(self) -> str:
        """That figure as text, with its unit."""
        raise NotImplementedError

    @property
    def backend(self) -> str:
        """The name of the condition's backend."""
        return self.condition.backend

    @property
    def level(self) -> str:
        """The condition's name without its backend: its load, and its workload or variant."""
        if self.workload:
            return f"{self.condition.load} with {self.workload}"
        return load_of(self.condition)

    @property
    def concurrency(self) -> int:
        """The condition's concurrency."""
        return self.condition.concurrency


class FieldFigures(msgspec.Struct, kw_only=True):
    """The accuracy and agreement of one label field."""

    accuracy: float | None = None
    accuracy_ci: Interval | None = None
    accuracy_change: float | None = None  # from the baseline's, item by item
    accuracy_change_ci: Interval | None = None
    fixed: int | None = None  # items that the baseline gets wrong, and this condition right
    broke: int | None = None
    macro_f1: float | None = None
    agreement: Agreement | None = None
    repeat_agreement: Agreement | None = None
    per_label: dict[str, LabelScore] = {}


class Review(msgspec.Struct):
    """What a review of the least sure answers would find."""

    reviewed: float  # the share of answers
    errors: float
    share_of_errors: float


class ReliabilityBin(msgspec.Struct):
    """The answers whose confidence is within one tenth of its range."""

    confidence: float  # their mean
    accuracy: float
    items: int


class OrderEffect(msgspec.Struct, kw_only=True):
    """How many labels flip when they are listed in another order."""

    changed: float  # beyond the server's own noise, where that was measured
    changed_at_most: float | None
    disagreement: float | None  # before any allowance for noise
    baseline_noise: float | None  # of the task's own order, between its passes
    is_in_the_rubric: bool  # or else only the schema has the order, which a model may not see


class ConfidenceFigures(msgspec.Struct, kw_only=True):
    """What a condition's confidence costs, and how well it tells wrong labels from right ones."""

    speed_ratio: float | None = None  # to the same condition without confidence
    speed_ratio_ci: Interval | None = None
    missing: int  # items with a valid answer, but no confidence
    items: int  # with a valid answer and a reference label
    errors: int | None = None
    roc_auc: float | None = None
    roc_auc_ci: Interval | None = None
    better_than_chance: bool | None = None
    reviews: list[Review] = []
    ece: float | None = None  # the expected calibration error
    brier: float | None = None
    reliability: list[ReliabilityBin] = []


class PassCounts(msgspec.Struct, kw_only=True):
    """Counts of items, pass by pass and over all passes, in the task's label."""

    items: int  # that have an answer in every pass, valid or not
    identical_replies: int | None  # with the same text in every pass; None for labels alone
    identical_labels: int | None  # with the same valid label in every pass
    ever_invalid: int | None = None
    right: list[int] = []  # by pass, where there are reference labels
    invalid: list[int] = []  # by pass


class ClassificationFigures(Figures, kw_only=True):
    """The speed, latency, cost and label quality of one condition on a panel."""

    valid: int | None = None
    valid_per_s: float | None = None
    valid_per_s_ci: Interval | None = None
    rate_basis: Literal["steady", "wall", "arrivals"] | None = "wall"
    requests_per_s: float | None = None
    requests_per_s_ci: Interval | None = None
    speedup: float | None = None
    speedup_ci: Interval | None = None
    latency_p50_s: float | None = None
    latency_p50_s_ci: Interval | None = None
    latency_p95_s: float | None = None
    latency_p95_s_ci: Interval | None = None
    latency_mean_s: float | None = None
    # Under arrivals. Times then run from when a request was due.
    deadline_s: float | None = None
    on_time_target: float | None = None
    on_time_share: float | None = None
    on_time_share_ci: Interval | None = None
    holds: bool | None = None  # None where the passes cannot tell
    backlog_grew: bool | None = None
    lateness_p95_s: float | None = None  # of the client
    lateness_max_s: float | None = None
    first_answer_p50_s: float | None = None
    answers_overlap: bool | None = None  # were two ever being written at once?
    prompt_tokens_per_s: float | None = None
    prompt_tokens_per_s_ci: Interval | None = None
    output_tokens: int | None = None
    cost_per_1000: float | None = None  # valid classifications
    valid_per_wh: float | None = None
    agreement: Agreement | None = None
    repeat_agreement: Agreement | None = None
    accuracy: float | None = None
    accuracy_ci: Interval | None = None
    accuracy_change: float | None = None
    accuracy_change_ci: Interval | None = None
    fixed: int | None = None
    broke: int | None = None
    macro_f1: float | None = None
    fields: dict[str, FieldFigures] = {}  # the figures above are the first one's
    strata: dict[str, Accuracy] = {}
    by_pass: PassCounts | None = None  # where there are several passes
    by_pass_and_stratum: dict[str, PassCounts] = {}
    confusion: dict[str, dict[str, int]] = {}  # reference, then answer
    confidence: ConfidenceFigures | None = None
    order: OrderEffect | None = None  # of the variant `shuffled`

    @property
    def rate(self) -> float:
        return self.valid_per_s or 0.0

    @property
    def rate_with_unit(self) -> str:
        return f"{figure(self.rate)} valid classifications/s"

    @property
    def agreements(self) -> list[Agreement]:
        """The agreement with the baseline, in each field where an item has both labels."""
        every = [field.agreement for field in self.fields.values()] or [self.agreement]
        return [
            agreement for agreement in every if agreement and agreement.same + agreement.different
        ]

    @property
    def valid_share(self) -> float | None:
        """The share of attempts that gave a valid answer."""
        if self.valid is None:
            return None
        return quotient(self.valid, self.attempted)


class DecodeFigures(Figures, kw_only=True):
    """The token rates of one condition in a decode run."""

    prompt_tokens: int | None = None
    measured_prompt_tokens: float | None = None
    decode_tokens_per_s_per_user: float | None = None
    decode_tokens_per_s_total: float | None = None
    decode_tokens_per_s_total_ci: Interval | None = None
    median_gap_tokens_per_s: float | None = None
    server_tokens_per_s_per_user: float | None = None

    @property
    def rate(self) -> float | None:
        return self.decode_tokens_per_s_total

    @property
    def rate_with_unit(self) -> str:
        return f"{figure(self.rate or 0)} tokens/s with {self.workload}"
