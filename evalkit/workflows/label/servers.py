"""Reaching the backend's servers, and settling the exact request."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass, replace

import msgspec

from evalkit.client.engines.probe import Unreachable
from evalkit.errors import InputError
from evalkit.execution.asker import asking
from evalkit.servers.identify import as_one
from evalkit.servers.process import KeptServer
from evalkit.servers.server import Access, Server
from evalkit.servers.session import ServerSession
from evalkit.store.manifest import BackendFacts, ExampleRequest, Identity, SetupFacts
from evalkit.store.race import Backend
from evalkit.task.variant import TaskVariant
from evalkit.workflows.label.choice import Choice
from evalkit.workflows.label.replica import Site
from evalkit.workflows.preflight.classification import learn_tasks

_OF_THE_LABELS = ("engine", "model", "source", "digest", "revision", "quantization", "simulated")


@dataclass(frozen=True)
class Servers:
    sites: list[Site]
    facts: BackendFacts
    variant: TaskVariant  # as they are asked it
    unlike_the_run: list[str]
    unlike_its_start: list[str]  # of a resumed job

    @property
    def warnings(self) -> list[str]:
        problems = [one.message for one in self.facts.problems]
        return [*self.unlike_the_run, *self.unlike_its_start, *problems]


@asynccontextmanager
async def reached(choice: Choice, before: BackendFacts | None) -> AsyncIterator[Servers]:
    """`before` is what a resumed job began with. One replica that answers is enough."""
    async with AsyncExitStack() as stack:
        sites = _sites(
            choice, stack.enter_context(closing(KeptServer())), resumed=before is not None
        )
        for site in sites:
            await stack.enter_async_context(aclosing(site.turn))
        servers = await _those_that_answer(sites)
        identity = as_one([one.identity for one in servers], None)
        if before:
            _require_the_same_model(before, identity)
        facts = await _request_facts(choice, servers[0], identity, before or choice.measured)
        for site in sites:
            site.turn.learn(identity=identity, **facts.dialect._asdict())
            if site.server:
                site.server = await site.turn.server_for(site.load)
        name = choice.variant.name
        if before and (keys := _keys_that_differ(before.setups, facts.setups[name].request, name)):
            raise InputError(f"cannot resume: the request has changed ({keys})")
        variant = choice.variant.constrained(facts.setups[name].form)
        upgrades = identity.changes_from(before.identity) if before and before.identity else []
        since = [f"the server has changed since the job began: {one}" for one in upgrades]
        yield Servers(sites, facts, variant, _unlike(choice.measured, facts, name), since)


def _sites(choice: Choice, kept: KeptServer, *, resumed: bool) -> list[Site]:
    plan, name, backend = choice.plan, choice.condition.backend, choice.backend

    def site_of(part: Backend) -> Site:
        own = replace(plan, launchers={name: replace(plan.launchers[name], backend=part)})
        access = Access(plan=own, backend=name, kept=kept, may_linger=resumed)
        return Site(ServerSession(access, BackendFacts()), choice.condition.load, len(part.urls))

    if backend.managed:
        return [site_of(backend)]
    return [site_of(msgspec.structs.replace(backend, url=url)) for url in backend.urls]


async def _those_that_answer(sites: list[Site]) -> list[Server]:
    servers, errors = [], []
    for site in sites:
        try:
            servers.append(await site.connect())
        except Unreachable as error:
            errors.append(error)
    if not servers:
        raise errors[0]
    return servers


def _require_the_same_model(before: BackendFacts, now: Identity) -> None:
    differences = now.differences_from(before.identity) if before.identity else []
    if changes := [
        f"{key} {old} → {new}" for key, old, new in differences if key in _OF_THE_LABELS
    ]:
        raise InputError(
            f"cannot resume: the server has changed ({', '.join(changes)}), and the labels would "
            "be of two models"
        )


async def _request_facts(
    choice: Choice, server: Server, identity: Identity, known: BackendFacts | None
) -> BackendFacts:
    """As they were measured or begun with. Only an engine that is new to the task is checked."""
    variant, problems = choice.variant, []
    if known and known.identity and known.identity.engine == identity.engine:
        form, dialect = known.setups[variant.name].form, known.dialect
    else:
        async with asking(server.endpoint, "check", lambda _: None) as asker:
            learned = await learn_tasks(asker, [variant], server, check=True)
        form, dialect = learned.setups[variant.name].form, learned.dialect
        problems = [one for one in learned.problems if one.code != "failures"]
    constrained = variant.constrained(form)
    example = server.endpoint.speaking(dialect).example(constrained.first_request)
    setups = {variant.name: SetupFacts(request=example, form=form)}
    return BackendFacts(identity=identity, setups=setups, problems=problems, **dialect._asdict())


def _unlike(measured: BackendFacts | None, facts: BackendFacts, variant: str) -> list[str]:
    if not measured or not measured.identity or not facts.identity:
        return []
    changes = [
        f"{key} {old} → {new}"
        for key, old, new in facts.identity.differences_from(measured.identity)
        if old is not None or key != "slots"
    ]
    found = [f"this is not the server that was measured: {', '.join(changes)}"] * bool(changes)
    if keys := _keys_that_differ(measured.setups, facts.setups[variant].request, variant):
        found.append(f"the request is not the one that was measured: it differs in {keys}")
    return found


def _keys_that_differ(
    setups: dict[str, SetupFacts], now: ExampleRequest | None, variant: str
) -> str:
    """The messages are the task's, which is held to its digest, and the model is the server's."""
    if not now or not (then := setups[variant].request):
        return ""
    ours = msgspec.json.decode(msgspec.json.encode(now.body))
    keys = (ours.keys() | then.body.keys()) - {"model", "messages"}
    return ", ".join(sorted(key for key in keys if ours.get(key) != then.body.get(key)))
