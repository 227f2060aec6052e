"""The result of a labelling job. Field names are JSON keys."""

from typing import Literal

import msgspec

from evalkit.analysis.comparison.lost_labels import LostLabel
from evalkit.analysis.comparison.rule import LabelVerdict
from evalkit.store.conditions import Condition
from evalkit.store.costs import Spent
from evalkit.store.race import Setting

# What shows that a file's labels are kept: its own rows, or a tune on it. Or why nothing does.
Basis = Literal[
    "rows", "tune", "no_run", "skipped", "is_reference", "chosen_for_accuracy", "no_reference"
]
STUDENT = "student"  # the name of the first stage that is trained during a job
_IS_ITS_OWN_REFERENCE = ("no_run", "is_reference", "chosen_for_accuracy")


class FileCheck(msgspec.Struct, frozen=True, kw_only=True):
    """Whether a job's setup keeps the reference's labels on this file."""

    basis: Basis
    verdict: LabelVerdict | None = None
    reference: Condition | None = None
    stands_in: bool = False  # it is the backend's own default task, as the run's was not given
    tolerance: float | None = None
    rows: int | None = None  # that were compared
    is_exact: bool = False  # they are all of the file's
    changed: float | None = None
    changed_at_most: float | None = None
    lost_labels: list[LostLabel] = []
    unchecked_labels: list[str] = []
    reference_failed: int = 0  # rows that are left out, as the reference has no valid answer

    @property
    def stops_the_job(self) -> bool:
        """Whether the labels were compared, and not shown to be kept."""
        return self.verdict in ("changed", "undecided")


class CascadeResult(msgspec.Struct, kw_only=True):
    """What a cascade's first stage saved, and how far its labels are from the model's."""

    first_stage: str
    tolerance: float  # the part of the job's that is left for it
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
    label_loss: dict[str, dict[str, float | None]] = {}  # by field; None if it was not sampled


class FirstFailure(msgspec.Struct):
    """The first row that failed with a given outcome."""

    row: int  # from 1
    outcome: str
    cause: str


def whole_bound(check: FileCheck, cascade: CascadeResult | None) -> float | None:
    """Return the most labels of a job that differ from its reference's, if that is known."""
    if check.stops_the_job:
        return None
    if cascade is None:
        return check.changed_at_most
    of_the_setup = 0.0 if check.basis in _IS_ITS_OWN_REFERENCE else check.changed_at_most
    return None if of_the_setup is None else round(of_the_setup + cascade.changed_at_most, 12)


class JobResult(msgspec.Struct, kw_only=True):
    """The counts, time, cost and warnings of a labelling job."""

    output: str | None  # None where the check stopped the job, or no file was asked for
    journal: str
    simulated: bool
    condition: Condition
    settings: dict[str, Setting]
    rows: int
    is_limited: bool  # they are only the first of the source's
    outcomes: dict[str, int]
    labels: dict[str, dict[str, int]]  # by field, the commonest first
    added_columns: list[str]
    examples: list[FirstFailure]
    min_valid: float
    check: FileCheck
    cascade: CascadeResult | None
    changed_at_most: float | None  # the bound of the check and of a cascade together
    reused: int  # rows whose answer was in the journal, or is that of an equal row
    requests: int
    spent_s: float  # including the time before each --resume
    checking_s: float  # the part of it in which the reference answered
    forecast_s: float | None
    spent: Spent
    estimated_cost: float | None  # of the rows that were left, before they were sent
    warnings: list[str]
    notes: list[str]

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
        if self.check.stops_the_job:
            return 1 if self.check.verdict == "changed" else 3
        return 1 if round(self.valid_share, 12) < self.min_valid else 0
