"""The steps of `label`: read the queue, check the server and the setup, label, and write."""

import os
from array import array
from collections.abc import Iterable
from contextlib import (
    ExitStack,
    closing,
)
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import msgspec

from evalkit import clock
from evalkit.analysis.compare import ALPHA, Comparison
from evalkit.data.queue import Queue, QueueSource
from evalkit.errors import InputError, suggest
from evalkit.execution.scheduler import Executor
from evalkit.execution.spending import require_prices
from evalkit.execution.workers import open_executor
from evalkit.stderr import Progress
from evalkit.store.race import Condition, Prices
from evalkit.task.answers import field_of
from evalkit.task.schema import properties_of
from evalkit.task.variant import TaskVariant
from evalkit.text import counted, figure
from evalkit.verbs.label.backlog import Row, a_few_at_a_time
from evalkit.verbs.label.file_check import SHARED_RISK, first_block, verify
from evalkit.verbs.label.labeller import JobContext, ModelLabeller
from evalkit.verbs.label.opening import JobDisplay, Opener
from evalkit.verbs.label.output import (
    AnswerSource,
    JobOptions,
    JobRecord,
    Output,
    open_record,
    require_a_format,
)
from evalkit.verbs.label.result import STUDENT, JobResult
from evalkit.verbs.label.server_check import place_of, task_digest
from evalkit.verbs.label.setup import CheckPlan, JobSetup, highest_load
from evalkit.verbs.race.plan import plan_like
from evalkit.verbs.race.race_file import RaceInput
from evalkit.verbs.race.steps import resumable

if TYPE_CHECKING:
    from evalkit.verbs.label.cascade.steps import Cascade


def estimate_cost(labeller: ModelLabeller, rows: Iterable[Row], prices: Prices) -> float | None:
    """Price each distinct prompt that has no answer, by the tokens that the preflight counted.

    Return None if it counted none.
    """
    import numpy as np

    variant = labeller.variant
    if not (setup := labeller.server.facts.setups[variant.name]).counted:
        return None
    keys = bytearray()
    sizes = array("q")
    sendable = (row for row in rows if not row.outcome)
    for some in a_few_at_a_time(sendable):
        known = labeller.answers.get([row.key for row in some])
        for row in (row for row in some if row.key not in known):
            keys += row.key[:8]
            sizes.append(len(row.prompt.encode()))
    if not sizes:
        return 0.0
    distinct = np.unique(np.frombuffer(keys, np.int64), return_index=True)[1]
    empty = variant.empty_request()
    prompt = setup.prompt_tokens(empty.size + variant.pack_size * np.take(sizes, distinct).mean())
    output = fmean(counts.output for counts in setup.counted)
    cached = min(max(counts.cached for counts in setup.counted), prompt)
    requests = len(distinct) / variant.pack_size + labeller.watch.requests_after(len(distinct))
    return float(requests * prices.of(prompt, output, cached))


@dataclass(frozen=True)
class CascadePlan:
    """A job's first stage, and the share of labels that may change in all."""

    backend: JobSetup | None  # None for a student
    tolerance: float


def split_backends(given: RaceInput, first_stage: str | None) -> tuple[RaceInput, RaceInput | None]:
    """Return the race without the first stage's backend, and one of that backend alone, if any."""
    backends = given.race.backends
    if first_stage is not None and STUDENT in backends:
        raise InputError(f"with --cascade, no backend can be named {STUDENT}: rename it")
    if first_stage is None or (first_stage not in backends and first_stage.lower() == STUDENT):
        return given, None
    if first_stage not in backends:
        raise InputError(
            "--cascade takes student, or the name of a cheaper backend, as in --backend cheap=URL "
            f"--cascade cheap; {suggest(first_stage, [STUDENT, *backends])}"
        )
    if not (others := {name: backends[name] for name in backends if name != first_stage}):
        raise InputError(f"{first_stage} is the first stage, so give the model as another backend")
    return (
        given._replace(race=msgspec.structs.replace(given.race, backends=others)),
        given._replace(
            race=msgspec.structs.replace(given.race, backends={first_stage: backends[first_stage]})
        ),
    )


def plan_cascade(choice: JobSetup, first: RaceInput | None, tolerance: float) -> CascadePlan:
    """Plan a cascade before a setup. Raises InputError if the task cannot take one."""
    _require_single_labels(choice.variant)
    if not 0 < tolerance < 1:
        raise InputError("a cascade changes some labels, so it needs a tolerance between 0 and 1")
    if first is None:
        return CascadePlan(None, tolerance)
    (name,) = first.race.backends
    condition = Condition(name, choice.condition.variant, highest_load(first, name))
    return CascadePlan(
        JobSetup(plan_like(first, choice.plan), condition).with_confidence(), tolerance
    )


def _require_single_labels(variant: TaskVariant) -> None:
    """Raise InputError if a field is a set, or the label is free text."""
    for field in variant.fields:
        if field.is_set:
            raise InputError(f"a cascade takes one label for each field, and {field.path} is a set")
    schema = variant.schema
    label = variant.task.label
    own = (found for found in properties_of(schema, label) if found.path == label)
    if not any(field_of(schema, found)[1] for found in own):
        raise InputError(f"a cascade takes labels from a list, and {label} is not one")


_GO_ON = "what the journal holds is kept; go on with the same command and --resume"


def label_queue(
    choice: JobSetup,
    check: CheckPlan,
    cascade: CascadePlan | None,
    source: QueueSource,
    options: JobOptions,
) -> JobResult:
    """Label every row of a queue into the file `options.output`, keeping a journal."""
    path = options.output
    began = clock.now()
    progress = Progress(quiet=options.quiet)
    require_a_format(path)
    for setup in filter(None, [choice, cascade.backend if cascade else None]):
        require_prices(options.max_cost, setup.plan.race.backends)
    folder = source.source if isinstance(source.source, str | os.PathLike) else None
    if folder and Path(folder).expanduser().resolve() in path.resolve().parents:
        raise InputError(f"{path} would be read as a part of {folder}: write it elsewhere")
    with ExitStack() as stack:
        record = stack.enter_context(open_record(options, began))
        assert choice.plan.panel
        queue = Queue(source, list(choice.plan.panel.items[0].fields))
        output = Output(path, queue, choice.variant, options.answers, is_cascade=bool(cascade))
        stack.enter_context(closing(output))
        queue.read_through(lambda batch: output.writer.look_at(batch.whole))
        if options.is_temporary:  # with no output to go by, the same rows and setup are one job
            rows = sum(hash(tuple(texts)) for _, texts in queue.texts())  # in any order
            place = place_of(choice.plan, choice.condition.backend)
            record.known_as(f"{rows} {task_digest(choice.variant)} {place} {choice.backend.model}")
        execute, _ = stack.enter_context(open_executor(options.workers, options.ray))
        job = _Job(choice, check, cascade, queue, record, output, execute, progress)
        stack.callback(job.resources.close)
        if options.resume and not record.is_resumed:
            job.display.note(
                f"There was no job to resume in {record.journal.path}, so this one is new."
            )
        if not options.is_temporary or options.answers is None:  # a frame is not converted at all
            job.display.warn([*queue.table.warnings, *output.writer.warnings])
        with resumable(
            path, "call it again to go on" if options.is_temporary else _GO_ON, progress
        ):
            labeller = clock.run(record.ledger.within_the_cap(job.run()))
            if not job.is_stopped:
                output.write(job.final_answers(labeller), record.header.output_digests, record.save)
            if options.is_temporary or (job.is_stopped and not record.is_resumed):
                record.journal.drop_job(record.name)
        return job.summary(labeller, options)


class _Job:
    """A job whose input and output have been checked."""

    def __init__(
        self,
        choice: JobSetup,
        check: CheckPlan,
        cascade: CascadePlan | None,
        queue: Queue,
        record: JobRecord,
        output: Output,
        execute: Executor,
        progress: Progress,
    ) -> None:
        self._choice = choice
        self._check = check
        self._queue = queue
        self._output = output
        self._record = record
        self._header = record.header
        self._context = JobContext(queue.fields, record.header, execute, progress)
        self._cascade_plan = cascade
        self._first_stage = cascade.backend if cascade else None
        self.cascade: Cascade | None = None
        self.resources = ExitStack()  # that the output is written from
        self.display = JobDisplay(choice, progress)
        self._opener = Opener(choice, queue, record, self._context, self.display)
        self._estimate: float | None = None
        self._is_simulated = False  # a first stage is
        self._comparison: Comparison | None = None  # of the setup with the reference

    @property
    def is_stopped(self) -> bool:
        """Whether the labels were compared, and not shown to be kept."""
        return self._comparison is not None and self._comparison.verdict != "pass"

    async def run(self) -> ModelLabeller:
        """Check the server and the setup. If they hold, give every row an outcome."""
        self.display.warn(self._choice.warnings)
        async with self._opener.sessions(self._first_stage):
            labeller = await self._opener.chosen()
            self._say_the_estimate(labeller)
            if self._cascade_plan:
                self.cascade = await self._open_cascade(labeller)
            async with self._record.saving(labeller):
                self._comparison = await self._verify(labeller)
                if self.cascade and not self.is_stopped:
                    await self._run_cascade(self.cascade, labeller)
                elif not self.is_stopped:
                    await self._label_every_row(labeller)
                if not self.is_stopped:
                    await labeller.check_before_writing()
        if not labeller.watch.is_checked:
            self.display.warn(
                ["the server could not be asked at the end whether its model is the same"]
            )
        return labeller

    def final_answers(self, labeller: ModelLabeller) -> AnswerSource:
        """Return the answers to write, and record which of them are a first stage's."""
        if self.cascade is None:
            self._record.journal.drop_cascade(self._written_as)
            return labeller.answers
        self.cascade.commit()
        return self.cascade

    @property
    def _written_as(self) -> str:
        return f"written to {self._record.key}"

    def _say_the_estimate(self, labeller: ModelLabeller) -> None:
        """Say what the rows that are left should cost, if their tokens have a price."""
        if not (prices := self._choice.backend.price_per_million):
            return
        cost = self._estimate = estimate_cost(labeller, labeller.rows(self._queue.texts()), prices)
        if cost is None:
            self.display.say("There is no estimate of the cost, as no preflight has counted tokens")
        elif cost:
            besides = " without the cascade" if self._cascade_plan else ""
            share = max(self._record.ledger.left(), 0) / cost
            short = f"; --max-cost covers about {share:.0%} of that" if share < 1 else ""
            self.display.say(f"The rows' tokens should cost about {figure(cost)}{besides}{short}")

    def _is_as_tuned(self, labeller: ModelLabeller) -> bool:
        """Return whether a tune has confirmed this setup, on this server and this file."""
        return not labeller.server.unlike_the_run and self._queue.digest in self._check.by_the_tune

    def _checking_for_the_cascade_s(self, labeller: ModelLabeller) -> float:
        """Return the part of the check's time that a job without a cascade might not have taken."""
        if not (found := self._comparison) or not found.rows:
            return 0.0
        anyway = 0 if self._is_as_tuned(labeller) else first_block(found.tolerance)
        return self._header.checking_s * max(1 - anyway / found.rows, 0)

    async def _verify(self, labeller: ModelLabeller) -> Comparison | None:
        """Confirm the setup on the file's rows, unless a tune has, or there is no reference."""
        plan = self._check
        # A tune's bound has used all of the risk, and leaves none for a cascade.
        if self._is_as_tuned(labeller) and not self.cascade:
            self._check = replace(plan, basis="tune")
            return plan.by_the_tune[self._queue.digest]
        if plan.setup is None or not self._queue.rows_with_text:
            return None
        self.display.say(
            f"Checking {self._choice.condition} against {plan.reference} on rows of this file"
        )
        reference = await self._opener.other(plan.setup, labeller, f"reference {plan.reference}")
        pack_around = self.cascade.pack_around if self.cascade else None
        return await verify(self._queue, labeller, reference, self._context, plan, pack_around)

    async def _label_every_row(self, labeller: ModelLabeller) -> None:
        queue = self._queue
        title = self._title(labeller)
        answers = max(labeller.answers.valid - self._opener.of_another_file, 0)
        self.display.say(title + self.display.forecast(labeller, queue.rows_with_text, answers))
        with self.display.showing(labeller, title, queue.rows):
            await labeller.label([self._output.noting_keys(labeller.rows(queue.texts()))])

    def _title(self, labeller: ModelLabeller) -> str:
        title = f"Labelling {counted(self._queue.rows, 'row')}: {self._choice.condition}"
        return title + (", SIMULATED" if labeller.server.is_simulated or self._is_simulated else "")

    async def _open_cascade(self, model: ModelLabeller) -> "Cascade":
        """Check the first stage's server, if it has one, and index the queue's prompts."""
        from evalkit.verbs.label.cascade.first_stage import CheaperBackend, FirstStage, Student
        from evalkit.verbs.label.cascade.stage import Prompts
        from evalkit.verbs.label.cascade.steps import Cascade, WrittenRows

        assert self._cascade_plan
        first: FirstStage = Student()
        if self._first_stage:
            with self._record.waiting_for_the_first_stage():
                cheaper = await self._opener.other(self._first_stage, model, "first stage")
            first = CheaperBackend(cheaper)
            self._is_simulated = cheaper.server.is_simulated
        to_render, own = tee(self._queue.texts())
        rows = zip(self._output.noting_keys(model.rows(to_render)), own, strict=True)
        prompts = Prompts((row, texts) for row, (_, texts) in rows)
        self.resources.enter_context(closing(prompts))
        digest = self._header.first_model_digest or model.server.model_digest
        as_begun = replace(model.server, model_digest=digest)
        answers = self._opener.answers(as_begun, f"{first.name}, {self._written_as}", more_values=1)
        written = WrittenRows(answers, self._written_as, prompts, self._cascade_plan.tolerance)
        return Cascade(first, model, prompts, written, as_begun.scope())

    async def _run_cascade(self, cascade: "Cascade", model: ModelLabeller) -> None:
        """Label with the part of the tolerance and the risk that the setup's own check has left."""
        assert self._cascade_plan
        tolerance = self._cascade_plan.tolerance
        risk = ALPHA
        if self._comparison:
            tolerance = max(tolerance - (self._comparison.at_most or 0), 0)
            risk = ALPHA - SHARED_RISK
        self.display.say(self._title(model))
        waiting = self._record.waiting_for_the_first_stage
        await cascade.label(
            tolerance,
            risk,
            self.display.say,
            self.display.showing_a_step,
            waiting,
            has_written=bool(self._header.output_digests),
        )

    def summary(self, labeller: ModelLabeller, options: JobOptions) -> JobResult:
        """Sum up the job, once its output is written or its check has stopped it."""
        output = self._output
        header = self._header
        rate = self.display.measured_rate(labeller)
        tally = output.tally
        is_written = not self.is_stopped
        renamed = [
            f"The input has a column {old}, so ours is {new}."
            for old, new in output.added.items()
            if new != old
        ]
        checking_s = self._checking_for_the_cascade_s(labeller)
        cascade = self.cascade.result(header, checking_s) if self.cascade and is_written else None
        first_stage_rows = cascade.first_stage_rows if cascade else 0
        student_rows = 0 if self._first_stage else first_stage_rows
        if (missing := tally.without_confidence - student_rows) > 0:
            self.display.warnings.append(
                f"the confidence of {counted(missing, 'row')} is empty, as the server gave none "
                "that can be trusted"
            )
        if cascade and cascade.changed_at_most > cascade.tolerance + 1e-9:
            self.display.warnings.append(
                "the rows that were written earlier keep their labels, but the file has changed so "
                "that they no longer show the tolerance to be kept. To have the model label them, "
                "resume without --cascade"
            )
        return JobResult(
            output=str(output.path) if is_written and not options.is_temporary else None,
            journal=str(self._record.journal.path),
            simulated=labeller.server.is_simulated or self._is_simulated,
            condition=self._choice.condition,
            settings=dict(self._choice.plan.settings),
            rows=self._queue.rows,
            is_limited=self._queue.is_cut,
            outcomes=dict(tally.outcomes.most_common()),
            labels={field: dict(counts.most_common()) for field, counts in tally.labels.items()},
            added_columns=list(output.added.values()) if is_written else [],
            no_longer_given=self._choice.no_longer_given,
            examples=list(tally.examples.values()),
            min_valid=options.min_valid,
            basis=self._check.basis,
            reference=self._check.reference,
            stands_in=self._check.stands_in,
            check=self._comparison,
            cascade=cascade,
            reused=max(tally.outcomes["valid"] - labeller.newly_valid - first_stage_rows, 0),
            requests=header.requests,
            repeated_requests=header.repeated_requests,
            spent_s=header.spent_s,
            checking_s=header.checking_s,
            forecast_s=(header.rows_asked + labeller.watch.asked) / rate
            if rate and is_written
            else None,
            spent=self._record.ledger.spent,
            estimated_cost=self._estimate,
            warnings=self.display.warnings,
            notes=self.display.notes + renamed + self._queue.table.notes,
        )
