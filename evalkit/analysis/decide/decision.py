"""The setup to use, as a race or a tune chose it. The report and `label --use` both read it."""

from typing import Annotated, Literal, NamedTuple, TypedDict

import msgspec
from msgspec import Meta

from evalkit.analysis.comparison.compare import Comparison
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.measured_request import MeasuredRequest
from evalkit.analysis.stats.intervals import Interval
from evalkit.store.conditions import Condition
from evalkit.store.race import Backend

Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
# It is the reference itself, it keeps the reference's labels, or it is as accurate.
ConfirmedBy = Literal["reference", "labels", "accuracy"]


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


LACKS_A_FIELD = "lacks a field"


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
    stands_in: bool = False  # the reference does, for a baseline that gave no labels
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
        """Whether its labels look kept, but are not shown to be."""
        return self.reference is not None and self.confirmed_by is None
