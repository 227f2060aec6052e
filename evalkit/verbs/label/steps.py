"""The steps of `label`: read the queue, check the server and the setup, label, and write."""

import os
from collections import deque
from contextlib import (
    ExitStack,
    closing,
)
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit import clock
from evalkit.analysis.compare import ALPHA, Comparison
from evalkit.data.queue import Queue, QueueSource
from evalkit.errors import InputError
from evalkit.execution.failures import CapReached
from evalkit.execution.spending import require_prices
from evalkit.execution.workers import open_executor
from evalkit.stderr import Progress
from evalkit.store.corrections import WrittenOutput, save_stored
from evalkit.store.costs import Spent
from evalkit.task.variant import shapes_to_try
from evalkit.text import counted, figure
from evalkit.verbs.label.corrections import text_digest
from evalkit.verbs.label.estimate import estimate, prompts_to_count
from evalkit.verbs.label.file_check import SHARED_RISK, verify
from evalkit.verbs.label.labeller import JobContext, ModelLabeller
from evalkit.verbs.label.opening import Opener
from evalkit.verbs.label.output import (
    AnswerSource,
    JobOptions,
    Output,
    PartialAnswers,
    file_digest,
    open_record,
    partial_path,
    require_a_format,
)
from evalkit.verbs.label.result import STUDENT, CallTotals, DryRun, JobResult
from evalkit.verbs.label.server_check import address_digest, task_digest
from evalkit.verbs.label.setup import CheckPlan, JobSetup, SearchPlan
from evalkit.verbs.race.steps import resumable

if TYPE_CHECKING:
    from evalkit.verbs.label.cascade.steps import CascadeJob, CascadePlan


_RESUME_ADVICE = "what the journal holds is kept; go on with the same command and --resume"


def label_queue(
    choice: JobSetup,
    check: CheckPlan,
    cascade: "CascadePlan | None",
    source: QueueSource,
    options: JobOptions,
) -> JobResult | DryRun:
    """Label every row of a queue into the file `options.output`, keeping a journal."""
    path = options.output
    began = clock.now()
    progress = Progress(quiet=options.quiet)
    require_a_format(path)
    require_prices(options.max_cost, choice.plan.race.backends)
    if cascade and cascade.backend:
        require_prices(options.max_cost, cascade.backend.plan.race.backends)
    folder = source.source if isinstance(source.source, str | os.PathLike) else None
    if folder and Path(folder).expanduser().resolve() in path.resolve().parents:
        raise InputError(f"{path} would be read as a part of {folder}: write it elsewhere")
    with ExitStack() as stack:
        record = stack.enter_context(open_record(options, began))
        assert choice.plan.panel
        queue = Queue(source, list(choice.plan.panel.items[0].fields))
        output = Output(path, queue, options.answers)
        stack.enter_context(closing(output))
        queue.scan(lambda batch: output.writer.inspect_batch(batch.whole))
        if options.is_temporary:  # with no output to go by, the same rows and setup are one job
            rows = sum(int.from_bytes(text_digest(t)) for _, t in queue.texts())  # in any order
            place = address_digest(choice.plan, choice.condition.backend)
            record.identify_as(
                f"{rows} {task_digest(choice.variant)} {place} {choice.backend.model}"
            )
            record.reviewed_as = task_digest(choice.variant)
        execute, workers = stack.enter_context(open_executor(options.workers, options.ray))
        context = JobContext(queue, record.header, execute, progress, workers)
        job = _Job(Opener(choice, record, context), check, cascade, output, options)
        stack.callback(job.resources.close)
        if options.is_dry_run:
            return clock.run(job.dry_run())
        if options.resume and not record.is_resumed:
            job.display.note(
                f"There was no job to resume in {record.journal.path}, so this one is new."
            )
        for note in record.notes:
            job.display.note(note)
        if not options.is_temporary or options.answers is None:  # a frame is not converted at all
            job.display.warn([*queue.table.warnings, *output.writer.warnings])
        advice = "call it again to go on" if options.is_temporary else _RESUME_ADVICE
        with resumable(path, advice, progress):
            try:
                labeller = clock.run(record.ledger.within_the_cap(job.run()))
            except CapReached as error:
                raise CapReached(f"{error}{job.write_partial()}") from None
            if not job.is_stopped:
                job.write(labeller)
            if options.is_temporary or (job.is_stopped and not record.is_resumed):
                record.journal.drop_job(record.name)
        return job.summary(labeller)


class _Job:
    """One labelling job: `run` it, `write` its output, and then take its `summary`."""

    def __init__(
        self,
        opener: Opener,
        check: CheckPlan,
        cascade: "CascadePlan | None",
        output: Output,
        options: JobOptions,
    ) -> None:
        self._opener = opener
        self._options = options
        self._choice = opener.choice
        self._check = check
        self._queue = opener.queue
        self._output = output
        self._record = opener.record
        self._header = opener.record.header
        self._cascade_plan = cascade
        self._cascade: CascadeJob | None = None
        self.resources = ExitStack()  # that the output is written from
        self.display = opener.display
        # The batches of one job are paid for once, and their replies name the model.
        self._opener.asks_the_model_again = not (
            options.is_dry_run or (options.is_batch and self._header.is_batching)
        )
        if options.is_dry_run or opener.choice.backend.price_per_million:
            self._opener.prompts_to_count = partial(
                prompts_to_count, opener.choice.variant, opener.queue
            )
        self._confirmed: ModelLabeller | None = None  # whose answers may be written
        self._estimate: float | None = None
        self._comparison: Comparison | None = None  # of the setup with the reference
        self._cascade_risk = ALPHA
        self._written: WrittenOutput | None = None
        self._baseline_answers = 0  # new ones, that another labeller took over

    @property
    def is_stopped(self) -> bool:
        """Whether the labels were compared, and not shown to be kept."""
        return self._comparison is not None and self._comparison.verdict != "pass"

    async def run(self) -> ModelLabeller:
        """Check the server and the setup. If they hold, give every row an outcome."""
        self.display.warn(self._choice.warnings)
        plan = self._cascade_plan
        async with self._opener.sessions(plan.backend if plan else None):
            labeller = await self._opener.open_chosen()
            self._say_the_estimate(labeller)
            if not self._check.setup:
                self._confirmed = labeller
            if self._check.search:
                labeller, plan = await self._search(labeller, self._check.search)
            self._output.set_columns(
                labeller.variant, labeller.condition.backend, is_cascade=bool(plan)
            )
            if plan:
                self._cascade = await plan.open(self._opener, labeller, self._output)
                self.resources.enter_context(closing(self._cascade))
            async with self._record.saving(labeller):
                self._comparison = self._comparison or await self._check_on_the_file(labeller)
                if not self.is_stopped:
                    self._confirmed = labeller
                    await self._label_every_row(labeller)
                    await labeller.check_before_writing()
        if not labeller.watch.is_checked:
            self.display.warn(
                ["the server could not be asked at the end whether its model is the same"]
            )
        return labeller

    async def dry_run(self) -> DryRun:
        """Check the server, and estimate what is left to do."""
        backend = self._choice.backend
        async with self._opener.sessions(None):
            earlier = self._record.ledger.spent.cost or 0.0  # now at this call's prices
            labeller = await self._opener.open_chosen()
        cost = self._record.ledger.spent.cost
        preflight = None if cost is None else cost - earlier
        return DryRun(
            simulated=self._is_simulated(labeller),
            rows=self._queue.rows,
            estimate=estimate(labeller, backend, preflight or 0),
            is_batch=self._options.is_batch,
            is_priced=backend.price_per_million is not None,
            may_cost_less=bool(self._cascade_plan or self._check.search),
            may_cost_more=self._check.setup is not None,
            spent=Spent(cost=preflight),
            warnings=self.display.warnings,
        )

    def write_partial(self) -> str:
        """Write the rows of a job that its cap has stopped. Return any clause that says so."""
        labeller = self._confirmed
        if not labeller or not labeller.answers.valid or self._options.is_temporary:
            return ""
        path = partial_path(self._options.output)
        with closing(Output(path, self._queue, None)) as output:
            output.writer = self._output.writer
            output.set_columns(labeller.variant, labeller.condition.backend, is_cascade=False)
            output.use_corrections(self._record.reviews.corrections)
            deque(output.noting_keys(labeller.all_rows()), 0)
            try:
                output.write(
                    PartialAnswers(labeller.answers),
                    self._header.partial_digests,
                    self._record.save,
                )
            except InputError as error:
                return f"; {error}"
        done = output.counts.outcomes["valid"]
        return f"; {path} has the labels of {done:,} of {counted(self._queue.rows, 'row')}"

    def write(self, labeller: ModelLabeller) -> None:
        """Write the output, with any first stage's answers and any corrections."""
        record = self._record
        output = self._output
        answers: AnswerSource = labeller.answers
        if self._cascade:
            answers = self._cascade.commit()
        else:
            record.journal.drop_cascade(record.written_key)
        self.display.warn(output.use_corrections(record.reviews.corrections))

        def save() -> None:
            record.header.is_batching = False
            written = self._written = output.record(is_simulated=self._is_simulated(labeller))
            save_stored(record.journal, record.reviewed_as, written)
            save_stored(record.journal, record.reviewed_as, record.reviews)
            record.save()

        output.write(answers, record.header.output_digests, save)
        outdated = partial_path(output.path)
        if outdated.is_file() and file_digest(outdated) in record.header.partial_digests:
            outdated.unlink()

    async def _search(
        self, main: ModelLabeller, plan: SearchPlan
    ) -> "tuple[ModelLabeller, CascadePlan | None]":
        """Find the fastest way within the tolerance: a labeller, and perhaps a student."""
        from evalkit.verbs.label.trials import search_in_job

        found = await search_in_job(self._opener, main, plan)
        reference = main.condition.setup.under(found.baseline.condition.load)
        self._check = replace(self._check, reference=reference)
        if found.comparison:
            self._check = replace(self._check, basis="rows")
            self._comparison = found.comparison
            self._baseline_answers = found.baseline.newly_valid
        if found.student_risk is None:
            return found.labeller, None
        from evalkit.verbs.label.cascade.steps import CascadePlan

        self._cascade_risk = found.student_risk
        return found.labeller, CascadePlan(None, plan.tolerance)

    def _say_the_estimate(self, labeller: ModelLabeller) -> None:
        """Say what the rows that are left should cost, if their tokens have a price."""
        if not self._choice.backend.price_per_million:
            return
        found = estimate(labeller, self._choice.backend)
        cost = self._estimate = found.cost(is_batch=self._options.is_batch)
        if cost is None:
            self.display.say("There is no estimate of the cost, as no preflight has counted tokens")
        elif cost:
            line = f"The rows' tokens should cost about {figure(cost)}"
            if self._cascade_plan:
                line += " without the cascade"
            elif self._check.search:
                line += " with no shorter answer"
            if (share := max(self._record.ledger.left(), 0) / cost) < 1:
                line += f"; --max-cost covers about {share:.0%} of that"
            self.display.say(line)

    def _is_as_tuned(self, labeller: ModelLabeller) -> bool:
        """Return whether a tune has confirmed this setup, on this server and this file."""
        return not labeller.server.unlike_the_run and self._queue.digest in self._check.by_the_tune

    async def _check_on_the_file(self, labeller: ModelLabeller) -> Comparison | None:
        """Confirm the setup on the file's rows, unless a tune has, or there is no reference."""
        plan = self._check
        # A tune's bound has used all of the risk, and leaves none for a cascade.
        if self._is_as_tuned(labeller) and not self._cascade:
            self._check = replace(plan, basis="tune")
            return plan.by_the_tune[self._queue.digest]
        if plan.setup is None or not self._queue.rows_with_text:
            return None
        self.display.say(
            f"Checking {self._choice.condition} against {plan.reference} on rows of this file"
        )
        reference = await self._opener.open_other(
            plan.setup, labeller, f"reference {plan.reference}"
        )
        self._cascade_risk = ALPHA - SHARED_RISK
        pack_around = self._cascade.cascade.pack_around if self._cascade else None
        return await verify(labeller, reference, plan, pack_around)

    async def _label_every_row(self, labeller: ModelLabeller) -> None:
        queue = self._queue
        setup = labeller.condition.setup if labeller.controller else labeller.condition
        title = f"Labelling {counted(queue.rows, 'row')}: {setup}"
        if self._is_simulated(labeller):
            title += ", SIMULATED"
        if self._cascade:
            self.display.say(title)
            await self._cascade.label(self._comparison, self._cascade_risk)
            return
        answers = max(labeller.answers.valid - self._opener.answers_to_other_files, 0)
        self.display.say(title + self.display.forecast(labeller, queue.rows_with_text, answers))
        if self._options.is_batch:
            from evalkit.verbs.label.batching import label_in_batches  # the SDK is slow to load

            await label_in_batches(labeller, self._opener, cancels=self._options.cancels)
        with self.display.showing(labeller, title, queue.rows):
            await labeller.label([self._output.noting_keys(labeller.all_rows())])

    def _is_simulated(self, labeller: ModelLabeller) -> bool:
        return labeller.server.is_simulated or bool(self._cascade and self._cascade.is_simulated)

    def _writing_share(self, labeller: ModelLabeller) -> float | None:
        """Return the share of the preflight's request that went to writing the answer.

        It is None unless the job sent the user's own task, and a search could have shortened that.
        """
        setup = labeller.server.facts.setups[labeller.variant.name]
        is_plain = self._check.basis == "no_run" and labeller.variant.shape_name == "default"
        if (
            not is_plain
            or self._cascade
            or self._options.is_batch
            or not shapes_to_try(labeller.variant)[0]
        ):
            return None
        if setup.first_token_s and setup.latency_s:
            return 1 - setup.first_token_s / setup.latency_s
        return None

    def summary(self, labeller: ModelLabeller) -> JobResult:
        """Sum up the job, once its output is written or its check has stopped it."""
        options = self._options
        output = self._output
        header = self._header
        rate = self.display.measured_rate(labeller)
        counts = output.counts
        before = self._record.earlier_calls
        is_written = not self.is_stopped
        renamed = [
            f"The input has a column {old}, so ours is {new}."
            for old, new in output.added.items()
            if new != old
        ]
        cascade = None
        first_stage_rows = student_rows = 0
        if self._cascade and is_written:
            cascade = self._cascade.result(self._comparison, self._is_as_tuned(labeller))
            first_stage_rows = cascade.first_stage_rows
            if cascade.first_stage == STUDENT:
                student_rows = first_stage_rows
        new_rows = labeller.newly_valid + self._baseline_answers + first_stage_rows
        forecast_s = None
        if rate and is_written and not options.is_batch:
            forecast_s = (header.rows_asked + labeller.watch.asked) / rate
        if (missing := counts.without_confidence - student_rows) > 0:
            self.display.warnings.append(
                f"the confidence of {counted(missing, 'row')} is empty, as the server gave none "
                "that can be trusted"
            )
        return JobResult(
            output=str(output.path) if is_written and not options.is_temporary else None,
            journal=str(self._record.journal.path),
            simulated=self._is_simulated(labeller),
            condition=labeller.condition,
            settings=dict(self._choice.plan.settings),
            rows=self._queue.rows,
            is_batch=self._options.is_batch,
            is_limited=self._queue.is_cut,
            outcomes=dict(counts.outcomes.most_common()),
            labels={field: dict(rows.most_common()) for field, rows in counts.labels.items()},
            tags={field: dict(rows.most_common()) for field, rows in counts.tags.items()},
            reviewed=len(output.corrections),
            reviewed_as=self._record.reviewed_as,
            written=self._written if self._options.is_temporary else None,
            added_columns=list(output.added.values()) if is_written else [],
            no_longer_given=self._choice.paths_missing_in(labeller.variant),
            examples=list(counts.examples.values()),
            min_valid=options.min_valid,
            basis=self._check.basis,
            reference=self._check.reference,
            stands_in=self._check.stands_in,
            check=self._comparison,
            cascade=cascade,
            tried=header.search.trials if header.search and self._check.search else {},
            writing_share=self._writing_share(labeller),
            reused=max(counts.outcomes["valid"] - new_rows, 0),
            this_call=CallTotals(
                header.requests - before.requests,
                header.spent_s - before.spent_s,
                header.checking_s - before.checking_s,
            ),
            worth_retrying=counts.worth_retrying,
            requests=header.requests,
            repeated_requests=header.repeated_requests,
            spent_s=header.spent_s,
            checking_s=header.checking_s,
            forecast_s=forecast_s,
            spent=self._record.ledger.spent,
            estimated_cost=self._estimate,
            warnings=self.display.warnings,
            notes=self.display.notes + renamed + self._queue.table.notes,
        )
