"""A backend's turn on the machine. Its server starts when needed, and stops before the next."""

from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import msgspec

from evalkit.client.engines.probe import Unusable
from evalkit.execution.asker import Emit, asking
from evalkit.servers.server import Access, Server
from evalkit.store.conditions import Condition, Load
from evalkit.store.manifest import BackendFacts, StoredFinding
from evalkit.task.request import Request
from evalkit.task.variant import Variant

_MESSAGE_CHARS = 1000


class ServerSession:
    def __init__(self, access: Access, known: BackendFacts) -> None:
        self._access = access
        self._facts = known
        self._running = AsyncExitStack()
        self._server: Server | None = None
        self._started_for: Load | None = None
        self._warm_latency_s: dict[str, float] = {}  # by variant

    @property
    def facts(self) -> BackendFacts:
        """All that is known of the backend by now. Saving it is the caller's job."""
        return self._facts

    @property
    def server_alive(self) -> bool:
        return self._server is not None and self._server.alive

    def variant(self, name: str) -> Variant:
        """As this backend is asked it."""
        return self._access.plan.variants[name].constrained(self._facts.setups[name].form)

    def learn(self, **facts: Any) -> None:
        self._facts = msgspec.structs.replace(self._facts, **facts)

    def start_for(self, load: Load) -> Load | None:
        """Loads with the same answer are served by one start of the server."""
        return Load(load.concurrency) if self._access.launcher.starts_for_each_load else None

    async def server_for(self, load: Load) -> Server:
        server = self._server
        if server is None or not server.alive or self.start_for(load) != self._started_for:
            await self.aclose()
            opening = self._access.server(load, self._facts.identity)
            server = self._server = await self._running.enter_async_context(opening)
            self._started_for = self.start_for(load)
            self._learn_from(server)
        return replace(server, endpoint=server.endpoint.speaking(self._facts.dialect))

    async def warm_up(self, condition: Condition, requests: list[Request], emit: Emit) -> float:
        """Warms a cold server. Returns the latency of one request alone, or 0 if none answered."""
        if condition.variant not in self._warm_latency_s:
            server = await self.server_for(condition.load)
            async with asking(server.endpoint, "warm-up", emit) as asker:
                replies = [
                    await asker.ask(request, replica)
                    for replica in asker.replicas
                    for request in islice(cycle(requests), self._access.plan.race.warmup)
                ]
            # The quickest, because the first may include loading the model.
            latencies = (one.latency_s for one in replies if not one.failure)
            self._warm_latency_s[condition.variant] = min(latencies, default=0.0)
        return self._warm_latency_s[condition.variant]

    def cool_down(self) -> None:
        """The next pass is warmed up again."""
        self._warm_latency_s.clear()

    async def empty_cache(self) -> None:
        """Unload the model, where that is what empties the cache. It also frees the GPU."""
        if self._server and self._server.endpoint.cache_control == "unload":
            self.cool_down()
            await self._server.unload()

    def note(self, error: Unusable, load: Load | None = None) -> StoredFinding:
        message = self._access.plan.secrets.scrub(str(error))[:_MESSAGE_CHARS]
        problem = StoredFinding(
            code=error.code, message=message, load=load, log_tail=error.log_tail
        )
        if problem not in self._facts.problems:
            self.learn(problems=[*self._facts.problems, problem])
        return problem

    async def aclose(self) -> None:
        self._server = None
        self.cool_down()
        await self._running.aclose()

    def _learn_from(self, server: Server) -> None:
        found, known = server.identity, self._facts.identity
        # Slots that follow the load describe a pass, not the backend.
        first = msgspec.structs.replace(found, slots=None) if self._started_for else found
        startup = [] if server.startup_s is None else [server.startup_s]
        self.learn(
            identity=msgspec.structs.replace(known or first, simulated=found.simulated),
            cache_control=server.endpoint.speaking(self._facts.dialect).cache_control,
            startups_s=self._facts.startups_s + startup,
        )
