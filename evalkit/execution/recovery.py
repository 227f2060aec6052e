"""What follows a failed request: count it or retry it, check the server, and wait for it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

from evalkit import clock
from evalkit.client.labeller import Prediction
from evalkit.client.probe import Unreachable, Unusable
from evalkit.execution import failures
from evalkit.execution.failures import FailureKind, kind_of, points_to_an_outage
from evalkit.execution.scheduler import Scheduler, Work
from evalkit.execution.sender import Sender
from evalkit.store.facts import Response
from evalkit.task.request import Request
from evalkit.text import duration

_POLL_S = 1
_ATTEMPTS = 3  # one request may fail by luck, or for reasons of its own


class HealthCheck:
    """Checks a backend's replicas with requests that a healthy server answers."""

    def __init__(self, probes: Iterable[Request], known_good: Iterable[Request] = ()) -> None:
        """`probes` are any of the task's requests. The `known_good` ones got a valid answer."""
        self.known_good = deque(known_good, maxlen=_ATTEMPTS)
        self._probes = cycle(list(islice(probes, 8)))

    async def diagnose(self, sender: Sender, replica: int) -> Response | None:
        """Return the response that shows a replica to be unwell, or None if it is well.

        A request that got a valid answer must get one again. Where none is known, as in a race,
        any answer or refusal shows that a server is there.
        """
        known_good = cycle(list(reversed(self.known_good)))
        for _ in range(_ATTEMPTS):
            if request := next(known_good, None):
                # A gateway may have stored the answer to the request itself, so a copy goes first.
                for version in (request.marked(), request):
                    response = await sender.send(version, "check", replica)
                    if any(p.outcome == "valid" for p in sender.labeller.predictions(response)):
                        return None
                    if response.failure:
                        break
            else:
                response = await sender.send(next(self._probes).marked(), "check", replica)
                if not points_to_an_outage(response) and response.failure != "timeout":
                    return None
            if response.unreachable or response.failure == "timeout":
                break
        return response


async def await_recovery(
    diagnose: Callable[[], Awaitable[Response | None]],
    is_overdue: Callable[[], bool],
    patience_s: float,
) -> None:
    """Check a server every second until it is well. Raises Unreachable once the wait is overdue."""
    while diagnosis := await diagnose():
        if is_overdue():
            raise stop_error(diagnosis, patience_s)
        await asyncio.sleep(_POLL_S)


def stop_error(diagnosis: Response, waited_s: float | None = None) -> Unusable:
    """Return the error that stops the use of a backend, given the check that it failed."""
    cause = cause_of(diagnosis)
    if kind_of(diagnosis) is FailureKind.ACCOUNT:
        return Unusable(f"the server refuses the account on every request ({cause})")
    how = "went away" if diagnosis.failure else "stopped giving valid answers"
    wait = "" if waited_s is None else f", and was not back in {duration(waited_s)}"
    return Unreachable(f"the server {how}{wait} ({cause})")


def cause_of(diagnosis: Response) -> str:
    """Say in a few words why a replica is not well."""
    return diagnosis.error or "a request that it had answered validly now gets an invalid answer"


_SUSPECT_AFTER = 3  # failures in a row
_FIRST_CHECK_AFTER = 3  # failures in a row; it doubles while checks pass
_LAST_CHECK_AFTER = 48


class CountFailures:
    """The policy of a race or a tune: each failed answer is the server's result."""

    is_timed = True

    def __init__(self, scheduler: Scheduler, *, ends_stalls: bool) -> None:
        self.ends_stalls = ends_stalls
        self._scheduler = scheduler
        self._health = HealthCheck(scheduler.workload.probes, scheduler.workload.known_good)
        self._ominous_failures = 0  # in a row

    async def attempt(self, work: Work, replica: int, due: float) -> Response:
        """Send a request once."""
        scheduler = self._scheduler
        scheduler.sender.monitor.start()
        response = await scheduler.sender.send(work.request, scheduler.workload.role, replica, due)
        if response.failure:
            await self._stop_if_hopeless(response)
        else:
            self._ominous_failures = 0
        scheduler.settle(1)
        return response

    async def _stop_if_hopeless(self, response: Response) -> None:
        """End a pass that meets a refused account or a frozen server, rather than sit it out."""
        if not response.stalled and kind_of(response) is not FailureKind.ACCOUNT:
            return
        self._ominous_failures += 1
        if self._ominous_failures == _SUSPECT_AFTER:
            diagnosis = await self._health.diagnose(self._scheduler.sender, response.replica)
            if diagnosis and (diagnosis.stalled or kind_of(diagnosis) is FailureKind.ACCOUNT):
                raise stop_error(diagnosis)
            self._ominous_failures = 0


class _FailedRow(NamedTuple):
    """A row that has used up its attempts."""

    work: Work
    prediction: Prediction
    failed_s: float  # on the sender's clock


@dataclass
class _Replica:
    """What is known of one replica's health."""

    number: int
    failures: int = 0  # since its last valid answer or check
    check_after: int = _FIRST_CHECK_AFTER
    failed_rows: list[_FailedRow] = field(default_factory=list)
    diagnosis: Response | None = None  # while it is out of use
    out_since: float = 0.0


class RetryFailures:
    """The policy of a job: store valid answers, ask again for the rest, and check sick replicas.

    A row is given up only once the replica that failed it has shown itself to be well, by a later
    valid answer or by a check. So a sick server empties no row.
    """

    is_timed = False
    ends_stalls = True

    def __init__(self, scheduler: Scheduler, *, longest_wait_s: float) -> None:
        """`longest_wait_s` is for a server that is away."""
        workload = scheduler.workload
        sink = scheduler.sink
        assert workload.variant and sink.store and sink.reconnect
        self._scheduler = scheduler
        self._variant = workload.variant
        self._longest_wait_s = longest_wait_s
        self._sender = scheduler.sender
        self._backlog = scheduler.backlog
        self._health = HealthCheck(workload.probes, workload.known_good)
        self._store = sink.store
        self._reconnect = sink.reconnect
        self._replicas = [_Replica(number) for number in range(scheduler.replicas)]
        self._failed_rows = 0

    async def attempt(self, work: Work, replica: int, due: float) -> Response:
        """Send a request, store its valid answers, and see to the rows that have none.

        The slot waits for the store, so that a kill loses only what is in flight.
        """
        request = work.request
        workload = self._scheduler.workload
        response = await self._sender.send(request, workload.role, replica, due)
        state = self._replicas[replica]
        predictions = self._sender.labeller.predictions(response)
        context = workload.endpoint.context or request.decoding.context
        is_ollama = workload.endpoint.engine.api == "ollama"
        if cause := failures.too_long(request, response, context, sets_context=is_ollama):
            predictions = [Prediction(row, "too_long", cause=cause) for row in request.items]
        failed = [prediction for prediction in predictions if prediction.outcome != "valid"]
        if len(failed) < len(predictions):
            state.failures = 0
            self._health.known_good.append(request)
            await self._store(
                [p for p in predictions if p not in failed] if failed else predictions
            )
            if state.failed_rows:
                await self._give_up(state, failed_before_s=response.sent_s)
        if not failed:
            self._scheduler.settle(1)
        elif cause and len(predictions) == 1:
            await self._store(failed)
            self._scheduler.settle(1)
        else:
            self._after_a_failure(work, failed, response, state)
        if self._failed_rows:
            self._check_if_idle()
        return response

    def _after_a_failure(
        self, work: Work, failed: list[Prediction], response: Response, replica: _Replica
    ) -> None:
        is_pack = len(work.request.items) > 1
        outcome = failed[0].outcome
        if not response.unreachable:
            work.attempts += 1
            # A crash breaks every request in flight, so those that break again are sent apart.
            work.may_crash_a_server = work.attempts > 1 and response.failure in (
                "connection",
                "cut",
            )
        is_repeated = response.text == work.invalid_text and not work.request.decoding.temperature
        is_final = outcome == "too_long" or (not response.failure and (is_pack or is_repeated))
        work.failed_on = replica.number
        work.invalid_text = None if response.failure else response.text
        if not is_final and work.attempts < failures.attempts_allowed(outcome, response):
            self._backlog.retry(work, failures.backoff_s(work.attempts) if response.failure else 0)
        elif is_pack:
            self._split(work, [prediction.row for prediction in failed])
        else:
            replica.failed_rows.append(_FailedRow(work, failed[0], self._sender.elapsed_s))
            self._failed_rows += 1
            if replica.diagnosis:
                self._scheduler.start(self._send_elsewhere(replica))
        replica.failures += 1
        # After a possible crash, the next rows would spend their attempts on a server that is down.
        is_suspect = response.unreachable or response.stalled or work.may_crash_a_server
        if is_suspect or replica.failures >= replica.check_after:
            self._begin_check(replica)

    def _split(self, pack: Work, rows: list[str]) -> None:
        """Ask for some of a pack's rows one by one."""
        assert pack.prompts
        self._backlog.unsettled += len(rows) - 1
        for row in rows:
            (request,) = self._variant.shape.requests({row: pack.prompts[row]}, 0)
            self._backlog.retry(Work(request, failed_on=pack.failed_on))

    async def _give_up(self, replica: _Replica, failed_before_s: float) -> None:
        """Store the outcomes of the rows that failed before the replica showed itself well."""
        final = [row.prediction for row in replica.failed_rows if row.failed_s <= failed_before_s]
        del replica.failed_rows[: len(final)]
        self._failed_rows -= len(final)
        if final:
            await self._store(final)
            self._scheduler.settle(len(final))
            self._check_if_idle()

    async def _send_elsewhere(self, replica: _Replica) -> None:
        """Give the rows that failed on a sick replica another attempt, a few times at most."""
        rows = replica.failed_rows
        replica.failed_rows = []
        for row in rows:
            if row.work.spare_attempts < failures.SPARE_ATTEMPTS:
                row.work.spare_attempts += 1
                self._failed_rows -= 1
                self._backlog.retry(row.work)
            else:
                replica.failed_rows.append(row)
        await self._give_up(replica, self._sender.elapsed_s)

    def _check_if_idle(self) -> None:
        """Check the replicas on which rows wait, if no other answer will show them to be well."""
        if self._failed_rows == self._backlog.unsettled:
            for replica in self._replicas:
                if replica.failed_rows:
                    self._begin_check(replica)

    def _begin_check(self, replica: _Replica) -> None:
        if self._backlog.in_use[replica.number]:
            self._backlog.in_use[replica.number] = False
            self._backlog.wake()
            self._scheduler.start(self._check(replica))

    async def _check(self, replica: _Replica) -> None:
        """Check a replica that is out of use meanwhile, and wait for it if it is not well."""
        began_s = self._sender.elapsed_s
        if diagnosis := await self._health.diagnose(self._sender, replica.number):
            replica.diagnosis = diagnosis
            replica.out_since = clock.now()
            await self._wait_for(replica, diagnosis)
            replica.diagnosis = None
            replica.check_after = _FIRST_CHECK_AFTER
        else:
            replica.check_after = min(2 * replica.check_after, _LAST_CHECK_AFTER)
            await self._give_up(replica, began_s)
        replica.failures = 0
        self._backlog.in_use[replica.number] = True
        self._backlog.wake()
        self._check_if_idle()

    async def _wait_for(self, replica: _Replica, diagnosis: Response) -> None:
        """Wait until a replica is well again. Raises Unusable once none is worth waiting for."""
        if all(_is_refused(other) for other in self._replicas):
            raise stop_error(diagnosis)
        name = "The server" if len(self._replicas) == 1 else f"Replica {replica.number + 1}"
        self._scheduler.sink.say(
            f"{name} is out of use until it answers validly again: {cause_of(diagnosis)}"
        )
        await self._send_elsewhere(replica)

        async def diagnose() -> Response | None:
            if isinstance(found := await self._reconnect(replica.number), str):
                return Response(role="check", failure="connection", error=found)
            self._sender.labeller.move_to(found)
            return await self._health.diagnose(self._sender, replica.number)

        await await_recovery(
            diagnose, lambda: all(map(self._is_overdue, self._replicas)), self._patience_s(replica)
        )
        self._scheduler.sink.say(f"{name} is back.")

    def _patience_s(self, replica: _Replica) -> float:
        """The longer a job has run, the longer it waits: it is less likely to be watched."""
        ran_s = replica.out_since - self._sender.began
        return failures.patience_s(ran_s, self._longest_wait_s)

    def _is_overdue(self, replica: _Replica) -> bool:
        out_s = clock.now() - replica.out_since
        return replica.diagnosis is not None and out_s > self._patience_s(replica)


def _is_refused(replica: _Replica) -> bool:
    return bool(replica.diagnosis and kind_of(replica.diagnosis) is FailureKind.ACCOUNT)
