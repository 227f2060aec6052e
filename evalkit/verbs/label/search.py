"""`label --tolerance`: choose the fastest shape that keeps the labels, while the job runs.

It is a tune's search on the job's own rows. Short trials can reject a shape. The fastest of the
others is tested on fresh rows with the sequential bound, at its share of the risk. The baseline's
answers all count towards the job, so only the shapes' own requests add to its time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from evalkit.analysis.compare import ALPHA, Comparison, Verdict, compare
from evalkit.analysis.growing_sample import GrowingSample, measure_noise
from evalkit.store.journal import SearchState, ShapeTrial, TrialStatus
from evalkit.verbs.label.file_check import SampledAnswers, check_in_blocks, first_block
from evalkit.verbs.tune.evidence import SEARCH_MARGIN, next_alpha
from evalkit.verbs.tune.search import ROWS_FOR_LABELS

_MAX_OVERHEAD_SHARE = 0.05  # of the job's forecast, for trials that may yet fail
_LIKELY_SHARE = 0.7  # of the tolerance; a shape that changes less is likely to be confirmed
_HOPELESS_SHARE = 2  # of the tolerance
_MIN_SPEEDUP = 1.15  # less is within the error of a short trial
_EARLY_BLOCKS = 2  # first blocks, whose share of changes is too rough to give a shape up
# A student needs so many rows, and a job that is long against its pauses for training.
_MIN_STUDENT_ROWS = 1000
_MIN_STUDENT_S = 30
_MIN_STUDENT_LATENCIES = 300
_MAX_STUDENT_RATE = 2000  # rows a second, at which the student is hardly faster than the model
_MIN_STUDENT_CHANGES = 15  # rows that it may change
_STATUSES: dict[Verdict, TrialStatus] = {
    "pass": "confirmed",
    "fail": "changes labels",
    "inconclusive": "undecided",
}


class JobTrials(Protocol):
    """What the search needs of a job."""

    rows: int  # with text
    distinct_rows: int
    sample_size: int
    baseline_rate: float  # rows a second
    concurrency: int

    @property
    def rows_left(self) -> int:
        """About how many rows the baseline has yet to answer."""

    @property
    def overhead_s(self) -> float:
        """The time that the trials have added to the job, in this call and earlier ones."""

    @property
    def latency_s(self) -> float:
        """The time that one of the baseline's requests takes alone."""

    def checking_s(self, shape: str) -> float:
        """Estimate the time that it takes to check whether the server can take a shape."""

    async def open(self, shape: str) -> SampledAnswers | None:
        """Return a shape's answers and the baseline's, or None if the server cannot take it."""

    def rate(self, shape: str) -> float:
        """Return the rows a second at which a shape has answered so far."""

    def pack_size(self, shape: str) -> int:
        """Return how many rows one of a shape's requests holds."""


@dataclass
class ShapeSearch:
    """One call's search. What it finds goes into `state`, from which a resumed one goes on."""

    trials: JobTrials
    state: SearchState
    shapes: Sequence[str]
    may_use_student: bool

    async def run(self) -> tuple[str, Comparison] | None:
        """Return the shape that is confirmed, with its comparison, or None if none is."""
        for shape in self._with_status("confirmed"):
            if found := await self._confirm(shape):
                return shape, found
        for shape in self.shapes:
            if self._is_untried(shape) and self._can_afford_a_trial(shape):
                await self._screen(shape)
        for shape in self._with_status("promising"):
            if found := await self._confirm(shape):
                return shape, found
        return None

    @property
    def risk_left(self) -> float:
        """The risk that no test of a shape has taken, which is the student's."""
        return ALPHA - sum(trial.alpha for trial in self.state.trials.values())

    def student_pays(self, shape: str | None, changed_at_most: float) -> bool:
        """Return whether a student is likely to save time beside a shape, or the baseline."""
        trials = self.trials
        # It would send other packs than those that were checked.
        if not self.may_use_student or (shape and trials.pack_size(shape) > 1):
            return False
        speedup = self._speedup(shape) if shape else 1.0
        rate = trials.baseline_rate * speedup
        min_s = max(_MIN_STUDENT_S, _MIN_STUDENT_LATENCIES * trials.latency_s / speedup)
        return self.state.has_student or (
            trials.rows_left >= max(_MIN_STUDENT_ROWS, min_s * rate)
            and 0 < rate <= _MAX_STUDENT_RATE
            and (self.state.tolerance - changed_at_most) * trials.rows >= _MIN_STUDENT_CHANGES
        )

    def _with_status(self, status: TrialStatus) -> list[str]:
        """Return the shapes that have a status, the fastest first."""
        found = self.state.trials
        shapes = (name for name in self.shapes if name in found and found[name].status == status)
        return sorted(shapes, key=self._speedup, reverse=True)

    def _is_untried(self, shape: str) -> bool:
        return shape not in self.state.trials or self.state.trials[shape].status == "untried"

    def _speedup(self, shape: str) -> float:
        return self.state.trials[shape].speedup or 1.0

    @property
    def _screening_rows(self) -> int:
        return max(ROWS_FOR_LABELS, 2 * self.trials.concurrency)

    def _can_afford_a_trial(self, shape: str) -> bool:
        """Return whether a short trial fits the time for trials, at the best rate in prospect."""
        trials = self.trials
        rows = self._screening_rows
        spare_rows = trials.sample_size - self.state.screened_rows - rows
        if not trials.baseline_rate or min(trials.rows_left, spare_rows) < 2 * self._first_block:
            return False
        speedup = max(map(self._speedup, self._with_status("promising")), default=1.0)
        cost_s = trials.checking_s(shape) + rows * trials.pack_size(shape) / trials.baseline_rate
        return self._is_within_budget(cost_s, speedup)

    def _is_within_budget(self, cost_s: float, speedup: float = 1.0) -> bool:
        trials = self.trials
        forecast_s = trials.distinct_rows / (trials.baseline_rate * speedup)
        return trials.overhead_s + cost_s <= _MAX_OVERHEAD_SHARE * forecast_s

    @property
    def _first_block(self) -> int:
        return first_block(self.state.tolerance)

    async def _screen(self, shape: str) -> None:
        """Time a shape on a few rows that no cache has seen, and compare their labels."""
        trials = self.trials
        state = self.state
        if (answers := await trials.open(shape)) is None:
            return
        end = trials.sample_size - state.screened_rows
        block = range(end - self._screening_rows, end)
        state.screened_rows += len(block)
        await answers.ask(block)

        def compared() -> Comparison:
            sample = GrowingSample(state.tolerance, ALPHA, margin=SEARCH_MARGIN)
            return compare(*answers.tables(), sample)

        trial = state.trials[shape]
        trial.speedup = trials.rate(shape) / trials.baseline_rate
        if trial.speedup < _MIN_SPEEDUP:
            _record(trial, "slower", compared())
            return
        await measure_noise(compared, answers.repeat)
        found = compared()
        _record(trial, "changes labels" if found.verdict == "fail" else "promising", found)

    async def _confirm(self, shape: str) -> Comparison | None:
        """Test a shape on fresh rows for as long as that pays. Return its comparison if it passes.

        One that was confirmed before is compared again from the journal, as the file may differ.
        """
        trials = self.trials
        state = self.state
        trial = state.trials[shape]
        alphas = [other.alpha for other in state.trials.values()]
        trial.alpha = trial.alpha or next_alpha(alphas) or 0.0
        if not trial.alpha or (answers := await trials.open(shape)) is None:
            return None
        rows = 0

        def resize_block(found: Comparison, wanted: int) -> int:
            nonlocal rows
            size = max(wanted, trials.concurrency)
            if trial.status == "confirmed" and not rows:
                size = trial.rows
            elif trial.status == "confirmed":
                size *= found.verdict != "pass" or bool(found.labels_in_doubt)
            elif not self._is_worth_more_rows(shape, found, size):
                size = 0
            size = max(min(size, trials.sample_size - state.screened_rows - rows), 0)
            rows += size
            return size

        found = await check_in_blocks(
            answers,
            trials.rows,
            state.tolerance,
            is_shared=self.student_pays(shape, state.tolerance / 2),
            alpha=trial.alpha,
            resize_block=resize_block,
        )
        _record(trial, _STATUSES[found.verdict], found)
        return found if found.verdict == "pass" else None

    def _is_worth_more_rows(self, shape: str, found: Comparison, size: int) -> bool:
        """Return whether the rows that are left could repay a test that goes on.

        Beyond the time for trials, it goes on only while it is likely to be confirmed.
        """
        trials = self.trials
        trial = self.state.trials[shape]
        if not trials.baseline_rate:
            return False
        speedup = self._speedup(shape)
        row_cost = trials.pack_size(shape) / speedup  # in the baseline's time for a row
        more = size
        if found.requests >= _EARLY_BLOCKS * self._first_block and found.verdict != "pass":
            if not found.rows_needed:
                return False
            more = max(found.rows_needed - found.requests, size)
        if (trials.rows_left - more) * (1 - 1 / speedup) <= more * row_cost:
            return False
        changed = found.share if found.rows else trial.changed
        if changed is None or changed > _HOPELESS_SHARE * self.state.tolerance:
            return False
        cost_s = size * (row_cost + changed) / trials.baseline_rate  # with the baseline's repeats
        return changed <= _LIKELY_SHARE * self.state.tolerance or self._is_within_budget(cost_s)


def _record(trial: ShapeTrial, status: TrialStatus, found: Comparison) -> None:
    """Give a trial its status, and the figures of its comparison if that has any rows."""
    trial.status = status
    if found.share is not None:
        trial.rows = found.rows + found.reference_failed
        trial.changed = max(found.share, 0.0)
