"""The requests that are still to be sent, and the replica that each goes to."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from evalkit.task.request import Request


@dataclass(slots=True, eq=False)
class Work:
    """One request, with the history of its attempts."""

    request: Request
    prompts: Mapping[str, str] | None = None  # of a pack's rows, to ask for them one by one
    attempts: int = 0
    spare_attempts: int = 0  # that it got after failing on a sick server
    failed_on: int | None = None  # the replica of its last attempt
    invalid_text: str | None = None  # the answer to its last attempt
    may_crash_a_server: bool = False  # no two such requests are in flight together


class Backlog:
    """Hands out work to slots. A slot sends to its own replica, unless that is out of use."""

    def __init__(self, replicas: int, slots: int) -> None:
        self.ready: deque[Work] = deque()
        self.unsettled = 0  # in flight, waiting, or waiting to be sent again
        self.in_use = [True] * replicas
        self._retries: list[Work] = []
        self._in_flight = [0] * replicas
        self._most_in_flight = -(-slots // replicas)  # on one replica, whatever the others do
        self._reserved: Counter[int] = Counter()
        self._isolated: Work | None = None
        self._changed = asyncio.Event()

    def add(self, works: Iterable[Work]) -> None:
        """Add new work."""
        before = len(self.ready)
        self.ready.extend(works)
        self.unsettled += len(self.ready) - before
        self.wake()

    def retry(self, work: Work, after_s: float = 0) -> None:
        """Hand out unsettled work again, before any that is new."""
        if after_s:
            asyncio.get_running_loop().call_later(after_s, self.retry, work)
        else:
            self._retries.append(work)
            self.wake()

    def reserve(self, replicas: list[int]) -> None:
        """Keep one request for each of `replicas`, or quick ones would leave slow ones none."""
        self._reserved = Counter(replicas[: len(self.ready)])

    def take(self, home: int) -> tuple[Work, int] | None:
        """Return the next work for a slot of replica `home`, and the replica to send it to."""
        for work in self._retries:
            if work.may_crash_a_server and self._isolated:
                continue
            if (replica := self._replica_for(home, work.failed_on)) is not None:
                self._retries.remove(work)
                self._isolated = work if work.may_crash_a_server else self._isolated
                self._in_flight[replica] += 1
                return work, replica
        if home in self._reserved:
            self._reserved -= Counter([home])
        elif not self.ready or (self._reserved and len(self.ready) <= self._reserved.total()):
            return None
        if (replica := self._replica_for(home, None)) is None:
            return None
        self._in_flight[replica] += 1
        return self.ready.popleft(), replica

    def release(self, work: Work, replica: int, home: int) -> None:
        """Note that the work which a slot of replica `home` took is back."""
        if work is self._isolated:
            self._isolated = None
        self._in_flight[replica] -= 1
        if replica != home or self._retries:
            self.wake()

    def wake(self) -> None:
        """Let the slots that have nothing to send look again."""
        self._changed.set()
        self._changed.clear()

    async def changed(self) -> None:
        """Wait until there may be work to take."""
        await self._changed.wait()

    def _replica_for(self, home: int, avoided: int | None) -> int | None:
        in_flight = self._in_flight
        most = self._most_in_flight
        if self.in_use[home] and home != avoided and in_flight[home] < most:
            return home
        usable = [replica for replica, is_used in enumerate(self.in_use) if is_used]
        wanted = [replica for replica in usable if replica != avoided] or usable
        free = (replica for replica in wanted if in_flight[replica] < most)
        return min(free, key=in_flight.__getitem__, default=None)
