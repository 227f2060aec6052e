"""A labelling job from start to end: it checks, sends what is still needed, and writes the file."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import msgspec

from evalkit import clock
from evalkit.analysis.labelling import JobResult
from evalkit.data.queue import QueueSource
from evalkit.data.writers import writer_for
from evalkit.errors import EvalkitError, InputError
from evalkit.execution.actors import Crew, crew_of
from evalkit.execution.progress import Progress
from evalkit.files import is_out_of_space
from evalkit.store.journal import Journal, JournalHeader, open_journal
from evalkit.task.variant import TaskVariant
from evalkit.text import counted, duration, figure
from evalkit.workflows.label.choice import Choice
from evalkit.workflows.label.couriers import Carrier
from evalkit.workflows.label.output import Output, require_replaceable
from evalkit.workflows.label.queue import Queue
from evalkit.workflows.label.scribe import Scribe
from evalkit.workflows.label.servers import Servers, reached
from evalkit.workflows.label.sitting import send_all
from evalkit.workflows.race.start import RunOptions

_GO_ON = "what is labelled is kept; go on with the same command and --resume"


def label_queue(choice: Choice, source: QueueSource, options: RunOptions) -> JobResult:
    path, began = options.output, clock.now()
    writer_for(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        journal = stack.enter_context(open_journal(path.with_name(f"{path.name}.journal")))
        before = journal.head()
        require_replaceable(path, before.output_digests if before and options.resume else [])
        if before and not options.resume:
            raise InputError(
                f"{journal.path} holds a job: add --resume, or delete it to start anew"
            )
        assert choice.plan.panel
        queue = Queue(source, list(choice.plan.panel.items[0].fields))
        if before:
            _require_the_same_job(before, queue, choice.variant)
        crew = None
        if options.workers is not None or options.ray is not None:
            crew = stack.enter_context(crew_of(Carrier, options.workers, options.ray))
        job = _Job(
            choice, queue, Output(path, queue, choice.variant), Progress(quiet=options.quiet)
        )
        with job.stopping_cleanly(journal):
            scribe, servers = clock.run(job.send(journal, before, crew, began))
            job.output.write(journal, scribe.head.output_digests, scribe.save)
        return job.summary(scribe, servers)


def _task_digest(variant: TaskVariant) -> str:
    task = [variant.name, msgspec.to_builtins(variant.task), variant.schema.document]
    return hashlib.sha256(json.dumps(task, default=str).encode()).hexdigest()


def _require_the_same_job(before: JournalHeader, queue: Queue, variant: TaskVariant) -> None:
    if before.input_digest != queue.digest:
        raise InputError(
            f"cannot resume: {queue.table.name} is not the input that the job began on"
        )
    if before.task_digest != _task_digest(variant):
        raise InputError("cannot resume: the task, its schema or its shape has changed")


@dataclass(frozen=True)
class _Job:
    choice: Choice
    queue: Queue
    output: Output
    progress: Progress

    async def send(
        self, journal: Journal, before: JournalHeader | None, crew: Crew | None, began: float
    ) -> tuple[Scribe, Servers]:
        choice, queue, progress = self.choice, self.queue, self.progress
        async with reached(choice, before.backend if before else None) as servers:
            head = before or JournalHeader(
                input_digest=queue.digest,
                task_digest=_task_digest(choice.variant),
                backend=servers.facts,
            )
            scribe = Scribe(journal, head, progress, began)
            scribe.save()
            for warning in self._warnings(servers):
                progress.say(f"Warning: {warning}")
            left, rate = queue.rows - scribe.valid, self._measured_rate(servers)
            title = f"Labelling {counted(left, 'row')}: {choice.condition}"
            title += ", SIMULATED" * _is_simulated(servers)
            progress.say(title + (f"; it should take {duration(left / rate)}" if rate else ""))
            at, done = clock.now(), progress.returned
            with progress.showing(title, queue.rows, lambda: self._status(at, done, rate)):
                await send_all(choice, servers, queue, scribe, crew)
        return scribe, servers

    @contextmanager
    def stopping_cleanly(self, journal: Journal) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.progress.say(f"Stopped: {_GO_ON}")
            raise
        except InputError:
            raise
        except EvalkitError as error:
            cause = self.choice.plan.secrets.scrub(str(error))
            raise EvalkitError(f"{cause}; {_GO_ON}" if journal.head() else cause) from None
        except OSError as error:
            if not is_out_of_space(error):
                raise
            message = f"cannot write {self.output.path} ({error.strerror}); {_GO_ON}"
            raise EvalkitError(message) from None

    def summary(self, scribe: Scribe, servers: Servers) -> JobResult:
        tally, head, rate = self.output.tally, scribe.head, self._measured_rate(servers)
        sent = self.queue.rows - tally.outcomes["no_text"]
        renamed = [
            f"The input has a column {old}, so ours is {new}."
            for old, new in self.output.renamed.items()
        ]
        return JobResult(
            output=str(self.output.path),
            journal=str(scribe.journal.path),
            simulated=_is_simulated(servers),
            condition=self.choice.condition,
            settings=dict(self.choice.plan.settings),
            rows=self.queue.rows,
            outcomes=dict(tally.outcomes.most_common()),
            labels={field: dict(own.most_common()) for field, own in tally.labels.items()},
            added_columns=self.output.added,
            examples=list(tally.examples.values()),
            requests=head.requests,
            spent_s=head.spent_s,
            forecast_s=sent / rate if rate else None,
            cost=head.usage.cost(self.choice.backend, head.spent_s),
            warnings=self._warnings(servers),
            notes=renamed + self.queue.table.notes,
        )

    def _warnings(self, servers: Servers) -> list[str]:
        return self.choice.warnings + servers.warnings + self.queue.table.warnings

    def _measured_rate(self, servers: Servers) -> float | None:
        """It forecasts nothing for another server or another request."""
        return None if servers.unlike_the_run else self.choice.measured_rate

    def _status(self, began: float, done_before: int, forecast: float | None) -> str:
        if not (done := self.progress.returned - done_before):
            return ""
        rate = done / (clock.now() - began)
        against = f" against a forecast of {figure(forecast)}" if forecast else ""
        left_s = (self.queue.rows - self.progress.returned) / rate
        return f"{figure(rate)} rows/s{against}; about {duration(left_s)} left"


def _is_simulated(servers: Servers) -> bool:
    return bool(servers.facts.identity and servers.facts.identity.simulated)
