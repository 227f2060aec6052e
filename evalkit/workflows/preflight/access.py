"""Diagnose a wrong key or model from a chat request, since a model list is only a hint."""

from evalkit.analysis.scoring.models import is_other_model
from evalkit.client.engines.probe import Unusable
from evalkit.servers.server import Server
from evalkit.store.facts import Response
from evalkit.store.manifest import StoredFinding


def advice_on(reply: Response, unlisted: str | None) -> str:
    """Return the advice to append to the error of a refused request, if there is any."""
    if reply.status in (401, 403):
        return "; name the variable that holds its key with --api-key-env"
    if unlisted:
        return f"; it does not list that model: {unlisted}"
    if reply.status == 404:
        return "; check the model, or give the whole URL of its chat route"
    return ""


async def listing_problems(server: Server, reply: Response) -> list[StoredFinding]:
    """Report a model that answers although the server does not list it.

    Raises Unusable if the server's only model is another one.
    """
    if not server.unlisted or reply.failure:
        return []
    model = server.identity.model
    probe = server.probes[0]
    if is_other_model(reply, model) and await server.endpoint.engine.models(probe) == [reply.model]:
        # It has one model, and answers to any name.
        raise Unusable(f"{probe.address} has no model {model!r}; {server.unlisted}")
    named = f" as {reply.model}" if is_other_model(reply, model) else ""
    message = f"it does not list {model!r}, but answers{named}; {server.unlisted}"
    return [StoredFinding(code="unlisted_model", message=message)]
