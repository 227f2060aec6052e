"""Identify the servers at a backend's addresses, so that figures from two are never pooled."""

import asyncio

from msgspec.structs import asdict, replace

from evalkit import clock
from evalkit.client.engines.detect import Loading, detect, kind_of, locate
from evalkit.client.engines.generic import Engine
from evalkit.client.engines.probe import Probe, Unusable
from evalkit.store.manifest import Identity
from evalkit.store.race import Backend
from evalkit.store.secrets import Secrets

_POLL_S = 0.5


class ServerChanged(Unusable):
    """A server now has other software or weights than when its work began."""


async def engine_at(
    probe: Probe,
    backend: Backend,
    model: str | None,
    known: Identity | None,
    *,
    strict: bool,
    usual_model: str | None = None,
) -> tuple[Engine, str | None]:
    """Detect the engine. Unless `strict`, accept a server that does not say what it serves."""
    try:
        engine, doubt = await _once_loaded(probe, backend, model, usual_model)
    except Unusable:
        if strict:
            raise
        kind = await kind_of(probe, known.engine if known else backend.engine)
        engine = await kind.serving(probe, known.model if known else model or "default")
        doubt = None
    if backend.client == "openai" and engine.api != "openai":
        return await Engine.serving(probe, engine.model), None  # as the SDK meets it
    return engine, doubt


async def _once_loaded(
    probe: Probe, backend: Backend, model: str | None, usual_model: str | None
) -> tuple[Engine, str | None]:
    deadline = clock.now() + backend.start_timeout
    while True:
        try:
            await locate(probe)
            return await detect(probe, backend.engine, model, usual_model)
        except Loading:
            if clock.now() > deadline:
                raise
            await asyncio.sleep(_POLL_S)


async def identity_at(probe: Probe, engine: Engine, secrets: Secrets) -> Identity:
    """Ask a server for its software and model, and mask any secret in the answer."""
    identity = await engine.identity(probe)
    masked = {
        key: secrets.scrub_name(value)
        for key, value in asdict(identity).items()
        if isinstance(value, str) and key != "engine"
    }
    return replace(identity, **masked, simulated=probe.simulated)


def combined_identity(replicas: list[Identity], known: Identity | None) -> Identity:
    """Join the replicas' identities, adding their slots. Raises Unusable if any differ."""
    simulated = any(found.simulated for found in [*replicas, known] if found)
    first, *others = (replace(found, simulated=simulated) for found in replicas)
    for other in others:
        if changes := other.changes_from(first):
            raise Unusable(f"its replicas differ: {', '.join(changes)}")
    _require_no(first.changes_from(known) if known else [])
    return replace(first, slots=first.slots and sum(found.slots or 0 for found in replicas))


async def require_unchanged(
    earlier: Probe, engine: Engine, known: Identity, secrets: Secrets
) -> bool:
    """Raise ServerChanged if a server has changed. Return false if it no longer answers."""
    probe = Probe(earlier.session, earlier.address)
    if not (served := await engine.models(probe)):
        return not await engine.models(earlier)
    if await engine.is_served(earlier) and not await engine.is_served(probe):
        _require_no([f"model {engine.model} → {', '.join(served[:3])}"])
    _require_no((await identity_at(probe, engine, secrets)).changes_from(known))
    return True


def _require_no(changes: list[str]) -> None:
    if changes:
        raise ServerChanged(f"the server changed during the run: {', '.join(changes)}")
