"""A backend's server while it runs: started if need be, reached, and identified."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.client.engines.address import Address
from evalkit.client.engines.probe import Probe, open_session
from evalkit.servers import machine, supervisor
from evalkit.servers.identify import as_one, engine_at, identity_at, require_unchanged
from evalkit.servers.launcher import Launcher
from evalkit.servers.process import KeptServer, ServerProcess, require_free
from evalkit.store.conditions import Load
from evalkit.store.facts import Gauges
from evalkit.store.manifest import Identity
from evalkit.workflows.plan.plan import Plan
from evalkit.workflows.plan.race_input import request_headers

_GAUGES_EVERY_S = 0.5
_LINGERING_S = supervisor.GRACE_S + 5


@dataclass(frozen=True)
class Server:
    launcher: Launcher
    endpoint: Endpoint
    identity: Identity
    probes: list[Probe]
    process: ServerProcess | None
    startup_s: float | None
    unlisted: str | None  # what it lists instead, where our model is not among them

    @property
    def alive(self) -> bool:
        return self.process is None or self.process.running

    async def counters(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for probe in self.probes:
            totals.update(await self.endpoint.engine.counters(probe))
        return dict(totals)

    async def watch_gauges(self, emit: Callable[[Gauges], None]) -> None:
        """Until it is cancelled, or the server turns out to have none."""
        began, has_any = clock.now(), False
        while True:
            at_s = clock.now() - began
            read = [await self.endpoint.engine.gauges(probe) for probe in self.probes]
            if all(read):
                waiting, used = (
                    [v for one in read for v in one.get(key, ())] for key in ("waiting", "kv_cache")
                )
                emit(
                    Gauges(
                        at_s=at_s,
                        waiting=sum(waiting) if waiting else None,
                        kv_cache=max(used, default=None),
                    )
                )
                has_any = True
            elif not has_any:
                return
            await asyncio.sleep(_GAUGES_EVERY_S)

    async def require_unchanged(self) -> None:
        endpoint = self.endpoint
        for probe in self.probes:
            await require_unchanged(probe, endpoint.engine, self.identity, endpoint.secrets)

    async def unload(self) -> None:
        for probe in self.probes:
            await self.endpoint.engine.unload(probe)

    def sampler(self) -> machine.Sampler:
        """Samples of this machine are credited only to a backend that runs on it."""
        backend, addresses = self.launcher.backend, [probe.address for probe in self.probes]
        local = backend.local
        serving = []
        if local is None:
            elsewhere = backend.proxy or self.endpoint.engine.runs_elsewhere
            local = not elsewhere and all(one.on_this_machine for one in addresses)
        if local:
            serving = machine.listeners(addresses)
        if not local or (not backend.local and any(map(machine.leads_elsewhere, serving))):
            return machine.Sampler(None, [], on_gpu=False)
        supervisor_pid = self.process.supervisor_pid if self.process else None
        return machine.Sampler(supervisor_pid, serving, on_gpu=self.launcher.gguf is None)


@dataclass(frozen=True, kw_only=True)
class Access:
    """How a backend's server is reached during one run."""

    plan: Plan
    backend: str
    kept: KeptServer
    log: Path | None = None
    strict: bool = True  # False races a server that does not say what it serves
    may_linger: bool = False  # the server of a killed run may still be on its way out

    @property
    def launcher(self) -> Launcher:
        return self.plan.launchers[self.backend]

    @asynccontextmanager
    async def server(self, load: Load, known: Identity | None) -> AsyncIterator[Server]:
        """Raises Unusable if it cannot be had, or is not the server that is `known`."""
        plan, launcher = self.plan, self.launcher
        backend, launch = launcher.backend, launcher.launch(load)
        headers, secrets = request_headers(backend), plan.secrets
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(open_session(headers, backend.proxy))
            probes = [Probe(session, Address.parse(url)) for url in launch.urls]
            process, startup_s = self.kept.take(launch), None
            is_new = launch.command and not process
            if is_new:
                for probe in probes:
                    await require_free(probe.address, _LINGERING_S * self.may_linger)
                process = ServerProcess(launch.command, launch.env, plan.base, self.log, secrets)
            if process:
                keep = self.backend in plan.settings or bool(plan.search_rows)
                stack.enter_context(self.kept.holding(launch, process, keep=keep))
            if process and is_new:
                startup_s = await process.await_ready(probes, backend.start_timeout)
            replicas = []
            for probe in probes:
                engine, doubt = await engine_at(
                    probe, backend, launch.model, known, strict=self.strict
                )
                found = await identity_at(probe, engine, secrets)
                digest = launcher.gguf_digest or found.digest
                replicas.append(msgspec.structs.replace(found, digest=digest))
            endpoint = Endpoint(
                engine=replace(
                    engine, shared_cache=plan.race.cache == "shared", streams=backend.stream
                ),
                urls=[probe.address.at(engine.chat_route) for probe in probes],
                headers=headers,
                proxy=backend.proxy,
                extra_body=backend.extra_body,
                omit=backend.omit,
                timeout_s=plan.race.timeout,
                max_reply_bytes=int(plan.race.max_reply_mib * 2**20),
                secrets=secrets.of_backend(self.backend),
                throttle=plan.throttles[self.backend],
                through_sdk=backend.client == "openai",
                started_here=process is not None,
            )
            yield Server(
                launcher, endpoint, as_one(replicas, known), probes, process, startup_s, doubt
            )
