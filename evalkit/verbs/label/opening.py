"""Open a job's labellers: reach and check each server, and show the job's progress."""

from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractContextManager,
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    closing,
)
from dataclasses import replace
from functools import partial, reduce

from evalkit import clock
from evalkit.client.probe import Unusable
from evalkit.errors import EvalkitError, InputError
from evalkit.execution.concurrency import START_CONCURRENCY
from evalkit.execution.failures import WorkStopped
from evalkit.execution.token_limits import TokenLimits
from evalkit.servers.model_check import ModelChanged
from evalkit.servers.process import KeptServer
from evalkit.servers.session import ServerSession
from evalkit.stderr import Progress
from evalkit.store.journal import Answers
from evalkit.store.manifest import BackendFacts
from evalkit.task.variant import TaskVariant
from evalkit.text import counted, duration, figure, one_line, roughly
from evalkit.verbs.label.backlog import EntryFormat
from evalkit.verbs.label.labeller import JobContext, ModelLabeller
from evalkit.verbs.label.migrations import JournalMigration, name_old_account
from evalkit.verbs.label.model_watch import deletion_note
from evalkit.verbs.label.output import JobRecord
from evalkit.verbs.label.server_check import (
    CheckedServer,
    OtherWeights,
    address_digest,
    check_server,
    task_digest,
)
from evalkit.verbs.label.setup import JobSetup, TunedAnswers

_MAX_LABELS_SHOWN = 5


class JobDisplay:
    """A job's progress, warnings and notes."""

    def __init__(self, choice: JobSetup, progress: Progress) -> None:
        self._choice = choice
        self.progress = progress
        self.say = progress.say
        self.warnings = list[str]()
        self.notes = list[str]()
        self._to_send = 0

    def note(self, note: str) -> None:
        """Say something now, and again in the summary."""
        self.notes.append(note)
        self.progress.say(note)

    def warn(self, warnings: list[str]) -> None:
        """Give warnings now, and again in the summary."""
        self.warnings += warnings
        for warning in warnings:
            self.progress.say(f"Warning: {warning}")

    def measured_rate(self, labeller: ModelLabeller) -> float | None:
        """Return the rate that the run measured, unless the server or the request is another."""
        if labeller.server.unlike_the_run or labeller.server.condition != self._choice.condition:
            return None
        return self._choice.measured_rate

    def forecast(self, labeller: ModelLabeller, rows: int, answers: int) -> str:
        """Say how many answers the journal has, and how long the other rows should take."""
        rate = self.measured_rate(labeller)
        left = rows - answers
        self._to_send = left
        text = ""
        if answers:
            text += f"; reusing {counted(answers, 'saved answer')}"
        if rate and left > 0:
            text += f"; it should take {duration(left / rate)}"
        return text

    def showing(
        self, labeller: ModelLabeller, title: str, rows: int, *, is_step: bool = False
    ) -> AbstractContextManager[object]:
        """Return the context that shows a labeller's progress through so many rows.

        A cascade shows each of its steps, whose end is not the job's.
        """
        self.progress.returned = 0
        status = partial(self._status, labeller, rows, is_step, clock.now(), labeller.asked)
        return self.progress.showing(title, rows, status)

    def _status(
        self, labeller: ModelLabeller, rows: int, is_step: bool, began: float, asked_before: int
    ) -> str:
        """Give the rate so far, and the time that the rows which are left would take at it."""
        if not (asked := labeller.asked - asked_before):
            return ""
        rate = asked / (clock.now() - began)
        speed = f"{figure(rate)} rows/s"
        if forecast := self.measured_rate(labeller):
            speed += f" against a forecast of {figure(forecast)}"
        if labeller.controller:
            speed += f" at concurrency {labeller.concurrency}"
        rows_left = rows - self.progress.returned
        if not is_step and 0 < self._to_send - asked < rows_left:  # saved answers lie among them
            rows_left = self._to_send - asked
        left_s = rows_left / rate
        counts = ", ".join(
            f"{one_line(label, 24)} {n:,}"
            for label, n in labeller.counts.most_common(_MAX_LABELS_SHOWN)
        )
        left = f"{roughly(left_s)} left"
        if is_step:
            left += " of this step"
        return f"{speed}; {left}; commonest new labels: {counts}"


class Opener:
    """Makes the labellers of one job, and keeps their servers' sessions."""

    def __init__(self, choice: JobSetup, record: JobRecord, context: JobContext) -> None:
        self.choice = choice
        self.queue = context.queue
        self.record = record
        self._header = record.header
        self._context = context
        self.display = JobDisplay(choice, context.progress)
        self._kept = KeptServer()
        self._sessions = dict[str, ServerSession]()
        self.asks_the_model_again = True  # before it trusts stored answers
        self.prompts_to_count: Callable[[], dict[str, str]] = dict  # in place of the panel's
        self.answers_to_other_files = 0  # that a tune has added to the journal

    @asynccontextmanager
    async def sessions(self, first_stage: JobSetup | None) -> AsyncIterator[None]:
        """Open a session with each backend, and turn a failure of one into a message."""
        plans = [setup.plan for setup in (self.choice, first_stage) if setup]
        ledger = self.record.ledger
        own = self.choice.condition.backend
        roles = {own: "model"}
        if first_stage:
            roles[first_stage.condition.backend] = "first stage"
        options = {"may_linger": self.record.is_resumed, "needs_every_replica": False}
        async with AsyncExitStack() as stack:
            stack.enter_context(closing(self._kept))
            for plan in plans:
                for name, backend in plan.race.backends.items():
                    # What was paid at another address keeps its prices, whatever the name is now.
                    key = f"{roles.get(name, 'reference')} at {address_digest(plan, name)[:16]}"
                    if name == own:
                        name_old_account(ledger, key)
                    meter = ledger.meter(key, backend)
                    session = plan.session(name, BackendFacts(), self._kept, meter, **options)
                    self._sessions[name] = await stack.enter_async_context(aclosing(session))
            try:
                yield
            except Unusable as error:
                is_begun = self.record.journal.header(self.record.name) is not None
                message = reduce(lambda text, plan: plan.secrets.scrub(text), plans, str(error))
                if is_begun:
                    raise WorkStopped(message) from None
                raise EvalkitError(message) from None

    async def open_chosen(self) -> ModelLabeller:
        """Check the chosen setup's server, and find its answers in the journal."""
        choice = self.choice
        header = self._header
        journal = self.record.journal
        session = self._sessions[choice.condition.backend]
        migration = JournalMigration(self.record, self.queue, choice.variant)
        address = address_digest(choice.plan, choice.condition.backend)
        if header.place != address and self.record.name in journal.open_batches():
            raise InputError("this job's batches are at another address: resume it with that one")
        before = header if self.record.is_resumed else None
        try:
            server = await check_server(
                choice, session, before, self.display.say, self.prompts_to_count
            )
        except OtherWeights as error:
            # They may have changed before the job was stopped.
            scope = header.scope
            if scope is not None and header.place == address and (count := journal.forget(scope)):
                raise InputError(f"{error}. {deletion_note(count)}") from None
            raise InputError(str(error)) from None
        migration.move_release_3_scopes(server)
        if header.model_digest not in ("", server.model_digest):
            # Other jobs in the journal must not take answers from two addresses for either's.
            as_before = replace(server, model_digest=header.model_digest)
            journal.copy_scope(as_before.scope(), server.scope())
            header.first_model_digest = header.first_model_digest or header.model_digest
        self.display.warn(server.warnings)
        migration.key_release_2_rows(server)
        labeller = await self._verified_labeller(
            choice, server, "", may_be_new=not self.record.is_resumed
        )
        server = labeller.server
        answers = labeller.answers
        header.place = address
        if choice.tuned and not server.unlike_the_run:
            self._import_tuned_answers(choice.tuned, server, answers)
        if answers.damaged:
            self.display.note(
                f"{counted(answers.damaged, 'answer')} in the journal had been damaged."
            )
        if (
            self.record.is_resumed
            and header.scope not in (None, answers.scope)
            and not answers.valid
        ):
            self.display.note(
                "The request has changed, so the journal's earlier answers are not used."
            )
        header.backend = server.facts
        header.model_digest = server.model_digest
        header.scope = answers.scope
        header.task_digest = task_digest(choice.variant)
        header.concurrency = header.concurrency or choice.condition.concurrency
        return labeller

    async def _verified_labeller(
        self, setup: JobSetup, server: CheckedServer, purpose: str, *, may_be_new: bool
    ) -> ModelLabeller:
        """Return a labeller whose model still gives the labels of the run and of the journal.

        Stored answers of another model are an error, or are left unused if the job `may_be_new`.
        """
        name = setup.condition.backend
        await self._allow_raising_limits(setup)
        labeller = ModelLabeller(
            self._context, self._sessions[name], server, self.answers_of(server, purpose)
        )
        if setup.adapts:
            is_own = setup.condition.backend == self.choice.condition.backend
            labeller.adapt_concurrency((is_own and self._header.concurrency) or START_CONCURRENCY)
        if not self.asks_the_model_again:
            return labeller
        try:
            if setup.known and server.needs_model_check:
                await labeller.watch.require_the_runs_model(setup.known, setup.known_at)
        except ModelChanged as error:
            raise InputError(
                f"{name} does not have the model that the run measured ({error.found}), so its "
                "labels may differ: restore that model, or tune again"
            ) from None
        stored = labeller.stored_answers()
        began_at = None if purpose else self._header.concurrency
        try:
            count = await labeller.watch.require_the_journals_model(stored, began_at)
        except ModelChanged as error:
            if not may_be_new:
                raise InputError(
                    f"cannot resume: the model has changed ({error.found}), and the labels would "
                    "be of two models. Restore it, or label anew under another -o"
                ) from None
            self.display.note(
                f"The journal's answers from {name} are another model's: {error.found}."
            )
            return await self._verified_labeller(
                replace(setup, known=None), server.retrained(), purpose, may_be_new=True
            )
        if count:
            self.display.note(f"{deletion_note(count)}, as the model does not give them now.")
            labeller.answers.valid = max(labeller.answers.valid - count, 0)
        return labeller

    async def _allow_raising_limits(self, setup: JobSetup) -> None:
        """Let a session raise the token limits of a task that evalkit wrote, but not the user's."""
        plan = setup.plan
        task = setup.variant.task
        if not plan.panel or not plan.panel.drawn or setup.variant.first_request.is_as_written:
            return
        session = self._sessions[setup.condition.backend]
        if session.known.token_limits:
            return
        limits = session.known.token_limits = TokenLimits(task.max_tokens, 0)
        if "max_tokens" in plan.given_limits:
            limits.own_cap = None
        if "context" not in plan.given_limits:
            server = await session.server_for(setup.condition.load)
            limits.max_context = server.endpoint.engine.max_context

    def _import_tuned_answers(
        self, tuned: TunedAnswers, server: CheckedServer, answers: Answers
    ) -> None:
        """Add a tune's answers to the journal, as far as it lacks them."""
        journal = answers.journal
        is_verified = not answers.latest_keys(1)
        for entry in tuned.entries(server.variant, server.reply_model, self.queue.digest):
            if not tuned.is_of_queue(self.queue.digest):
                self.answers_to_other_files += 1
            if not answers.get([entry.key]):
                answers.add([entry])
        if is_verified:
            journal.mark([answers.scope], journal.last_id, is_verified=True)

    def answers_of(self, server: CheckedServer, purpose: str = "", more_values: int = 0) -> Answers:
        """Return the journal's answers to a server's requests. A `purpose` keeps some apart."""
        cap = server.variant.shape.decoding.max_tokens
        return Answers(
            self.record.journal,
            server.scope(purpose),
            cap,
            len(EntryFormat(server.variant).columns) + more_values,
        )

    async def open_variant(
        self, main: ModelLabeller, variant: TaskVariant, purpose: str
    ) -> ModelLabeller:
        """Return a labeller that asks another's server a variant, which has been checked there."""
        endpoint = (await main.session.server_for(main.server.condition.load)).endpoint
        server = main.server.with_variant(variant, endpoint)
        labeller = await self._verified_labeller(
            self.choice, server, purpose, may_be_new=not self.record.is_resumed
        )
        if main.controller:
            labeller.adapt_concurrency(max(main.controller.settled, START_CONCURRENCY))
        return labeller

    async def open_other(self, setup: JobSetup, main: ModelLabeller, purpose: str) -> ModelLabeller:
        """Check the server of a reference or a first stage, and find its answers in the journal."""
        session = self._sessions[name := setup.condition.backend]
        if session is not main.session:
            await main.session.aclose()
        try:
            server = await check_server(setup, session, None, self.display.say)
        except Unusable as error:
            raise Unusable(f"{name}: {error}") from None
        if session is main.session:
            server = replace(server, model_digest=main.server.model_digest)
            labeller = ModelLabeller(
                self._context, session, server, self.answers_of(server, purpose)
            )
            # One model gives both sides' answers, so a change spoils those of both.
            main.watch.scopes.append(labeller.answers.scope)
            labeller.watch.scopes = main.watch.scopes
            return labeller
        labeller = await self._verified_labeller(setup, server, purpose, may_be_new=True)
        await session.aclose()
        self.display.warn([f"{name}: {warning}" for warning in server.warnings])
        return labeller
