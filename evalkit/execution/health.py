"""Tell a server that is away or sick from rows that fail, and wait for it to come back."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from itertools import cycle, islice

from evalkit.client.engines.probe import Unreachable, Unusable
from evalkit.execution.failures import FailureKind, kind_of, points_to_an_outage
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
