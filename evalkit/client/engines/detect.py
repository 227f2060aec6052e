"""Finding out which engine and model are behind an address."""

from evalkit.client.engines.generic import Engine
from evalkit.client.engines.llamacpp import LlamaCpp
from evalkit.client.engines.ollama import Ollama
from evalkit.client.engines.probe import Probe, Unreachable, Unusable
from evalkit.client.engines.sglang import Sglang
from evalkit.client.engines.stream import error_message
from evalkit.client.engines.vllm import Vllm
from evalkit.errors import suggest

# In the order they are tried. Others imitate Ollama's routes, so it comes after them.
ENGINES: dict[str, type[Engine]] = {
    engine.name: engine for engine in (Vllm, Sglang, LlamaCpp, Ollama, Engine)
}


class Loading(Unreachable):
    """The server answers, but is still loading its model."""


async def locate(probe: Probe) -> None:
    """Find whether the API's routes lie under /v1, and correct the probe's address if need be."""
    address = probe.address
    if not address.is_a_guess or (await probe.fetch("models"))[0] not in (404, 405):
        return
    other = Probe(probe.session, address.otherwise)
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


async def detect(
    probe: Probe, name: str | None, model: str | None, usual_model: str | None = None
) -> tuple[Engine, str | None]:
    """Return the engine at an address and, if a gateway does not list the model, some advice.

    Without a `model`, it is the server's only one, or else `usual_model`.
    """
    status, content = await probe.fetch("models")
    reason = f"HTTP {status}: {error_message(content)}"
    if status == 503 and "loading" in reason.lower():
        raise Loading(f"{probe.address} is not ready ({reason})")
    kind = await kind_of(probe, name)
    served = await kind.models(probe)
    model = model or probe.address.deployment
    if model is None and len(served) != 1 and status < 500:
        model = usual_model
    if model is None and len(served) != 1:
        raise _no_model_error(probe, kind, served, status, reason)
    engine = await kind.serving(probe, model or served[0])
    if await engine.is_served(probe):
        return engine, None
    advice = suggest(engine.model, served) if served else f"it has none{kind.without_models}"
    # A gateway may serve aliases that it does not list. An engine's own list is whole.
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
    advice = kind.without_models or ": name one with --model"
    return Unusable(f"{probe.address} lists no models{advice}")


async def kind_of(probe: Probe, name: str | None) -> type[Engine]:
    """Return the engine class that is named, or else the first that recognises the server."""
    if name:
        return ENGINES[name]
    for kind in ENGINES.values():
        if await kind.recognises(probe):
            return kind
    return Engine
