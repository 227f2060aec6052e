"""The steps of `label`: read the queue, check the server and the setup, label, and write."""

import os
from array import array
from collections.abc import Iterable
from contextlib import (
    ExitStack,
    closing,
)
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit import clock
from evalkit.analysis.compare import ALPHA, Comparison
from evalkit.data.queue import Queue, QueueSource
from evalkit.errors import InputError
from evalkit.execution.spending import require_prices
from evalkit.execution.workers import open_executor
from evalkit.stderr import Progress
from evalkit.store.corrections import save_stored
from evalkit.store.race import Prices
from evalkit.task.variant import shapes_to_try
from evalkit.text import counted, figure
from evalkit.verbs.label.backlog import Row, in_small_batches
from evalkit.verbs.label.file_check import SHARED_RISK, verify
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
from evalkit.verbs.label.result import STUDENT, CallTotals, JobResult
from evalkit.verbs.label.server_check import address_digest, task_digest
from evalkit.verbs.label.setup import CheckPlan, JobSetup, SearchPlan
from evalkit.verbs.race.schedule import request_costs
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
) -> JobResult:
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
            rows = sum(hash(tuple(texts)) for _, texts in queue.texts())  # in any order
            place = address_digest(choice.plan, choice.condition.backend)
            record.identify_as(
                f"{rows} {task_digest(choice.variant)} {place} {choice.backend.model}"
            )
            record.reviewed_as = task_digest(choice.variant)
        execute, workers = stack.enter_context(open_executor(options.workers, options.ray))
        context = JobContext(queue.fields, record.header, execute, progress, queue.texts, workers)
        job = _Job(choice, check, cascade, queue, record, output, context)
        stack.callback(job.resources.close)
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
            labeller = clock.run(record.ledger.within_the_cap(job.run()))
            if not job.is_stopped:
                job.write(labeller)
            if options.is_temporary or (job.is_stopped and not record.is_resumed):
                record.journal.drop_job(record.name)
        return job.summary(labeller, options)


class _Job:
    """One labelling job: `run` it, `write` its output, and then take its `summary`."""

    def __init__(
        self,
        choice: JobSetup,
        check: CheckPlan,
        cascade: "CascadePlan | None",
        queue: Queue,
        record: JobRecord,
        output: Output,
        context: JobContext,
    ) -> None:
        self._choice = choice
        self._check = check
        self._queue = queue
        self._output = output
        self._record = record
        self._header = record.header
        self._context = context
        self._cascade_plan = cascade
        self._cascade: CascadeJob | None = None
        self.resources = ExitStack()  # that the output is written from
        self.display = JobDisplay(choice, context.progress)
        self._opener = Opener(choice, queue, record, self._context, self.display)
        self._estimate: float | None = None
        self._comparison: Comparison | None = None  # of the setup with the reference
        self._cascade_risk = ALPHA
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
                    await self._label_every_row(labeller)
                    await labeller.check_before_writing()
        if not labeller.watch.is_checked:
            self.display.warn(
                ["the server could not be asked at the end whether its model is the same"]
            )
        return labeller

    def write(self, labeller: ModelLabeller) -> None:
        """Write the output, with any first stage's answers and any corrections."""
        record = self._record
        output = self._output
        answers: AnswerSource = labeller.answers
        if self._cascade:
            answers = self._cascade.commit()
        else:
            record.journal.drop_cascade(record.written_key)
        if unfit := output.use_corrections(record.reviews.corrections):
            left_out = counted(unfit, "correction")
            self.display.warn([f"{left_out} went unused, as the task no longer has those labels"])

        def save() -> None:
            written = output.record(is_simulated=self._is_simulated(labeller))
            save_stored(record.journal, record.reviewed_as, written)
            save_stored(record.journal, record.reviewed_as, record.reviews)
            record.save()

        output.write(answers, record.header.output_digests, save)

    async def _search(
        self, main: ModelLabeller, plan: SearchPlan
    ) -> "tuple[ModelLabeller, CascadePlan | None]":
        """Find the fastest way within the tolerance: a labeller, and perhaps a student."""
        from evalkit.verbs.label.trials import search_in_job

        found = await search_in_job(self._opener, self._context, main, plan)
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
        if not (prices := self._choice.backend.price_per_million):
            return
        cost = self._estimate = _estimate_cost(labeller, labeller.rows(self._queue.texts()), prices)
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
        return await verify(self._queue, labeller, reference, self._context, plan, pack_around)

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
        with self.display.showing(labeller, title, queue.rows):
            await labeller.label([self._output.noting_keys(labeller.rows(queue.texts()))])

    def _is_simulated(self, labeller: ModelLabeller) -> bool:
        return labeller.server.is_simulated or bool(self._cascade and self._cascade.is_simulated)

    def _writing_share(self, labeller: ModelLabeller) -> float | None:
        """Return the share of the preflight's request that went to writing the answer.

        It is None unless the job sent the user's own task, and a search could have shortened that.
        """
        setup = labeller.server.facts.setups[labeller.variant.name]
        is_plain = self._check.basis == "no_run" and labeller.variant.shape_name == "default"
        if not is_plain or self._cascade or not shapes_to_try(labeller.variant)[0]:
            return None
        if setup.first_token_s and setup.latency_s:
            return 1 - setup.first_token_s / setup.latency_s
        return None

    def summary(self, labeller: ModelLabeller, options: JobOptions) -> JobResult:
        """Sum up the job, once its output is written or its check has stopped it."""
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
        if rate and is_written:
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
            is_limited=self._queue.is_cut,
            outcomes=dict(counts.outcomes.most_common()),
            labels={field: dict(rows.most_common()) for field, rows in counts.labels.items()},
            tags={field: dict(rows.most_common()) for field, rows in counts.tags.items()},
            reviewed=len(output.corrections),
            reviewed_as=self._record.reviewed_as,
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


def _estimate_cost(labeller: ModelLabeller, rows: Iterable[Row], prices: Prices) -> float | None:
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
    for some in in_small_batches(sendable):
        known = labeller.answers.get([row.key for row in some])
        for row in (row for row in some if row.key not in known):
            keys += row.key[:8]
            sizes.append(len(row.prompt.encode()))
    if not sizes:
        return 0.0
    distinct = np.unique(np.frombuffer(keys, np.int64), return_index=True)[1]
    size = variant.empty_request().size + variant.pack_size * np.take(sizes, distinct).mean()
    requests = len(distinct) / variant.pack_size + labeller.watch.requests_after(len(distinct))
    _, likely, _ = request_costs(setup, float(size), prices)
    return requests * likely
