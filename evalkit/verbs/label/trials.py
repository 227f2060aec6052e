"""Run the search of `label --tolerance` on a job's server, and hand the job its labeller."""

from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, takewhile

from evalkit import clock
from evalkit.analysis.compare import Comparison
from evalkit.analysis.rates import INSTANT_S
from evalkit.errors import InputError
from evalkit.store.journal import SearchState, ShapeTrial
from evalkit.task.shapes.config import UnsupportedShape
from evalkit.task.variant import STOP_EARLY, TaskVariant, shapes_to_try
from evalkit.text import listed
from evalkit.verbs.label.backlog import Row
from evalkit.verbs.label.file_check import JobAnswers, QueueSample, SampledAnswers, most_rows
from evalkit.verbs.label.labeller import ModelLabeller
from evalkit.verbs.label.opening import Opener
from evalkit.verbs.label.search import ShapeSearch
from evalkit.verbs.label.setup import SearchPlan
from evalkit.verbs.tune.search import ROWS_FOR_LABELS

_CHECK_REQUESTS = 6  # about, in the baseline's time, to find a shape's output constraint
_SPARE_SAMPLE_ROWS = 4096  # for the short trials
# The likeliest to be both fast and confirmed go first, as the time for trials may run out.
_TRIAL_ORDER = ("prefilled", "decision", "label-only", "packed-4", "letter")


@dataclass(frozen=True)
class SearchResult:
    """The labeller for the rest of a job, and what is known of its labels."""

    labeller: ModelLabeller
    baseline: ModelLabeller  # whose answers it has taken over
    comparison: Comparison | None = None  # None where it is the baseline
    student_risk: float | None = None  # None where no student is to join


async def search_in_job(opener: Opener, main: ModelLabeller, plan: SearchPlan) -> SearchResult:
    """Find the fastest way to label a queue within the tolerance. `main` asks the user's task."""
    header = opener.record.header
    state = header.search
    if not state or (state.tolerance, state.scope) != (plan.tolerance, main.answers.scope):
        state = header.search = SearchState(tolerance=plan.tolerance, scope=main.answers.scope)
    automatic, skipped = shapes_to_try(main.variant)
    variants = _variants_to_try(main.variant, automatic, plan.named)
    for reason in set(skipped.values()) if not plan.named else ():
        opener.display.note(f"No shorter answer is tried, since {reason}.")
    if variants and (dropped := next(iter(variants.values())).paths_missing_from(main.variant)):
        opener.display.say(f"With --tolerance, the answers may have no {listed(dropped)}")
    with ExitStack() as samples:
        trials = LiveTrials(opener, main, variants, state, samples)
        await trials.stop_early()
        baseline = trials.baseline
        if not plan.tolerance or not opener.queue.rows_with_text:
            return SearchResult(baseline, baseline)
        shapes = [name for name in variants if name != STOP_EARLY]
        if baseline is not main and not plan.named:  # which is no slower
            shapes = [name for name in shapes if name != "label-only"]
        search = ShapeSearch(trials, state, shapes, not skipped and _takes_a_student(main.variant))
        async with opener.record.saving(baseline, is_searching=True):
            await trials.time_baseline()
            shape, comparison = await search.run() or (None, None)
            trials.save_overhead()
        state.has_student = search.student_pays(shape, (comparison and comparison.at_most) or 0.0)
        labeller = await trials.switch_to(shape) if shape else baseline
    risk = search.risk_left if state.has_student else None
    return SearchResult(labeller, baseline, comparison, risk)


def _variants_to_try(
    default: TaskVariant, automatic: list[str], named: TaskVariant | None
) -> dict[str, TaskVariant]:
    """Return the variants that the task can take: of the automatic shapes, or the named one."""
    variants = {}
    for shape in (STOP_EARLY, *(() if named else _TRIAL_ORDER)):
        if shape in automatic:
            with suppress(UnsupportedShape):
                variants[shape] = replace(default.shaped(shape), name=shape)
    if named:
        named = named.with_confidence(default.gives_confidence)
        variants[named.name] = replace(named, reads_fences=True)
    return variants


def _takes_a_student(variant: TaskVariant) -> bool:
    """Return whether a student can give all that the job writes."""
    from evalkit.verbs.label.cascade.steps import require_single_labels

    try:
        require_single_labels(variant)
    except InputError:
        return False
    return not variant.gives_confidence


class LiveTrials:
    """The `JobTrials` of a real job. Every answer is in the journal, so none is asked twice."""

    def __init__(
        self,
        opener: Opener,
        main: ModelLabeller,
        variants: dict[str, TaskVariant],
        state: SearchState,
        resources: ExitStack,
    ) -> None:
        self.baseline = main
        self.rows = opener.queue.rows_with_text
        self.distinct_rows = self.sample_size = self.concurrency = 0
        self.baseline_rate = 0.0
        self._opener = opener
        self._variants = variants
        self._state = state
        self._resources = resources
        self._samples: dict[int, QueueSample] = {}  # by pack size
        self._labellers: dict[str, ModelLabeller] = {}
        self._saved_at = clock.now()
        self._saved_answers = 0  # the baseline's, by then

    @property
    def rows_left(self) -> int:
        return max(self.distinct_rows - self.baseline.answers.valid, 0)

    @property
    def overhead_s(self) -> float:
        self.save_overhead()
        return self._state.overhead_s

    @property
    def latency_s(self) -> float:
        return self.baseline.alone_s

    def checking_s(self, shape: str) -> float:
        return _CHECK_REQUESTS * self.latency_s * self._variants[shape].shape.needs_a_constraint

    def rate(self, shape: str) -> float:
        labeller = self._labellers[shape]
        return labeller.newly_valid / max(labeller.asking_s, INSTANT_S)

    def pack_size(self, shape: str) -> int:
        return self._variants[shape].pack_size

    def save_overhead(self) -> None:
        """Add to the overhead the time since it was last saved, less that of the job's own rows."""
        answers = self.baseline.newly_valid
        if self.baseline_rate:
            useful_s = (answers - self._saved_answers) / self.baseline_rate
            self._state.overhead_s += max(clock.now() - self._saved_at - useful_s, 0)
        self._saved_at = clock.now()
        self._saved_answers = answers

    async def stop_early(self) -> None:
        """Make `stop-early` the baseline, if the task and the server can take it."""
        main = self.baseline
        variant = self._variants.get(STOP_EARLY)
        if variant and variant.has_labels_of(main.variant) and await self._checked(STOP_EARLY):
            self._state.trials[STOP_EARLY].status = "confirmed"
            self.baseline = await self._opener.open_variant(main, variant, "")
            self.baseline.adopt_answers(main)

    async def time_baseline(self) -> None:
        """Have the baseline label random rows, until its concurrency and its rate are known."""
        baseline = self.baseline
        controller = baseline.controller
        sample = self._sample_for(baseline)
        self.distinct_rows = sample.distinct_rows
        self.sample_size = sample.size
        statuses = (
            found.status for name, found in self._state.trials.items() if name != STOP_EARLY
        )

        def is_untimed(_: Row) -> bool:
            if controller:
                return controller.rate is None
            return baseline.asked < max(ROWS_FOR_LABELS, 3 * baseline.concurrency)

        if "confirmed" not in statuses:
            random_rows = (drawn.pack[0] for drawn in sample.rows(range(sample.size // 2)))
            rows = chain(random_rows, baseline.all_rows())
            with self._opener.display.showing(baseline, "Timing the baseline", self.rows):
                await baseline.label([takewhile(is_untimed, rows)])
        self.save_overhead()
        self.concurrency = baseline.condition.concurrency
        mean_rate = baseline.asked / max(baseline.asking_s, INSTANT_S)
        self.baseline_rate = (controller and controller.rate) or mean_rate

    async def open(self, shape: str) -> SampledAnswers | None:
        if shape not in self._labellers:
            self._opener.display.say(f"Trying {shape} against the baseline on rows of this file")
            if (variant := await self._checked(shape)) is None:
                return None
            self._labellers[shape] = await self._opener.open_variant(
                self.baseline, variant, "trial"
            )
        labeller = self._labellers[shape]
        return JobAnswers(
            self._sample_for(labeller),
            labeller,
            self.baseline,
            iter(()),
            keeps_reference=True,
        )

    async def switch_to(self, shape: str) -> ModelLabeller:
        """Return the labeller of a confirmed shape, which has the baseline's answers as its own."""
        baseline = self.baseline
        await baseline.check_before_writing()
        variant = self._labellers[shape].variant
        purpose = f"after the baseline {self._state.scope}"
        labeller = await self._opener.open_variant(baseline, variant, purpose)
        labeller.adopt_answers(baseline)
        return labeller

    async def _checked(self, shape: str) -> TaskVariant | None:
        """Return a shape's variant with its output constraint, or None if the server has none."""
        trials = self._state.trials
        variant = self._variants[shape]
        if shape not in trials:
            try:
                form = await self.baseline.find_form(variant)
            except UnsupportedShape as error:
                reason = self.baseline.session.settings.secrets.scrub(str(error))
                trials[shape] = ShapeTrial(status="unsupported", reason=reason)
            else:
                trials[shape] = ShapeTrial(status="untried", form=form)
        if trials[shape].status == "unsupported":
            return None
        return variant.constrained(trials[shape].form)

    def _sample_for(self, labeller: ModelLabeller) -> QueueSample:
        """Return the job's random rows, each with the pack that a labeller would send it in."""
        if (pack_size := labeller.variant.pack_size) not in self._samples:
            size = most_rows(self._state.tolerance) + _SPARE_SAMPLE_ROWS
            sample = QueueSample(self._opener.queue, labeller, size, None)
            self._samples[pack_size] = self._resources.enter_context(closing(sample))
        return self._samples[pack_size]
