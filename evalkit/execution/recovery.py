"""The two failure policies, and the health check that they share.

`CountFailures` is for races and tunes, where a failure is a result. `RetryFailures` is for
labelling jobs, which retry rows, take unhealthy replicas out of use, and wait for them to return.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import cycle, islice
from typing import NamedTuple

from evalkit import clock
from evalkit.analysis.scoring import Prediction
from evalkit.client.probe import Unreachable, Unusable
from evalkit.execution import failures
from evalkit.execution.failures import is_refused, is_throttled, suggests_outage
from evalkit.execution.loads import AdaptiveLoop
from evalkit.execution.scheduler import PendingRequest, Scheduler
from evalkit.execution.sender import Sender
from evalkit.execution.token_limits import too_long_cause
from evalkit.store.facts import Response
from evalkit.task.request import Request
from evalkit.text import duration

_RECOVERY_POLL_S = 1
_MAX_DEFERRED = 64  # rows; many more would fill the room for pending requests
_TURN_WAIT_S = 20  # for a throttled row that is told no wait
_HEALTH_CHECK_ATTEMPTS = 3  # one request may fail by luck, or for reasons of its own
_ACCOUNT_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN)

_MIN_FAILURES_BEFORE_CHECK = 3  # failures in a row; it doubles while checks pass
_MAX_FAILURES_BEFORE_CHECK = 48


class HealthCheck:
    """Checks a backend's replicas with requests that a healthy server answers."""

    def __init__(self, known_good: Iterable[Request] = ()) -> None:
        """The `known_good` requests got a valid answer."""
        self.known_good = deque(known_good, maxlen=_HEALTH_CHECK_ATTEMPTS)

    async def diagnose(self, sender: Sender, replica: int) -> Response | None:
        """Return the response that shows a replica to be unhealthy, or None if it is healthy.

        A request that got a valid answer must get one again. Where none is known, as in a race,
        one that was answered must be answered again. Before any was, one of several others must be.
        """
        requests = list(reversed(self.known_good or sender.known.answered))
        attempts = _HEALTH_CHECK_ATTEMPTS
        if not requests:
            requests = list(sender.known.probes)
            attempts = max(len(requests), attempts)
        for request in islice(cycle(requests), attempts):
            if (response := await self._failure_of(request, sender, replica)) is None:
                return None
            if response.unreachable or response.failure == "timeout":
                break
        return response

    async def _failure_of(self, request: Request, sender: Sender, replica: int) -> Response | None:
        """Send a request, and return its response unless that shows a healthy server."""
        # A gateway may have stored the answer to the request itself, so a copy goes first.
        response, _ = await sender.send_within_limits(request.marked(), "check", replica)
        if self._passes(response, sender):
            return None
        may_be_the_mark = is_refused(response) and response.status not in _ACCOUNT_STATUSES
        if response.failure and (self.known_good or not may_be_the_mark):
            return response
        original, _ = await sender.send_within_limits(request, "check", replica)
        if not self._passes(original, sender):
            return original
        return response if response.failure and original.cache_hit else None

    def _passes(self, response: Response, sender: Sender) -> bool:
        """Return whether a response is one that a healthy server gives."""
        if self.known_good:
            return any(found.outcome == "valid" for found in sender.client.predictions(response))
        if is_refused(response):
            # A race's request that was refused from the start is a result of that race.
            has_worked = sender.known.answered or sender.known.is_resumed
            return not (has_worked or sender.requeues or response.status in _ACCOUNT_STATUSES)
        return not suggests_outage(response) and response.failure != "timeout"


async def await_recovery(
    diagnose: Callable[[], Awaitable[Response | None]],
    is_overdue: Callable[[], bool],
    patience_s: float,
) -> None:
    """Check a server every second until it is healthy. Raise Unusable once it is overdue."""
    while diagnosis := await diagnose():
        if is_overdue():
            raise stop_error(diagnosis, patience_s)
        await asyncio.sleep(_RECOVERY_POLL_S)


def stop_error(diagnosis: Response, waited_s: float | None = None) -> Unusable:
    """Return the error that stops the use of a backend, given the check that it failed."""
    cause = describe_diagnosis(diagnosis)
    if is_refused(diagnosis):
        return Unusable(f"the server refuses the account or the model on every request ({cause})")
    how = "went away" if diagnosis.failure else "stopped giving valid answers"
    if diagnosis.status == HTTPStatus.INTERNAL_SERVER_ERROR:  # its message may name the account
        how = "began to answer every request with an error"
    if waited_s is not None:
        how += f", and was not back in {duration(waited_s)}"
    return Unreachable(f"the server {how} ({cause})")


def describe_diagnosis(diagnosis: Response) -> str:
    """Say in a few words why a replica is unhealthy."""
    return diagnosis.error or "a request that it had answered validly now gets an invalid answer"


def _doubled(failures_before_check: int) -> int:
    """Return how many failures call for the next check, after one that passed."""
    return min(2 * failures_before_check, _MAX_FAILURES_BEFORE_CHECK)


class CountFailures:
    """The policy of a race or a tune: send each request once, and record any failure."""

    is_timed = True

    def __init__(self, scheduler: Scheduler, *, ends_stalls: bool) -> None:
        self.ends_stalls = ends_stalls
        self._scheduler = scheduler
        self._health = HealthCheck()
        self._severe_failures = 0  # in a row
        self._failures_before_check = _MIN_FAILURES_BEFORE_CHECK

    async def attempt(self, pending: PendingRequest, replica: int, due: float) -> Response:
        """Send a request once."""
        scheduler = self._scheduler
        scheduler.sender.monitor.start()
        response = await scheduler.sender.send(
            pending.request, scheduler.workload.role, replica, due
        )
        if response.failure:
            await self._stop_if_unusable(response)
        else:
            self._severe_failures = 0
        scheduler.settle(1)
        return response

    async def _stop_if_unusable(self, response: Response) -> None:
        """Raise Unusable if repeated stalls or refusals are confirmed by a health check."""
        if not response.stalled and not is_refused(response):
            return
        self._severe_failures += 1
        if self._severe_failures == self._failures_before_check:
            diagnosis = await self._health.diagnose(self._scheduler.sender, response.replica)
            if diagnosis and (diagnosis.stalled or is_refused(diagnosis)):
                raise stop_error(diagnosis)
            self._severe_failures = 0
            self._failures_before_check = _doubled(self._failures_before_check)


class _FailedRow(NamedTuple):
    """A row that has used up its attempts."""

    pending: PendingRequest
    prediction: Prediction
    failed_s: float  # on the sender's clock


@dataclass
class _ReplicaHealth:
    """What is known of one replica's health."""

    number: int
    failures: int = 0  # since its last valid answer or check
    failures_before_check: int = _MIN_FAILURES_BEFORE_CHECK
    failed_rows: list[_FailedRow] = field(default_factory=list)
    diagnosis: Response | None = None  # while it is out of use
    out_since: float = 0.0


class RetryFailures:
    """The policy of a job: store valid answers, retry the rest, and check suspect replicas.

    A row is stored as failed only after its replica has proved healthy, by a later valid answer or
    by a health check. So an unhealthy server leaves no row without a label.
    """

    is_timed = False
    ends_stalls = True

    def __init__(self, scheduler: Scheduler, *, longest_wait_s: float) -> None:
        """`longest_wait_s` limits the wait for a server during an outage."""
        workload = scheduler.workload
        sink = scheduler.sink
        assert workload.variant and sink.store and sink.reconnect
        self._scheduler = scheduler
        self._variant = workload.variant
        self._longest_wait_s = longest_wait_s
        self._sender = scheduler.sender
        self._sender.requeues = True
        self._sender.waits_alone = isinstance(workload.load, AdaptiveLoop)
        self._dispatcher = scheduler.dispatcher
        self._health = HealthCheck(workload.known_good)
        self._store = sink.store
        self._reconnect = sink.reconnect
        self._replicas = [_ReplicaHealth(number) for number in range(scheduler.replicas)]
        self._failed_row_count = 0
        self._deferred: list[PendingRequest] = []  # throttled while others got in

    async def attempt(self, pending: PendingRequest, replica: int, due: float) -> Response:
        """Send a request, store its valid answers, and handle the rows that have none.

        The slot waits for the store, so that a kill loses only what is in flight.
        """
        request = pending.request
        workload = self._scheduler.workload
        response, sent = await self._sender.send_within_limits(request, workload.role, replica, due)
        state = self._replicas[replica]
        predictions = self._sender.client.predictions(response)
        if cause := too_long_cause(sent, response, workload.endpoint):
            predictions = [Prediction(row, "too_long", cause=cause) for row in request.items]
        failed = [prediction for prediction in predictions if prediction.outcome != "valid"]
        if len(failed) < len(predictions):
            state.failures = 0
            self._health.known_good.append(request)
            valid = predictions
            if failed:
                valid = [prediction for prediction in predictions if prediction.outcome == "valid"]
            await self._store(valid)
            if state.failed_rows:
                await self._store_failed_rows(state, failed_before_s=response.sent_s)
        if not failed:
            self._scheduler.settle(1)
        elif cause and len(predictions) == 1:
            await self._store(failed)
            self._scheduler.settle(1)
        elif (
            is_throttled(response) and not pending.attempts and len(self._deferred) < _MAX_DEFERRED
        ):
            # A large row may get in once the others have stopped using up the limit.
            pending.attempts = 1
            self._deferred.append(pending)
        else:
            self._handle_failure(pending, failed, response, state)
        if self._failed_row_count or self._deferred:
            self._act_if_idle()
        return response

    def _handle_failure(
        self,
        pending: PendingRequest,
        failed: list[Prediction],
        response: Response,
        replica: _ReplicaHealth,
    ) -> None:
        """Retry a request, split its pack, or set its row aside. Check a suspect replica."""
        is_pack = len(pending.request.items) > 1
        outcome = failed[0].outcome
        # The limit takes a minute to recover from the other rows.
        awaits_its_turn = is_throttled(response) and self._scheduler.workload.limiter.waiting_helps
        if not response.unreachable and not awaits_its_turn:
            pending.attempts += 1
            # A crash breaks every request in flight, so those that break again are sent apart.
            is_broken = response.failure in ("connection", "cut")
            pending.may_crash_server = pending.attempts > 1 and is_broken
        is_repeated = (
            response.text == pending.invalid_text and not pending.request.decoding.temperature
        )
        is_final = outcome == "too_long" or (not response.failure and (is_pack or is_repeated))
        pending.failed_on = replica.number
        pending.invalid_text = None if response.failure else response.text
        if not is_final and pending.attempts < failures.attempts_allowed(outcome, response):
            delay_s = failures.backoff_s(pending.attempts) if response.failure else 0
            if is_throttled(response):
                delay_s = response.retry_after_s or (_TURN_WAIT_S if awaits_its_turn else delay_s)
                delay_s = min(delay_s, failures.RATE_WINDOW_S)
            self._dispatcher.retry(pending, delay_s)
        elif is_pack:
            self._split_pack(pending, [prediction.row for prediction in failed])
        else:
            replica.failed_rows.append(_FailedRow(pending, failed[0], self._sender.elapsed_s))
            self._failed_row_count += 1
            if replica.diagnosis:
                self._scheduler.start(self._retry_elsewhere(replica))
        replica.failures += 1
        # After a possible crash, the next rows would spend their attempts on a server that is down.
        is_suspect = response.unreachable or response.stalled or pending.may_crash_server
        if is_suspect or replica.failures >= replica.failures_before_check:
            self._begin_check(replica)

    def _split_pack(self, pack: PendingRequest, rows: list[str]) -> None:
        """Queue a single-row request for each of a pack's failed rows."""
        assert pack.prompts
        self._dispatcher.unsettled += len(rows) - 1
        for row in rows:
            (request,) = self._variant.shape.requests({row: pack.prompts[row]}, 0)
            self._dispatcher.retry(PendingRequest(request, failed_on=pack.failed_on))

    async def _store_failed_rows(self, replica: _ReplicaHealth, failed_before_s: float) -> None:
        """Store as final the rows that failed on a replica before `failed_before_s`."""
        final = [row.prediction for row in replica.failed_rows if row.failed_s <= failed_before_s]
        del replica.failed_rows[: len(final)]
        self._failed_row_count -= len(final)
        if final:
            await self._store(final)
            self._scheduler.settle(len(final))
            self._act_if_idle()

    async def _retry_elsewhere(self, replica: _ReplicaHealth) -> None:
        """Give the rows that failed on an unhealthy replica another attempt, up to a limit."""
        rows = replica.failed_rows
        replica.failed_rows = []
        for row in rows:
            if row.pending.spare_attempts < failures.MAX_SPARE_ATTEMPTS:
                row.pending.spare_attempts += 1
                self._failed_row_count -= 1
                self._dispatcher.retry(row.pending)
            else:
                replica.failed_rows.append(row)
        await self._store_failed_rows(replica, self._sender.elapsed_s)

    def _act_if_idle(self) -> None:
        """Once no other request is left, send deferred rows, or else check suspect replicas."""
        if self._failed_row_count + len(self._deferred) < self._dispatcher.unsettled:
            return
        if self._deferred:
            while self._deferred:
                self._dispatcher.retry(self._deferred.pop())
        else:
            for replica in self._replicas:
                if replica.failed_rows:
                    self._begin_check(replica)

    def _begin_check(self, replica: _ReplicaHealth) -> None:
        """Take a replica out of use and start to check it, unless it is out of use already."""
        if self._dispatcher.in_use[replica.number]:
            self._dispatcher.in_use[replica.number] = False
            self._dispatcher.wake()
            self._scheduler.start(self._check(replica))

    async def _check(self, replica: _ReplicaHealth) -> None:
        """Check a replica, wait for it if it is unhealthy, and then put it back in use."""
        began_s = self._sender.elapsed_s
        if diagnosis := await self._health.diagnose(self._sender, replica.number):
            replica.diagnosis = diagnosis
            replica.out_since = clock.now()
            await self._wait_until_healthy(replica, diagnosis)
            replica.diagnosis = None
            replica.failures_before_check = _MIN_FAILURES_BEFORE_CHECK
        else:
            replica.failures_before_check = _doubled(replica.failures_before_check)
            await self._store_failed_rows(replica, began_s)
        replica.failures = 0
        self._dispatcher.in_use[replica.number] = True
        self._dispatcher.wake()
        self._act_if_idle()

    async def _wait_until_healthy(self, replica: _ReplicaHealth, diagnosis: Response) -> None:
        """Wait until a replica is healthy. Raise Unusable once none is worth waiting for."""
        if all(other.diagnosis and is_refused(other.diagnosis) for other in self._replicas):
            raise stop_error(diagnosis)
        name = "The server" if len(self._replicas) == 1 else f"Replica {replica.number + 1}"
        self._scheduler.sink.say(
            f"{name} is out of use until it answers validly again: {describe_diagnosis(diagnosis)}"
        )
        await self._retry_elsewhere(replica)

        async def diagnose() -> Response | None:
            if isinstance(found := await self._reconnect(replica.number), str):
                return Response(role="check", failure="connection", error=found)
            self._sender.client.move_to(found)
            return await self._health.diagnose(self._sender, replica.number)

        await await_recovery(
            diagnose, lambda: all(map(self._is_overdue, self._replicas)), self._patience_s(replica)
        )
        self._scheduler.sink.say(f"{name} is back.")

    def _patience_s(self, replica: _ReplicaHealth) -> float:
        """Return how long to wait for a replica: longer in an old job, as it may be unattended."""
        ran_s = replica.out_since - self._sender.began
        return failures.patience_s(ran_s, self._longest_wait_s)

    def _is_overdue(self, replica: _ReplicaHealth) -> bool:
        """Return whether a replica has been unhealthy for longer than the job waits."""
        out_s = clock.now() - replica.out_since
        return replica.diagnosis is not None and out_s > self._patience_s(replica)
