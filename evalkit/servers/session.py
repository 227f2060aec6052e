"""The session through which every verb starts, warms up and waits for a backend's server."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import msgspec

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.client.probe import Unreachable, Unusable
from evalkit.execution.failures import is_refused, suggests_outage
from evalkit.execution.loads import ClosedLoop
from evalkit.execution.recovery import HealthCheck, await_recovery, stop_error
from evalkit.execution.scheduler import PolicyFactory, Workload
from evalkit.execution.sender import BackendClient, KnownRequests, Requester, Sender, Sink
from evalkit.servers.server import Server, ServerChanged, ServerSettings, open_server
from evalkit.store.facts import Response, Role
from evalkit.store.manifest import BackendFacts, StoredFinding
from evalkit.store.race import Condition, Load
from evalkit.task.request import Request, unique_mark

_MAX_MESSAGE_CHARS = 1000


class ServerSession:
    """Manages one backend's server, which starts when it is needed and stops at `aclose`.

    `facts` holds all that is known of the backend so far. The caller saves it.
    """

    def __init__(
        self, settings: ServerSettings, facts: BackendFacts, probes: Sequence[Request]
    ) -> None:
        """`probes` are any of the task's requests, to check the server with."""
        self.settings = settings
        self.facts = facts
        self.known = KnownRequests(probes, is_resumed=settings.may_linger)
        self.has_answered = facts.ready  # until it has, a failure is no outage
        self.is_worth_waiting_for = False  # it has answered since it was last given up
        self.slowest_s = 0.0  # of the answers that were watched
        self._health = HealthCheck()
        self._running = AsyncExitStack()
        self._reconnecting = asyncio.Lock()
        self._server: Server | None = None
        self._started_for: Load | None = None
        self._warm_latency_s: dict[str, float] = {}  # by variant
        self._last_sent: dict[int, Response] = {}  # by replica
        self._was_unreachable = False

    def learn(self, **facts: Any) -> None:
        """Update fields of `facts`."""
        self.facts = msgspec.structs.replace(self.facts, **facts)

    def note(self, error: Unusable, load: Load | None = None) -> StoredFinding:
        """Add an error to `facts` as a finding, and return the finding."""
        message = self.settings.secrets.scrub(str(error))[:_MAX_MESSAGE_CHARS]
        found = StoredFinding(code=error.code, message=message, load=load, log_tail=error.log_tail)
        if found not in self.facts.problems:
            self.learn(problems=[*self.facts.problems, found])
        return found

    def launch_load(self, load: Load) -> Load | None:
        """Return the load that a server is started for, or None if one start serves them all."""
        if self.settings.launcher.starts_for_each_load:
            return Load(load.concurrency)
        return None

    async def server_for(self, load: Load) -> Server:
        """Return the server, started anew if it has died or was started for another load."""
        self.settings.meter.start_charging_time()
        server = self._server
        if server is None or not server.alive or self.launch_load(load) != self._started_for:
            await self.aclose()
            opening = open_server(self.settings, load, self.facts.identity)
            server = self._server = await self._running.enter_async_context(opening)
            self._started_for = self.launch_load(load)
            self.settings = replace(self.settings, may_linger=False)
            self._learn_from(server)
        return replace(server, endpoint=server.endpoint.with_dialect(self.facts.dialect))

    async def workload(self, load: Load, policy: PolicyFactory, slowest_s: float) -> Workload:
        """Return a closed-loop workload at the load's concurrency, for this session's server."""
        return Workload(
            endpoint=(await self.server_for(load)).endpoint,
            limiter=self.settings.limiter,
            meter=self.settings.meter,
            load=ClosedLoop(load.concurrency),
            policy=policy,
            known=self.known,
            slowest_s=slowest_s,
        )

    @asynccontextmanager
    async def requester(
        self, load: Load, role: Role, sink: Sink, slowest_s: float = 0.0
    ) -> AsyncIterator[Requester]:
        """Yield a requester for single requests. If `slowest_s` is set, stalled ones are ended."""
        server = await self.server_for(load)
        async with aclosing(BackendClient(server.endpoint, cache_salt=unique_mark())) as client:
            sender = Sender(
                client,
                self.settings.limiter,
                sink,
                slowest_s,
                meter=self.settings.meter,
                known=self.known,
            )
            stalls = asyncio.create_task(sender.watch_for_stalls(lambda _: bool(slowest_s)))
            try:
                yield Requester(server.endpoint, sender, role, server.reached)
            finally:
                stalls.cancel()

    async def warm_up(
        self, condition: Condition, requests: list[Request], sink: Sink, slowest_s: float
    ) -> float:
        """Warm a cold server. Return the latency of one request alone, or 0 if none answered."""
        if condition.variant not in self._warm_latency_s:
            async with self.requester(condition.load, "warm-up", sink, slowest_s) as requester:
                replies = [
                    await requester.ask(request, replica)
                    for replica in requester.replicas
                    for request in islice(cycle(requests), self.settings.race.warmup)
                ]
            # The quickest, because the first may include loading the model.
            latencies = (reply.latency_s for reply in replies if not reply.failure)
            self._warm_latency_s[condition.variant] = min(latencies, default=0.0)
        return self._warm_latency_s[condition.variant]

    async def empty_cache(self) -> None:
        """Unload the model, where that is what empties the cache. It also frees the GPU."""
        if self._server and self._server.endpoint.cache_control == "unload":
            self._warm_latency_s.clear()
            await self._server.unload()

    def watching(self, sink: Sink) -> Sink:
        """Wrap a sink so that `had_outage` judges by its responses, and by no earlier ones."""
        self._was_unreachable = False
        self._last_sent.clear()

        def record(response: Response) -> None:
            sink.record(response)
            if not response.failure:
                self.has_answered = self.is_worth_waiting_for = True
                self.slowest_s = max(self.slowest_s, response.latency_s)
            elif response.unreachable:
                self._was_unreachable = True
            if response.role != "warm-up":
                latest = self._last_sent.get(response.replica, response)
                if response.sent_s >= latest.sent_s:
                    self._last_sent[response.replica] = response

        return sink._replace(record=record)

    async def had_outage(self, load: Load, sink: Sink) -> bool:
        """Return whether the server had an outage during the watched requests.

        It had one if it was unreachable, or if its last request failed and a health check fails
        too. Raises Unusable if it refuses every request.
        """
        last = self._last_sent.values()
        was_refused = any(map(is_refused, last))
        if not was_refused and (not self.has_answered or self._was_unreachable):
            return self.has_answered
        if not was_refused and not any(map(suggests_outage, last)):
            return False
        is_alive = self._server is not None and self._server.alive
        return not is_alive or await self._diagnose(load, sink) is not None

    async def await_return(self, load: Load, sink: Sink, patience_s: float) -> float:
        """Wait for an outage to end and return how long that took, or raise Unreachable.

        A server that evalkit started is restarted.
        """
        began = clock.now()
        diagnose = partial(self._diagnose, load, sink)
        try:
            await await_recovery(diagnose, lambda: clock.now() - began > patience_s, patience_s)
        except Unreachable:
            self.is_worth_waiting_for = False
            raise
        self._warm_latency_s.clear()
        return clock.now() - began

    async def reconnect(self, load: Load, replica: int) -> Endpoint | str:
        """Start or identify a replica again. Return its endpoint, or why it cannot be used.

        Raises ServerChanged if it came back with other software or weights.
        """
        try:
            async with self._reconnecting:
                server = await self.server_for(load)
            await server.reidentify(replica)
        except ServerChanged:
            raise
        except Unusable as error:
            return self.settings.secrets.scrub(str(error))
        return server.endpoint

    async def require_unchanged(self) -> bool:
        """Raise ServerChanged if the server has changed. Return false if it could not be asked."""
        return self._server is not None and await self._server.require_unchanged()

    async def aclose(self) -> None:
        """Release the server. The session can be used again."""
        self._server = None
        self._warm_latency_s.clear()
        await self._running.aclose()

    async def _diagnose(self, load: Load, sink: Sink) -> Response | None:
        """Return a failed health check of any replica. Raise Unusable if it is refused."""
        slowest_s = max((setup.latency_s or 0 for setup in self.facts.setups.values()), default=0)
        try:
            async with self.requester(load, "check", sink, slowest_s) as requester:
                for replica in requester.replicas:
                    if diagnosis := await self._health.diagnose(requester.sender, replica):
                        if is_refused(diagnosis):
                            raise stop_error(diagnosis)
                        return diagnosis
        except Unreachable as error:
            return Response(role="check", failure="connection", error=str(error))
        return None

    def _learn_from(self, server: Server) -> None:
        """Add a newly opened server's identity, cache control and start-up time to `facts`."""
        found = server.identity
        if self._started_for:  # slots that follow the load describe a pass, not the backend
            found = msgspec.structs.replace(found, slots=None)
        self.learn(
            identity=msgspec.structs.replace(
                self.facts.identity or found, simulated=found.simulated
            ),
            cache_control=server.endpoint.with_dialect(self.facts.dialect).cache_control,
        )
        if server.startup_s is not None:
            self.learn(startups_s=[*self.facts.startups_s, server.startup_s])
