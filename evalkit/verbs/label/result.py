"""The result of a labelling job."""

from typing import Literal

import msgspec

from evalkit.analysis.compare import Comparison
from evalkit.store.corrections import WrittenOutput
from evalkit.store.costs import Spent
from evalkit.store.journal import ShapeTrial
from evalkit.store.race import Condition, Setting

# The evidence that a file's labels are kept: a check on its "rows", a "tune" on it, or the
# "construction" of its request. The other values give the reason why there was no check.
Basis = Literal[
    "rows",
    "tune",
    "construction",
    "no_run",
    "skipped",
    "is_reference",
    "confirmed_concurrency",
    "chosen_for_accuracy",
    "no_reference",
]
STUDENT = "student"  # the name of the first stage that is trained during a job
# With these, the model's own labels are the ones to keep, so a cascade's bound is the whole bound.
_BASES_NEEDING_NO_CHECK = ("no_run", "is_reference", "confirmed_concurrency", "chosen_for_accuracy")


class CascadeResult(msgspec.Struct, kw_only=True):
    """What a cascade's first stage saved, and how far its labels are from the model's."""

    first_stage: str
    tolerance: float  # the part of the job's tolerance that is left for the cascade
    rows: int  # that could be sent
    first_stage_rows: int
    model_rows: int
    requests_saved: int  # to the model
    first_stage_s: float  # for which the model waited
    saved_s: float | None  # at the model's rate in this job, less that wait
    changed_at_most: float  # of the rows, against the model's labels
    sample: int  # the random rows that this rests on
    # Estimates from the sample, where the first stage labelled any rows.
    changed: float | None = None
    first_stage_differs: float | None = None  # of its own rows
    label_loss: dict[str, dict[str, float]] = {}  # by field and label
    label_loss_ci: dict[str, dict[str, tuple[float, float]]] = {}


class FirstFailure(msgspec.Struct):
    """The first row that failed with a given outcome."""

    row: int  # from 1
    outcome: str
    cause: str
    remedy: str


class CallTotals(msgspec.Struct):
    """The requests and the time of one call, without those of the calls that it resumes."""

    requests: int
    spent_s: float
    checking_s: float


class Estimate(msgspec.Struct, kw_only=True):
    """What is left of a job. Tokens and costs are None where the server counts none."""

    distinct: int  # prompts
    answered: int  # of those, in the journal
    requests: int  # for the others
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cost_without_batch: float | None = None
    cost_with_batch: float | None = None

    def cost(self, *, is_batch: bool) -> float | None:
        """Return the cost by one of the two routes."""
        return self.cost_with_batch if is_batch else self.cost_without_batch


class DryRun(msgspec.Struct, kw_only=True):
    """What a job would send and cost."""

    simulated: bool
    rows: int
    estimate: Estimate  # its costs include the preflight's, which the job repeats
    is_batch: bool
    is_priced: bool
    may_cost_less: bool  # with a cascade or a search
    may_cost_more: bool  # with a check of the setup
    spent: Spent  # on the preflight
    warnings: list[str]

    @property
    def estimated_cost(self) -> float | None:
        """The cost of the job as it was given."""
        return self.estimate.cost(is_batch=self.is_batch)


class JobResult(msgspec.Struct, kw_only=True):
    """The counts, time, cost and warnings of a labelling job."""

    output: str | None  # None where the check stopped the job, or no file was asked for
    journal: str
    simulated: bool
    condition: Condition
    settings: dict[str, Setting]
    rows: int
    is_batch: bool
    is_limited: bool  # --limit left out the source's later rows
    outcomes: dict[str, int]
    labels: dict[str, dict[str, int]]  # by field, the commonest first
    tags: dict[str, dict[str, int]]  # the rows that have each member, by field that is a set
    reviewed: int  # rows that have a person's labels
    reviewed_as: str  # the name of its corrections in the journal
    written: WrittenOutput | None = None  # where the rows are returned, and no file is kept
    added_columns: list[str]
    no_longer_given: list[str]  # parts of the task's answer that the setup leaves out
    examples: list[FirstFailure]
    min_valid: float
    basis: Basis
    reference: Condition | None  # whose labels are to be kept
    stands_in: bool  # the baseline's server was not given, so this backend was asked its task
    check: Comparison | None  # of the setup with that reference
    cascade: CascadeResult | None
    tried: dict[str, ShapeTrial]  # by `--tolerance`, by the variant's name
    # The share of a request's time that went to its answer, where `--tolerance` might save much.
    writing_share: float | None
    reused: int  # rows whose answer was in the journal, or is that of an equal row
    worth_retrying: int  # failed rows that the same request might yet label
    this_call: CallTotals
    requests: int
    repeated_requests: int  # besides those, to check the model
    spent_s: float  # including the time before each --resume
    checking_s: float  # the part of it in which the reference answered
    forecast_s: float | None
    spent: Spent
    estimated_cost: float | None  # of the rows that were left, before they were sent
    warnings: list[str]
    notes: list[str]

    @property
    def is_stopped(self) -> bool:
        """Whether the labels were compared, and not shown to be kept."""
        return self.check is not None and self.check.verdict != "pass"

    @property
    def changed_at_most(self) -> float | None:
        """The bound on the share of changed labels: the check's, plus any cascade's."""
        if self.is_stopped:
            return None
        bound = self.check.at_most if self.check else None
        if self.basis == "construction":
            bound = 0.0
        if self.cascade is None or (bound is None and self.basis not in _BASES_NEEDING_NO_CHECK):
            return bound
        return round((bound or 0.0) + self.cascade.changed_at_most, 12)

    @property
    def valid(self) -> int:
        """The number of rows with a valid answer."""
        return self.outcomes.get("valid", 0)

    @property
    def valid_share(self) -> float:
        """The share of the rows with text that have a valid answer."""
        return self.valid / max(self.rows - self.outcomes.get("no_text", 0), 1)

    @property
    def exit_code(self) -> int:
        """1 if labels changed or too few are valid, 3 if the check was undecided, and else 0."""
        if self.check and self.is_stopped:
            return 1 if self.check.verdict == "fail" else 3
        return 1 if round(self.valid_share, 12) < self.min_valid else 0
