"""Who answers at a backend's addresses. Figures from two different servers are never pooled."""

from msgspec.structs import asdict, replace

from evalkit.engines.detect import detect, kind_of
from evalkit.engines.generic import Engine
from evalkit.engines.probe import Probe, Unusable
from evalkit.record.manifest import Identity
from evalkit.record.secrets import Secrets


async def engine_at(
    probe: Probe, name: str | None, model: str | None, known: Identity | None, *, strict: bool
) -> Engine:
    """Unless `strict`, a server that does not say what it serves is taken as it comes."""
    try:
        return await detect(probe, name, model)
    except Unusable:
        if strict:
            raise
    kind = await kind_of(probe, known.engine if known else name)
    return await kind.serving(probe, known.model if known else model or "default")


async def identity_at(probe: Probe, engine: Engine, secrets: Secrets) -> Identity:
    identity = await engine.identity(probe)
    masked = {
        key: secrets.scrub_answer(value)
        for key, value in asdict(identity).items()
        if isinstance(value, str) and key != "engine"
    }
    return replace(identity, **masked, simulated=probe.simulated)


def as_one(replicas: list[Identity], known: Identity | None) -> Identity:
    """The identity of a backend's replicas together, with all their slots."""
    simulated = any(one.simulated for one in [*replicas, known] if one)
    first, *others = (replace(one, simulated=simulated) for one in replicas)
    for other in others:
        if changes := other.changes_from(first):
            raise Unusable(f"its replicas differ: {', '.join(changes)}")
    if known and (changes := first.changes_from(known)):
        raise Unusable(f"the server changed during the run: {', '.join(changes)}")
    return replace(first, slots=first.slots and sum(one.slots or 0 for one in replicas))
