"""Choose the setup that labels a queue, from the flags or from a run, and plan its check."""

import dataclasses
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from evalkit.analysis.scoring import expected_model, failed_if_other_model, predictions_in
from evalkit.data.panel import LoadedPanel
from evalkit.data.queue import Queue, QueueSource
from evalkit.data.sources.table import is_position
from evalkit.errors import InputError
from evalkit.execution.concurrency import START_CONCURRENCY
from evalkit.servers.model_check import KnownAnswers, answers_in
from evalkit.store.journal import Entry, key_of
from evalkit.store.manifest import BackendFacts
from evalkit.store.race import Backend, Condition, Load, Setup
from evalkit.store.reader import StoredRow, StoredRun
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant
from evalkit.text import listed
from evalkit.verbs.label.backlog import EntryFormat
from evalkit.verbs.label.result import Basis
from evalkit.verbs.race.plan import (
    Plan,
    apply_choice,
    panel_of,
    plan_classification,
    plan_on,
    refuse_tests,
    with_measured_settings,
)
from evalkit.verbs.race.race_file import RaceInput

if TYPE_CHECKING:
    from evalkit.analysis.compare import Comparison
    from evalkit.analysis.decision import Decision


@dataclass(frozen=True)
class TunedAnswers:
    """The answers that a tune's winner has given, which a job need not ask for again."""

    run: StoredRun
    winner: Condition

    def is_of_queue(self, queue_digest: str) -> bool:
        """Return whether the tune drew its rows from this very queue."""
        return bool(self.run.manifest.tune and self.run.manifest.tune.queue_digest == queue_digest)

    def entries(
        self, variant: TaskVariant, model: str | None, queue_digest: str
    ) -> Iterator[Entry]:
        """Yield the valid answers. Those of a pack count only for the file whose pack it is."""
        stored_as = EntryFormat(variant)
        is_packed = variant.pack_size > 1
        if is_packed and not self.is_of_queue(queue_digest):
            return
        keys = self._keys(variant)
        for stored in self.run.passes:
            is_own = stored.start.condition == self.winner and not stored.end.server_away
            if is_own and not (is_packed and stored.start.stage in ("panel", "long")):
                for response in stored.scored:
                    for found in predictions_in(failed_if_other_model(response, model), variant):
                        if found.outcome == "valid" and found.row in keys:
                            yield stored_as.entry(keys[found.row], found)

    def _keys(self, variant: TaskVariant) -> dict[str, bytes]:
        """Return each row's journal key. A row stored without its text has one for one template."""
        panel = self.run.panel
        assert panel
        keys = {row: key_of(prompt) for row, prompt in variant.prompts.items()}
        if variant.task.template == panel.variant.task.template:
            for row in panel.items:
                if isinstance(row, StoredRow) and row.key:
                    keys[row.id] = bytes.fromhex(row.key)
        return keys


@dataclass(frozen=True)
class JobSetup:
    """The setup that labels a queue, and what a run measured of it."""

    plan: Plan  # of its backend, and of the reference's
    condition: Condition
    measured: BackendFacts | None = None
    measured_rate: float | None = None
    reply_model: str | None = None  # as the run's replies name it
    warnings: list[str] = field(default_factory=list)
    tuned: TunedAnswers | None = None
    known: KnownAnswers | None = None  # the run's answers, to tell whether the model is the same
    known_at: int | None = None  # the concurrency that gave them
    adapts: bool = False  # its concurrency is only the one to start at
    adds_confidence: bool = False  # to a variant that lacks it

    @property
    def backend(self) -> Backend:
        """The backend that gets the requests."""
        return self.plan.race.backends[self.condition.backend]

    @cached_property
    def variant(self) -> TaskVariant:
        """The variant of the task that is sent."""
        variant = self.plan.task_variant(self.condition.variant)
        if self.adds_confidence:
            return variant.with_confidence(True)
        return variant

    def paths_missing_in(self, variant: TaskVariant) -> list[str]:
        """Return the parts of the task's answer that a variant leaves out."""
        assert self.plan.panel
        return variant.paths_missing_from(self.plan.panel.variant)

    def with_confidence(self) -> "JobSetup":
        """Return this setup with a confidence for each label.

        A run that did not ask for one has neither the rate nor the answers for it.
        """
        if self.variant.gives_confidence:
            return self
        self.variant.with_confidence(True)  # raises now if the label can have none
        return dataclasses.replace(self, adds_confidence=True, measured_rate=None, tuned=None)


@dataclass(frozen=True)
class CheckPlan:
    """How a setup's labels are to be confirmed on the queue."""

    basis: Basis
    reference: Condition | None = None
    setup: JobSetup | None = None  # the reference's; None where nothing is compared
    stands_in: bool = False  # it is the backend's own default task, as the run's was not given
    tolerance: float = 0.0
    is_at_another_load: bool = False  # than the run chose
    search: "SearchPlan | None" = None  # with --tolerance, which then settles the setup
    by_the_tune: dict[str, "Comparison"] = field(default_factory=dict)  # by its queue's digest


@dataclass(frozen=True)
class SearchPlan:
    """What `label --tolerance` may try in place of the user's own task."""

    tolerance: float
    named: TaskVariant | None = None  # the only shape to test, if the user named one


def plan_search(choice: JobSetup, tolerance: float) -> tuple[JobSetup, SearchPlan]:
    """Return the baseline and the plan of a search. A named shape is tested against the default."""
    if tolerance >= 1:
        raise InputError("a --tolerance of 100% would keep no label: give a lower one, such as 5%")
    named = choice.variant
    if named.task.shape == "default":
        return choice, SearchPlan(tolerance)
    baseline = setup_on(choice.plan, Setup(choice.condition.backend, DEFAULT_VARIANT))
    if not named.shaped("default").has_same_requests(baseline.variant):
        raise InputError(
            f"--tolerance compares a shape with the panel's own task, and {named.name} changes "
            "more than the shape: leave out one of the two"
        )
    return baseline, SearchPlan(tolerance, named)


def setup_from_settings(given: RaceInput, panel: LoadedPanel | None) -> JobSetup:
    """Return the setup that the settings name, which must be one backend and one variant."""
    race = given.race
    if race.panel is None and panel is None:
        raise InputError("say how to label: give --labels, --use RUN, or --panel")
    for kind, names in (("backend", race.backends), ("variant", race.variants)):
        if len(names) > 1:
            raise InputError(
                f"one {kind} labels a queue, not {', '.join(names)}: name one with --{kind}, "
                "or let --use RUN choose"
            )
    plan = plan_on(given, panel or panel_of(race))
    refuse_tests(plan, "label")
    name = next(iter(race.backends))
    for variant, reason in plan.skipped.items():
        raise InputError(f"the task cannot take {variant}: {reason}")
    return setup_on(plan, Setup(name, list(plan.variants)[-1]))


def setup_on(plan: Plan, setup: Setup) -> JobSetup:
    """Return a setup at its backend's highest concurrency, or at one that adapts for `auto`."""
    levels = plan.race.levels_of(setup.backend)
    load = Load(levels[-1] if levels else START_CONCURRENCY)
    return JobSetup(plan, setup.under(load), adapts=not levels)


def setup_from_run(
    given: RaceInput, run: StoredRun, decision: "Decision", *, is_load_given: bool
) -> JobSetup:
    """Apply a run's decision to the given server. With `is_load_given`, the job has its own -c."""
    best = decision.condition
    manifest = run.manifest
    applied, (condition,) = apply_choice(run, [best], given)
    name = condition.backend
    load = best.load
    if is_load_given:
        if not (levels := given.race.levels_of(name)):
            raise InputError(
                "with --use, the labels are checked at one concurrency: give a number with -c, or "
                "leave -c out for the run's"
            )
        load = Load(levels[-1])
    elif load.rate:
        raise InputError("the run measured arrivals, and a queue needs a concurrency: give -c N")
    backend = msgspec.structs.replace(applied.race.backends[name], concurrency=[load.concurrency])
    backends = {name: backend}
    reference = (decision.reference or best).backend
    if reference in (given.race.backends.keys() & manifest.backends) - {best.backend, name}:
        measured = manifest.race.backends[reference]
        backends[reference] = with_measured_settings(measured, given.race.backends[reference])
    given = given.with_race(backends=backends)
    if "cache" not in given.stated:
        given = given.with_race(cache=manifest.race.cache)

    then = manifest.race.backends[best.backend]
    warnings = []
    if load != best.load:
        warnings.append(f"the run chose {best.load}, and another concurrency can change labels")
    if len(backend.urls) != len(then.urls):
        warnings.append(f"the run measured {len(then.urls)} replicas, not {len(backend.urls)}")
    if backend.max_per_minute != then.max_per_minute:
        warnings.append("max_per_minute is not the run's")
    rate = None if warnings else decision.valid_per_s
    if name != best.backend and best.backend in manifest.settings:
        warnings.append(f"the run chose {best.backend}: check that this server has those settings")
    if any(caveat.code == "nothing_confirmed" for caveat in decision.caveats):
        warnings.append("the tune confirmed nothing faster, so its baseline is used")

    setup = JobSetup(
        plan=plan_classification(given, run),
        condition=condition.setup.under(load),
        measured=manifest.backends[best.backend],
        measured_rate=rate,
        reply_model=_reply_model(run, best.backend),
        warnings=warnings,
        tuned=TunedAnswers(run, best) if manifest.tune and load == best.load else None,
    )
    alike = []
    if decision.reference and decision.confirmed_by == "labels" and reference == best.backend:
        alike = [decision.reference.setup]
    setup = _with_known_answers(setup, run, best, alike)
    if run.panel and run.panel.variant.gives_confidence:  # which the fastest variant may lack
        return setup.with_confidence()
    return setup


def plan_file_check(
    choice: JobSetup, run: StoredRun, decision: "Decision", tolerance: float, *, verify: bool
) -> CheckPlan:
    """Choose what the queue's labels are compared with. Raises InputError if nothing can be."""
    best = decision.condition
    measured = decision.reference
    assert measured

    sent = best.setup.under(choice.condition.load)
    is_more_accurate = measured != decision.baseline and not decision.stands_in
    if decision.confirmed_by == "accuracy":
        if sent == best:
            return CheckPlan("chosen_for_accuracy", measured)
        measured = best  # it has labels of its own, which another concurrency must keep
    if sent == best and decision.confirmed_by == "construction":
        return CheckPlan("chosen_for_accuracy" if is_more_accurate else "construction", measured)
    if sent == measured or (
        sent == best and best.setup == measured.setup and not decision.is_provisional
    ):
        if is_more_accurate:
            return CheckPlan("chosen_for_accuracy", measured)
        return CheckPlan("is_reference" if sent == measured else "confirmed_concurrency", measured)
    if not verify or tolerance >= 1:
        if decision.is_provisional:
            choice.warnings.append(f"{best} is not yet shown to give the baseline's labels")
        return CheckPlan("skipped", measured)
    reference = measured
    measured_on = measured.backend
    if reference.backend == best.backend:
        reference = reference.on(choice.condition.backend)
    elif reference.backend not in choice.plan.race.backends.keys() - {choice.condition.backend}:
        if decision.is_provisional and reference.is_recorded:
            raise InputError(
                f"{best} is not yet shown to keep the labels of {reference}: race them on a larger "
                "panel, or add --no-verify"
            )
        if decision.is_provisional:
            raise InputError(
                f"{best} is not yet shown to keep the labels of {reference.backend}, which is not "
                f"given: add --backend {reference.backend}=URL for the check, or --no-verify"
            )
        if best.variant == DEFAULT_VARIANT and sent == best:
            return CheckPlan("no_reference", measured)
        reference = Condition(choice.condition.backend, DEFAULT_VARIANT, best.load)
        measured_on = best.backend
    if reference.load.rate:
        is_own_setup = reference.setup == choice.condition.setup
        reference = reference.setup.under(Load(1) if is_own_setup else choice.condition.load)
    facts = run.manifest.backends[measured_on]
    reply_model = _reply_model(run, measured_on)
    setup = JobSetup(choice.plan, reference, facts, reply_model=reply_model)
    if measured_on != best.backend:
        setup = _with_known_answers(setup, run, measured)
    plan = CheckPlan(
        "rows", reference, setup, measured_on != measured.backend, tolerance, sent != best
    )
    tune = run.manifest.tune
    found = decision.labels
    # A tune that ran out of rows or time may have left a rare label in doubt.
    is_within = found and (found.at_most or 1) <= tolerance and not found.labels_in_doubt
    if tune and tune.queue_digest and found and is_within and not choice.warnings:
        plan.by_the_tune[tune.queue_digest] = dataclasses.replace(found, tolerance=tolerance)
    return plan


def _with_known_answers(
    setup: JobSetup, run: StoredRun, measured: Condition, alike: Collection[Setup] = ()
) -> JobSetup:
    """Give a setup the answers that it gave in a run, under the name and the load it had there."""
    variants = run.manifest.backends[measured.backend].as_asked(run.variants)
    known = answers_in(run.passes, variants, measured, alike)
    return dataclasses.replace(setup, known=known, known_at=measured.concurrency or 1)


def _reply_model(run: StoredRun, backend: str) -> str | None:
    identity = run.manifest.backends[backend].identity
    passes = (stored for stored in run.passes if stored.start.condition.backend == backend)
    replies = (response for stored in passes for response in stored.scored)
    return expected_model(identity.model if identity else None, replies)


def with_tuned_columns(queue: QueueSource, run: StoredRun) -> tuple[QueueSource, list[str]]:
    """Give a queue the text columns that a tune was given, if it has them and names none itself.

    A column's position means the same only in the tune's own file. Also return any warning.
    """
    columns = run.manifest.tuned_columns
    tune = run.manifest.tune
    is_its_file = False
    if tune and tune.queue.path and isinstance(queue.source, str | os.PathLike):
        is_its_file = Path(queue.source).name == Path(tune.queue.path).name
    if queue.columns or queue.has_requests or not columns or not run.panel:
        return queue, []
    warning = (
        f"the tune read --text {listed(columns)}, but this file's labels are for its column "
        f"{listed(list(run.panel.items[0].fields))}: if that is the wrong one, give --text"
    )
    if any(map(is_position, columns)) and not is_its_file:
        return queue, [warning]
    tuned = replace(queue, text=columns)
    try:
        Queue(replace(tuned, limit=1), list(run.panel.items[0].fields)).scan(lambda _: None)
    except InputError:
        return queue, [warning]
    return tuned, []
