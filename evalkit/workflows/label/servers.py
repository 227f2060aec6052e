"""Check a job's server against the one that was measured or begun with, and settle its request."""

from dataclasses import dataclass, replace

import msgspec

from evalkit.errors import InputError
from evalkit.execution.sender import Sink
from evalkit.servers.session import ServerSession
from evalkit.store.manifest import BackendFacts, ExampleRequest, Identity, SetupFacts
from evalkit.task.variant import TaskVariant
from evalkit.workflows.label.setup import JobSetup
from evalkit.workflows.preflight.classification import learn_tasks

_OF_THE_LABELS = ("engine", "model", "source", "digest", "revision", "quantization", "simulated")


@dataclass(frozen=True)
class CheckedServer:
    """A job's server, and how it differs from what was expected."""

    facts: BackendFacts
    variant: TaskVariant  # as it is asked
    unlike_the_run: list[str]
    unlike_its_start: list[str]  # of a resumed job

    @property
    def warnings(self) -> list[str]:
        """The differences, and what the preflight found."""
        found = [finding.message for finding in self.facts.problems]
        return [*self.unlike_the_run, *self.unlike_its_start, *found]

    @property
    def is_simulated(self) -> bool:
        """Whether it is the simulator."""
        return bool(self.facts.identity and self.facts.identity.simulated)


async def check_server(
    choice: JobSetup, session: ServerSession, before: BackendFacts | None, sink: Sink
) -> CheckedServer:
    """Reach the server and settle the request. `before` is what a resumed job began with."""
    identity, name = (await session.server_for(choice.condition.load)).identity, choice.variant.name
    if before:
        _require_the_same_model(before, identity)
    facts = await _request_facts(choice, session, before or choice.measured, sink)
    session.learn(**facts.dialect._asdict())
    if before and (keys := _keys_that_differ(before.setups, facts.setups[name].request, name)):
        raise InputError(f"cannot resume: the request has changed ({keys})")
    variant = choice.variant.constrained(facts.setups[name].form)
    upgrades = identity.changes_from(before.identity) if before and before.identity else []
    since = [f"the server has changed since the job began: {change}" for change in upgrades]
    return CheckedServer(facts, variant, _unlike(choice.measured, facts, name), since)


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
    choice: JobSetup, session: ServerSession, known: BackendFacts | None, sink: Sink
) -> BackendFacts:
    """Take the request's form from `known`, or from a preflight if the engine is another."""
    variant, load, problems = choice.variant, choice.condition.load, []
    server = await session.server_for(load)
    identity = server.identity
    if known and known.identity and known.identity.engine == identity.engine:
        setup, dialect = known.setups[variant.name], known.dialect
    else:
        async with session.requester(load, "check", sink) as requester:
            # One replica speaks for all, since the others may be away.
            first = replace(requester, replicas=server.reached[:1])
            learned = await learn_tasks(first, [variant], server, check=True)
        setup, dialect = learned.setups[variant.name], learned.dialect
        problems = [finding for finding in learned.problems if finding.code != "failures"]
    constrained = variant.constrained(setup.form)
    example = server.endpoint.with_dialect(dialect).example(constrained.first_request)
    setups = {variant.name: SetupFacts(request=example, form=setup.form, latency_s=setup.latency_s)}
    return BackendFacts(identity=identity, setups=setups, problems=problems, **dialect._asdict())


def _unlike(measured: BackendFacts | None, facts: BackendFacts, variant: str) -> list[str]:
    if not measured or not measured.identity or not facts.identity:
        return []
    changes = [
        f"{key} {old} → {new}"
        for key, old, new in facts.identity.differences_from(measured.identity)
        if old is not None or key != "slots"
    ]
    found = [f"this is not the server that was measured: {', '.join(changes)}"] if changes else []
    if keys := _keys_that_differ(measured.setups, facts.setups[variant].request, variant):
        found.append(f"the request is not the one that was measured: it differs in {keys}")
    return found


def _keys_that_differ(
    setups: dict[str, SetupFacts], now: ExampleRequest | None, variant: str
) -> str:
    """List the keys in which two requests differ. Messages and model are checked elsewhere."""
    if not now or not (then := setups[variant].request):
        return ""
    ours = msgspec.json.decode(msgspec.json.encode(now.body))
    keys = (ours.keys() | then.body.keys()) - {"model", "messages"}
    return ", ".join(sorted(key for key in keys if ours.get(key) != then.body.get(key)))
