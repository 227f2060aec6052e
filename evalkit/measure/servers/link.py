"""A live link to a backend: its server started if need be, reached, and identified."""

import hashlib
import socket
from collections import Counter
from pathlib import Path

import msgspec

from evalkit.embedded import server as embedded_server
from evalkit.embedded.models import DEFAULT_MODEL, model_file
from evalkit.engines.address import Address
from evalkit.engines.detect import detect, kind_of
from evalkit.engines.generic import Engine, Question
from evalkit.engines.probe import Probe, Unusable, open_session
from evalkit.measure.plan import Plan, request_headers
from evalkit.measure.servers import gpu, keeper, machine
from evalkit.measure.servers.process import ServerProcess, require_free
from evalkit.measure.wire.transport import Endpoint, unique_mark
from evalkit.record.facts import Response
from evalkit.record.manifest import BackendFacts, Identity
from evalkit.record.race import EMBEDDED

_LEVEL = "{concurrency}"


class Link:
    """Call `open` before each use, and `close` before another backend needs the GPU."""

    endpoint: Endpoint

    def __init__(self, name: str, plan: Plan, context: int) -> None:
        self.name = name
        self.backend = plan.race.backends[name]
        self.record = BackendFacts()
        self.log: Path | None = None
        self.strict = True  # False races a server that does not say what it serves
        self.may_linger = False  # the server of a killed run may still be on its way out
        self.latency_s: float | None = None  # from warm-ups; None while the server is cold
        self.slots: int | None = None
        self._plan = plan
        self._context = context
        self._process: ServerProcess | None = None
        self._probes: list[Probe] = []
        self._level: int | None = None
        self._used = False  # the model may have been loaded on our account
        self._gguf: Path | None = None
        self._gguf_digest: str | None = None
        if self.backend.url == EMBEDDED:
            self._gguf = model_file(self.backend.model or DEFAULT_MODEL, plan.base)
            with self._gguf.open("rb") as file:
                self._gguf_digest = hashlib.file_digest(file, "sha256").hexdigest()

    @property
    def starts_for_each_level(self) -> bool:
        if self._gguf:
            return self.backend.slots is None
        return any(
            _LEVEL in str(part) for part in [*self.backend.start, *self.backend.env.values()]
        )

    async def open(self, level: int) -> None:
        stale = self.starts_for_each_level and level != self._level
        if self._probes and not stale and (self._process is None or self._process.running):
            return
        await self.close()
        try:
            await self._connect(level)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        probes, self._probes, self.latency_s = self._probes, [], None
        if self._process:
            self._process.stop()
            self._process = None
        if probes:
            await probes[0].session.close()

    async def ask(self, question: Question, prompt: str, replica: int = 0) -> Response:
        """One unscored request."""
        self._used = True
        body = self.endpoint.encode(question, prompt, unique_mark())
        return await self.endpoint.send(self._probes[0].session, body, Response(replica=replica))

    def mark_warm(self, latency_s: float) -> None:
        self.latency_s, self._used = latency_s, True

    async def counters(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for probe in self._probes:
            totals.update(await self.endpoint.engine.counters(probe))
        return dict(totals)

    async def unload(self) -> None:
        if self._probes and self._used and self.endpoint.engine.cache_control == "unload":
            self.latency_s, self._used = None, False
            for probe in self._probes:
                await self.endpoint.engine.unload(probe)

    def sampler(self) -> machine.Sampler:
        """Samples of this machine are credited only to a backend that runs on it."""
        addresses = [probe.address for probe in self._probes]
        local = self.backend.local
        serving = []
        if local is None:
            local = not self.backend.proxy and all(one.on_this_machine for one in addresses)
        if local and (self._process or gpu.devices()):
            serving = machine.listeners(addresses)
        if not local or (not self.backend.local and any(map(machine.leads_elsewhere, serving))):
            return machine.Sampler(None, [], on_gpu=False)
        keeper_pid = self._process.keeper_pid if self._process else None
        return machine.Sampler(keeper_pid, serving, on_gpu=self._gguf is None)

    async def _connect(self, level: int) -> None:
        backend, race = self.backend, self._plan.race
        urls, command, model = backend.urls, backend.start, backend.model
        if self._gguf:
            port, model = _free_port(), Path(model or DEFAULT_MODEL).name
            urls, slots = [f"http://127.0.0.1:{port}"], str(backend.slots or level)
            command = embedded_server.command(self._gguf, model, port, slots, self._context)
        headers = request_headers(backend)
        session = open_session(headers, backend.proxy)
        self._probes = [Probe(session, Address.parse(url)) for url in urls]
        self._level = level
        if command:
            await self._start(command, level)
        engine = await self._identify(model)
        engine.cap_field = self.record.cap_field or engine.cap_field
        self.record.cache_control = "none" if "cache_salt" in backend.omit else engine.cache_control
        self.endpoint = Endpoint(
            engine=engine,
            urls=[probe.address.at(engine.chat_route) for probe in self._probes],
            headers=headers,
            proxy=backend.proxy,
            extra_body=backend.extra_body,
            omit=backend.omit,
            timeout_s=race.timeout,
            max_reply_bytes=int(race.max_reply_mib * 2**20),
            secrets=self._plan.secrets.of_backend(self.name),
        )

    async def _start(self, command: list[str], level: int) -> None:
        for probe in self._probes:
            await require_free(probe.address, keeper.GRACE_S + 5 if self.may_linger else 0)
        self.may_linger = False
        self._process = ServerProcess(
            [part.replace(_LEVEL, str(level)) for part in command],
            {
                key: str(value).replace(_LEVEL, str(level))
                for key, value in self.backend.env.items()
            },
            self._plan.base,
            self.log,
            self._plan.secrets,
        )
        took_s = await self._process.await_ready(self._probes, self.backend.start_timeout)
        self.record.startups_s.append(took_s)

    async def _identify(self, model: str | None) -> Engine:
        known = self.record.identity
        identities = []
        for probe in self._probes:
            try:
                engine = await detect(probe, self.backend.engine, model)
            except Unusable:
                if self.strict:
                    raise
                kind = await kind_of(probe, known.engine if known else self.backend.engine)
                engine = kind(known.model if known else model or "default")
            identity = await engine.identity(probe)
            identity.simulated = probe.simulated or bool(known and known.simulated)
            identity.digest = self._gguf_digest or identity.digest
            for field, value in msgspec.structs.asdict(identity).items():
                if isinstance(value, str) and field != "engine":
                    setattr(identity, field, self._plan.secrets.scrub_answer(value))
            identities.append(identity)
        self._accept(identities)
        return engine

    def _accept(self, identities: list[Identity]) -> None:
        """One backend is one server: figures from two different ones are never pooled."""
        first = identities[0]
        for other in identities[1:]:
            if changes := other.changes_from(first):
                raise Unusable(f"its replicas differ: {', '.join(changes)}")
        known = self.record.identity
        if known and (changes := first.changes_from(known)):
            raise Unusable(f"the server changed during the run: {', '.join(changes)}")
        self.slots = first.slots and sum(identity.slots or 0 for identity in identities)
        first.slots = None if self.starts_for_each_level else self.slots
        first.simulated = any(identity.simulated for identity in identities)
        self.record.identity = known or first
        self.record.identity.simulated = first.simulated


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return int(reserved.getsockname()[1])
