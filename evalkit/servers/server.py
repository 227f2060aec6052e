"""Open a backend's server: start or reach it, and identify its engine and model.

`open_server` yields a `Server`, which holds the endpoint for requests, reads the server's own
metrics, and checks that its software and model have not changed.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.client.engines.compatible import LlamaCpp, Sglang, Vllm
from evalkit.client.engines.generic import Engine
from evalkit.client.engines.ollama import Ollama
from evalkit.client.probe import Address, Probe, Unreachable, Unusable, open_aiohttp_session
from evalkit.client.stream import error_message
from evalkit.errors import suggest
from evalkit.execution.rate_limit import RateLimiter
from evalkit.execution.spending import Meter
from evalkit.servers import machine, supervisor
from evalkit.servers.process import KeptServer, Launcher, ServerProcess, require_free_port
from evalkit.store.facts import Gauges
from evalkit.store.manifest import Identity
from evalkit.store.race import Backend, Load, Race
from evalkit.store.secrets import Secrets

# In the order they are tried. Others imitate Ollama's routes, so it comes after them.
ENGINES: dict[str, type[Engine]] = {
    engine.name: engine for engine in (Vllm, Sglang, LlamaCpp, Ollama, Engine)
}

_LOADING_POLL_S = 0.5
_GAUGES_EVERY_S = 0.5
_PORT_RELEASE_WAIT_S = supervisor.GRACE_S + 5


class _StillLoading(Unreachable):
    """The server answers, but is still loading its model."""


async def _correct_api_prefix(probe: Probe) -> None:
    """Find whether the API's routes lie under /v1, and correct the probe's address if need be."""
    address = probe.address
    if not address.prefix_is_guessed or (await probe.fetch("models"))[0] not in (404, 405):
        return
    other = Probe(probe.session, address.with_other_prefix)
    if await Engine.models(other):
        probe.address = other.address
    elif address.api_prefix and address.root.path.strip("/") and not await Ollama.recognises(probe):
        # With no list at either, only the chat route can tell. An empty request costs nothing.
        statuses = [
            (await candidate.fetch(Engine.chat_route, {"messages": []}))[0]
            for candidate in (probe, other)
        ]
        if statuses[0] == 404 != statuses[1]:
            probe.address = other.address


async def _detect_engine(
    probe: Probe, name: str | None, model: str | None, usual_model: str | None
) -> tuple[Engine, str | None]:
    """Return the engine at an address and, if a gateway does not list the model, some advice.

    If `model` is None, it uses the server's only model, or else `usual_model`.
    """
    status, content = await probe.fetch("models")
    reason = f"HTTP {status}: {error_message(content)}"
    if status == 503 and "loading" in reason.lower():
        raise _StillLoading(f"{probe.address} is not ready ({reason})")
    kind = await _engine_class(probe, name)
    served = await kind.models(probe)
    model = model or probe.address.deployment
    if model is None and len(served) != 1 and status < 500:
        model = usual_model
    if model is None and len(served) != 1:
        raise _no_model_error(probe, kind, served, status, reason)
    engine = await kind.serving(probe, model or served[0])
    if await engine.is_served(probe):
        return engine, None
    if served:
        advice = suggest(engine.model, served)
    else:
        advice = f"it has none{kind.no_models_hint}"
    # A gateway may serve aliases that it does not list. An engine's own list is complete.
    if kind is not Engine and await kind.recognises(probe):
        raise Unusable(f"{probe.address} has no model {engine.model!r}; {advice}")
    return engine, advice


def _no_model_error(
    probe: Probe, kind: type[Engine], served: list[str], status: int, reason: str
) -> Unusable:
    """Return the error for an unnamed model, where the server does not list exactly one."""
    if served:
        return Unusable(f"{probe.address} lists {', '.join(served)}: name one with --model")
    if status in (401, 403):
        return Unusable(
            f"{probe.address} refused to list its models ({reason}); name the variable that holds "
            "its key with --api-key-env, or, if the key may only chat, the model with --model"
        )
    if status in (502, 503, 504):
        return Unreachable(f"{probe.address} is not ready ({reason})")
    if status != 200:
        # LiteLLM answers so to a request without its key.
        hint = ". A gateway may want a key: --api-key-env" if status == 500 else ""
        return Unusable(
            f"{probe.address} does not look like a model server (HTTP {status} for its list "
            f"of models): check the URL, or name the model with --model{hint}"
        )
    advice = kind.no_models_hint or ": name one with --model"
    return Unusable(f"{probe.address} lists no models{advice}")


async def _engine_class(probe: Probe, name: str | None) -> type[Engine]:
    """Return the engine class that is named, or else the first that recognises the server."""
    if name:
        return ENGINES[name]
    for kind in ENGINES.values():
        if await kind.recognises(probe):
            return kind
    return Engine


class ServerChanged(Unusable):
    """A server now has other software or weights than when its work began."""


async def _choose_engine(
    settings: "ServerSettings", probe: Probe, model: str | None, known: Identity | None
) -> tuple[Engine, str | None]:
    """Detect the engine. Unless the settings are strict, fall back to a default on failure."""
    backend = settings.launcher.backend
    try:
        engine, unlisted = await _detect_once_loaded(probe, backend, model, settings.usual_model)
    except Unusable:
        if settings.strict:
            raise
        name = backend.engine
        model = model or "default"
        if known:
            name = known.engine
            model = known.model
        kind = await _engine_class(probe, name)
        engine = await kind.serving(probe, model)
        unlisted = None
    if backend.client == "openai" and engine.api != "openai":
        return await Engine.serving(probe, engine.model), None  # as the SDK meets it
    return engine, unlisted


async def _detect_once_loaded(
    probe: Probe, backend: Backend, model: str | None, usual_model: str | None
) -> tuple[Engine, str | None]:
    """Detect the engine, waiting up to the start timeout while the server loads its model."""
    deadline = clock.now() + backend.start_timeout
    while True:
        try:
            await _correct_api_prefix(probe)
            return await _detect_engine(probe, backend.engine, model, usual_model)
        except _StillLoading:
            if clock.now() > deadline:
                raise
            await asyncio.sleep(_LOADING_POLL_S)


async def _fetch_identity(probe: Probe, engine: Engine, secrets: Secrets) -> Identity:
    """Ask a server for its software and model, and mask any secret in the answer."""
    identity = await engine.identity(probe)
    masked = {
        key: secrets.scrub_name(value)
        for key, value in asdict(identity).items()
        if isinstance(value, str) and key != "engine"
    }
    return msgspec.structs.replace(identity, **masked, simulated=probe.simulated)


def _combine_identities(replicas: list[Identity], known: Identity | None) -> Identity:
    """Join the replicas' identities, adding their slots. Raises Unusable if any differ."""
    simulated = any(found.simulated for found in [*replicas, known] if found)
    first, *others = (msgspec.structs.replace(found, simulated=simulated) for found in replicas)
    for other in others:
        if changes := other.changes_from(first):
            raise Unusable(f"its replicas differ: {', '.join(changes)}")
    if known:
        _require_no_changes(first.changes_from(known))
    return msgspec.structs.replace(
        first, slots=first.slots and sum(found.slots or 0 for found in replicas)
    )


def _require_no_changes(changes: list[str]) -> None:
    if changes:
        raise ServerChanged(f"the server changed during the run: {', '.join(changes)}")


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
    may_linger: bool = False  # the server of a killed run may still hold the port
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
    # Its identity, and then each fuller one, since a server may give some facts only at times.
    described: list[Identity]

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
                waiting = [value for gauges in read for value in gauges.get("waiting", ())]
                used = [value for gauges in read for value in gauges.get("kv_cache", ())]
                sample = Gauges(at_s=at_s, kv_cache=max(used, default=None))
                if waiting:
                    sample.waiting = sum(waiting)
                emit(sample)
                has_any = True
            elif not has_any:
                return
            await asyncio.sleep(_GAUGES_EVERY_S)

    async def reidentify(self, replica: int) -> None:
        """Raise Unusable unless a replica answers after an outage, and with the same model."""
        probe = self.probes[replica].fresh()
        *_, identity = await _identify(
            self.settings, probe, self.endpoint.engine.model, self.identity
        )
        self._require_the_same(_combine_identities([identity], self.identity))

    def remember(self, facts: Identity) -> None:
        """Add the facts that the server has not given so far, to compare later ones with."""
        if (fuller := self.described[-1].filled_from(facts)) != self.described[-1]:
            self.described.append(fuller)

    def _require_the_same(self, identity: Identity) -> None:
        """Raise ServerChanged if a fact differs from when it was last given."""
        _require_no_changes(identity.changes_from(self.described[-1]))
        self.remember(identity)

    async def require_unchanged(self) -> bool:
        """Raise ServerChanged if any replica has changed. Return whether all answered."""
        answered = [await self._require_unchanged_replica(probe) for probe in self.probes]
        return all(answered)

    async def _require_unchanged_replica(self, earlier: Probe) -> bool:
        """Raise ServerChanged if a replica has changed. Return False if it no longer answers.

        `earlier` still holds the replies from when the server was opened.
        """
        engine = self.endpoint.engine
        probe = earlier.fresh()
        if not (served := await engine.models(probe)):
            return not await engine.models(earlier)
        if await engine.is_served(earlier) and not await engine.is_served(probe):
            _require_no_changes([f"model {engine.model} → {', '.join(served[:3])}"])
        self._require_the_same(await _fetch_identity(probe, engine, self.endpoint.secrets))
        return True

    async def unload(self) -> None:
        """Unload the model from every replica."""
        for probe in self.probes:
            await self.endpoint.engine.unload(probe)

    def sampler(self) -> machine.Sampler:
        """Return a sampler of this machine. It samples nothing if the backend runs elsewhere."""
        launcher = self.settings.launcher
        backend = launcher.backend
        addresses = [probe.address for probe in self.probes]
        local = backend.local
        serving = []
        if local is None:
            elsewhere = backend.proxy or self.endpoint.engine.runs_elsewhere
            local = not elsewhere and all(address.is_local for address in addresses)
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
    """Start a backend's server if necessary, and identify it.

    Raises Unusable if it cannot be started or reached, or differs from the `known` identity.
    """
    backend = settings.launcher.backend
    launch = settings.launcher.launch(load)
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(
            open_aiohttp_session(settings.headers, backend.proxy)
        )
        probes = [Probe(session, Address.parse(url)) for url in launch.urls]
        process = settings.kept.take(launch)
        startup_s = None
        is_new = launch.command and not process
        if is_new:
            patience_s = _PORT_RELEASE_WAIT_S if settings.may_linger else 0
            for probe in probes:
                await require_free_port(probe.address, patience_s)
            process = ServerProcess(
                launch.command, launch.env, settings.base, settings.log, settings.secrets
            )
        if process:
            stack.enter_context(settings.kept.holding(launch, process, keep=settings.keeps_running))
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
        identity = _combine_identities([identity for _, _, identity in found.values()], known)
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
        described = [identity.filled_from(known or identity)]
        yield Server(
            settings,
            endpoint,
            identity,
            probes,
            list(found),
            process,
            startup_s,
            unlisted,
            described,
        )


async def _identify(
    settings: ServerSettings, probe: Probe, model: str | None, known: Identity | None
) -> tuple[Engine, str | None, Identity]:
    """Return a replica's engine, what it lists if not our model, and its identity."""
    engine, unlisted = await _choose_engine(settings, probe, model, known)
    identity = await _fetch_identity(probe, engine, settings.secrets)
    digest = settings.launcher.gguf_digest or identity.digest
    return engine, unlisted, msgspec.structs.replace(identity, digest=digest)
