"""Finding out which engine and model are behind an address."""

from evalkit.engines.generic import Engine
from evalkit.engines.llamacpp import LlamaCpp
from evalkit.engines.ollama import Ollama
from evalkit.engines.probe import Probe, Unreachable, Unusable
from evalkit.engines.sglang import Sglang
from evalkit.engines.stream import error_message
from evalkit.engines.vllm import Vllm
from evalkit.errors import suggest

# In the order they are tried. Others imitate Ollama's routes, so it comes after them.
ENGINES: dict[str, type[Engine]] = {
    engine.name: engine for engine in (Vllm, Sglang, LlamaCpp, Ollama, Engine)
}


async def detect(probe: Probe, name: str | None, model: str | None) -> Engine:
    """The engine at an address, ready for a model that it is known to serve."""
    status, content = await probe.fetch("models")
    if status in (401, 403):
        raise Unusable(
            f"{probe.address} refused the request (HTTP {status}: {error_message(content)}); "
            "name the variable that holds its key with --api-key-env"
        )
    kind = await kind_of(probe, name)
    served = await kind.models(probe)
    if status in (502, 503, 504) and not served and model is None:
        raise Unreachable(f"{probe.address} is not ready (HTTP {status}: {error_message(content)})")
    if model is None and len(served) != 1:
        if status != 200 and not served:
            raise Unusable(
                f"{probe.address} does not look like a model server (HTTP {status} for its list "
                "of models): check the URL, or name the model with --model"
            )
        raise Unusable(
            f"{probe.address} lists {', '.join(served) or 'no models'}: name one with --model"
        )
    engine = await kind.serving(probe, model or served[0])
    if not await engine.is_served(probe):
        advice = suggest(engine.model, served) if served else "it has none"
        raise Unusable(f"{probe.address} has no model {engine.model!r}; {advice}")
    return engine


async def kind_of(probe: Probe, name: str | None) -> type[Engine]:
    if name:
        return ENGINES[name]
    for kind in ENGINES.values():
        if await kind.recognises(probe):
            return kind
    return Engine
