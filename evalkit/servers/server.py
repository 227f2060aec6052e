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
from evalkit.client.engines.generic import Engine
from evalkit.client.engines.probe import Probe, Unreachable, open_session
from evalkit.execution.rate_limit import RateLimiter
from evalkit.execution.spending import Meter
from evalkit.servers import machine, supervisor
from evalkit.servers.identify import combined_identity, engine_at, identity_at, require_unchanged
from evalkit.servers.launcher import Launcher
from evalkit.servers.process import KeptServer, ServerProcess, require_free
from evalkit.store.conditions import Load
from evalkit.store.facts import Gauges
from evalkit.store.manifest import Identity
from evalkit.store.race import Race
from evalkit.store.secrets import Secrets

_GAUGES_EVERY_S = 0.5
_LINGERING_S = supervisor.GRACE_S + 5


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """How one backend's server is started and reached."""

    name: str
    race: Race
    launcher: Launcher
    base: Path  # where it is started
    headers: dict[str, str]
    secrets: Secrets
    limiter: RateLimiter
    meter: Meter
    kept: KeptServer
    start_timeout_s: float
    keeps_running: bool  # afterwards, since the next backend may need the very same server
    usual_model: str | None = None  # as the user's own requests name it
    log: Path | None = None
    strict: bool = True  # False races a server that does not say what it serves
    may_linger: bool = False  # the server of a killed run may still be on its way out
    needs_every_replica: bool = True


@dataclass(frozen=True)
class Server:
    """A running server, with all its replicas."""

    settings: ServerSettings
    endpoint: Endpoint
    identity: Identity
    probes: list[Probe]  # one for each replica
    reached: list[int]  # the replicas that answered when it was opened
    process: ServerProcess | None
    startup_s: float | None
    unlisted: str | None  # what it lists instead, where our model is not among them

    @property
    def alive(self) -> bool:
        """Whether its process, if evalkit started one, is still running."""
        return self.process is None or self.process.running

    async def counters(self) -> dict[str, float]:
        """Read the server's own running totals, summed over its replicas."""
        totals: Counter[str] = Counter()
        for probe in self.probes:
            totals.update(await self.endpoint.engine.counters(probe))
        return dict(totals)

    async def watch_gauges(self, emit: Callable[[Gauges], None]) -> None:
        """Sample the server's gauges until cancelled, or until it turns out to have none."""
        began = clock.now()
        has_any = False
        while True:
            at_s = clock.now() - began
            read = [await self.endpoint.engine.gauges(probe) for probe in self.probes]
            if all(read):
                waiting, used = (
                    [v for gauges in read for v in gauges.get(key, ())]
                    for key in ("waiting", "kv_cache")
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

    async def identify_again(self, replica: int) -> None:
        """Raise Unusable unless a replica that was away answers, and as the same model."""
        probe = Probe(self.probes[replica].session, self.probes[replica].address)
        *_, identity = await _identify(
            self.settings, probe, self.endpoint.engine.model, self.identity
        )
        combined_identity([identity], self.identity)

    async def require_unchanged(self) -> bool:
        """Raise ServerChanged if a replica has other software or weights. Say if all answered."""
        engine = self.endpoint.engine
        secrets = self.endpoint.secrets
        answered = [await require_unchanged(p, engine, self.identity, secrets) for p in self.probes]
        return all(answered)

    async def unload(self) -> None:
        """Unload the model from every replica."""
        for probe in self.probes:
            await self.endpoint.engine.unload(probe)

    def sampler(self) -> machine.Sampler:
        """Return a sampler of this machine, which credits only a backend that runs on it."""
        launcher = self.settings.launcher
        backend = launcher.backend
        addresses = [probe.address for probe in self.probes]
        local = backend.local
        serving = []
        if local is None:
            elsewhere = backend.proxy or self.endpoint.engine.runs_elsewhere
            local = not elsewhere and all(address.on_this_machine for address in addresses)
        if local:
            serving = machine.listeners(addresses)
        if not local or (not backend.local and any(map(machine.is_tunnel, serving))):
            return machine.Sampler(None, [], on_gpu=False)
        supervisor_pid = self.process.supervisor_pid if self.process else None
        return machine.Sampler(supervisor_pid, serving, on_gpu=launcher.gguf is None)


@asynccontextmanager
async def open_server(
    settings: ServerSettings, load: Load, known: Identity | None
) -> AsyncIterator[Server]:
    """Start a backend's server if need be, and identify it.

    Raises Unusable if it cannot be had, or is not the server that is `known`.
    """
    launcher = settings.launcher
    backend = settings.launcher.backend
    launch = launcher.launch(load)
    kept = settings.kept
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session(settings.headers, backend.proxy))
        probes = [Probe(session, Address.parse(url)) for url in launch.urls]
        process = kept.take(launch)
        startup_s = None
        is_new = launch.command and not process
        if is_new:
            for probe in probes:
                await require_free(probe.address, _LINGERING_S if settings.may_linger else 0)
            process = ServerProcess(
                launch.command, launch.env, settings.base, settings.log, settings.secrets
            )
        if process:
            stack.enter_context(kept.holding(launch, process, keep=settings.keeps_running))
        if process and is_new:
            startup_s = await process.await_ready(probes, settings.start_timeout_s)
        found = {}
        errors = []
        for replica, probe in enumerate(probes):
            try:
                found[replica] = await _identify(settings, probe, launch.model, known)
            except Unreachable as error:
                errors.append(error)
        if errors and (settings.needs_every_replica or not found):
            raise errors[0]
        engine, unlisted, _ = found[max(found)]
        identity = combined_identity([identity for _, _, identity in found.values()], known)
        endpoint = Endpoint(
            engine=replace(
                engine, shared_cache=settings.race.cache == "shared", streams=backend.stream
            ),
            urls=[probe.address.at(engine.chat_route) for probe in probes],
            headers=settings.headers,
            proxy=backend.proxy,
            extra_body=backend.extra_body,
            omit=backend.omit,
            timeout_s=settings.race.timeout,
            max_reply_bytes=int(settings.race.max_reply_mib * 2**20),
            secrets=settings.secrets.of_backend(settings.name),
            context=identity.context,
            through_sdk=backend.client == "openai",
            started_here=process is not None,
        )
        yield Server(
            settings, endpoint, identity, probes, list(found), process, startup_s, unlisted
        )


async def _identify(
    settings: ServerSettings, probe: Probe, model: str | None, known: Identity | None
) -> tuple[Engine, str | None, Identity]:
    """Return a replica's engine, what it lists if not our model, and its identity."""
    launcher = settings.launcher
    engine, unlisted = await engine_at(
        probe,
        launcher.backend,
        model,
        known,
        strict=settings.strict,
        usual_model=settings.usual_model,
    )
    identity = await identity_at(probe, engine, settings.secrets)
    digest = launcher.gguf_digest or identity.digest
    return engine, unlisted, msgspec.structs.replace(identity, digest=digest)
