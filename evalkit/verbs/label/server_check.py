"""Check a job's server against the one that was measured or begun with, and settle its request."""

import hashlib
import json
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from evalkit.analysis.scoring import expected_model
from evalkit.client.endpoint import Endpoint
from evalkit.client.probe import Unusable
from evalkit.client.stream import LOGPROB_FIELDS
from evalkit.errors import InputError
from evalkit.execution.sender import Requester, Sink
from evalkit.servers.preflight import dialect_for_confidence, run_preflight
from evalkit.servers.session import ServerSession
from evalkit.store.facts import Response
from evalkit.store.journal import JobHeader
from evalkit.store.manifest import BackendFacts, ExampleRequest, Identity, SetupFacts
from evalkit.store.race import Condition
from evalkit.task.shapes.config import UnsupportedShape
from evalkit.task.variant import TaskVariant
from evalkit.verbs.label.setup import JobSetup
from evalkit.verbs.race.plan import Plan

_WEIGHT_KEYS = ("source", "digest", "revision", "quantization", "parameters", "weight_bytes")
_MODEL_KEYS = ("engine", "model", *_WEIGHT_KEYS, "simulated")
# They change no valid answer, or else they are part of the request in its own terms.
_KEYS_OUTSIDE_SCOPE = {
    *("model", "messages", "state", "input", "stream", "stream_options", "cache_prompt"),
    *("max_tokens", "max_completion_tokens", "num_predict", "num_ctx"),
    *("return_spec_tokens_details", "prompt_cache_options"),
}


class OtherWeights(InputError):
    """The model that a job was begun with has other weights now."""


@dataclass(frozen=True)
class CheckedServer:
    """A job's server, and how it differs from what was expected."""

    condition: Condition
    facts: BackendFacts
    variant: TaskVariant  # as it is asked
    reply_model: str | None
    model_digest: str
    unlike_the_run: list[str]
    unlike_its_start: list[str]  # of a resumed job
    may_think: bool
    needs_model_check: bool  # the request is the run's, and no digest shows that the model is

    @property
    def warnings(self) -> list[str]:
        """The differences, and what the preflight found."""
        found = [finding.message for finding in self.facts.problems]
        return [*self.unlike_the_run, *self.unlike_its_start, *found]

    @property
    def is_simulated(self) -> bool:
        """Whether it is the simulator."""
        return bool(self.facts.identity and self.facts.identity.simulated)

    def with_variant(self, variant: TaskVariant, endpoint: Endpoint) -> "CheckedServer":
        """Return this server as it is asked another variant, which has its output constraint."""
        setup = SetupFacts(
            request=endpoint.example(variant.first_request),
            latency_s=self.facts.setups[self.variant.name].latency_s,
            form=variant.form,
        )
        return replace(
            self,
            condition=Condition(self.condition.backend, variant.name, self.condition.load),
            facts=msgspec.structs.replace(self.facts, setups={variant.name: setup}),
            variant=variant,
        )

    def retrained(self) -> "CheckedServer":
        """Return this server under a new model digest, for other weights with the same identity."""
        return replace(self, model_digest=_digest([self.model_digest, "retrained"]))

    def scope(self, purpose: str = "", sent: ExampleRequest | None = None) -> int:
        """Return the journal's scope: a digest of the model and the request, less rows and cap.

        Answers for another `purpose` are kept apart. `sent` is an example of an earlier request.
        """
        variant = self.variant
        sent = sent or self.facts.setups[variant.name].request
        request = variant.empty_request()
        decoding = request.decoding
        asked = [request.messages(), request.schema, request.choices, variant.answer_paths]
        asked += [decoding.temperature, decoding.seed, decoding.thinking]
        if request.questions:
            asked.append(request.questions)
        if sent and sent.tells_schema:
            asked.append(request.schema_note)
        if sent and sent.moves_rubric:
            asked.append("rubric in the user's message")
        settings = json.loads(msgspec.json.encode(_scope_settings(sent.body if sent else {})))
        digest = _digest([self.model_digest, purpose, asked, json.dumps(settings, sort_keys=True)])
        return int(digest[:15], 16)


def _scope_settings(body: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in a request's body that can change a label."""
    kept = {key: value for key, value in body.items() if key not in _KEYS_OUTSIDE_SCOPE}
    for key in kept.keys() & {"format", "response_format"}:
        kept[key] = _schema_settings(kept[key])
    if "options" in kept:
        kept["options"] = _scope_settings(kept["options"])
    return kept


def _schema_settings(constraint: Any) -> Any:
    """Return the keys of a user's `json_schema` other than the schema, or True for the usual ones.

    The schema itself is left out, since that of a pack depends on the pack's size.
    """
    if not isinstance(constraint, dict):
        return True
    named = constraint.get("json_schema") or {}
    settings = {key: value for key, value in named.items() if key != "schema"}
    if settings in ({}, {"name": "answer", "strict": True}):
        return True
    return settings


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


def task_digest(variant: TaskVariant) -> str:
    """Return a digest of the parts of a task that a backend's output constraint depends on."""
    task = variant.task
    return _digest([variant.name, task.shape, task.label, task.rubric, variant.schema.document])


async def check_server(
    choice: JobSetup,
    session: ServerSession,
    before: JobHeader | None,
    say: Callable[[str], None],
    prompts: Callable[[], dict[str, str]] = dict,
) -> CheckedServer:
    """Reach the server and settle the request. `before` is the header of a resumed job.

    A preflight sends `prompts`, if there are any, in place of the panel's.
    Raises InputError if the model is not the run's, or not the one that the job began with.
    """
    server = await session.server_for(choice.condition.load)
    identity = server.identity
    name = choice.variant.name
    began = before.backend.identity if before else None
    if began:
        _require_the_same_model(began, identity)
    known = choice.measured
    reply_model = None
    if known and known.identity:
        _require_the_runs_weights(choice.condition.backend, known.identity, identity)
        if known.identity.model == identity.model:
            reply_model = choice.reply_model
    if before and before.task_digest == task_digest(choice.variant):
        known = before.backend
    facts, replies = await _request_facts(choice, session, known, say, prompts)
    session.learn(**facts.dialect._asdict())
    if replies and identity.weight_format and not identity.parameters:
        await server.require_unchanged()  # a router describes a model once a request has loaded it
    for earlier in (began, choice.measured and choice.measured.identity):
        if earlier:
            server.remember(msgspec.structs.replace(earlier, version=identity.version))
    facts = msgspec.structs.replace(facts, identity=server.described[-1])
    reply_model = (
        (before and before.reply_model) or reply_model or expected_model(identity.model, replies)
    )
    since = []
    if began:
        upgrades = identity.changes_from(began)
        since = [f"the server has changed since the job began: {change}" for change in upgrades]
    place = address_digest(choice.plan, choice.condition.backend)
    described = [getattr(facts.identity, key) for key in _MODEL_KEYS]
    # Without a digest of its weights, a model's name counts only at one address.
    model_digest = _digest([described, reply_model, None if identity.digest else place])
    if before and before.model_digest:
        model_digest = before.model_digest
        if not identity.digest and before.place != place:
            model_digest = _digest([before.model_digest, place])
            since.append(
                f"the job began at another address. A few rows show whether {identity.model} is "
                "the same here, but not a small change such as another quantization"
            )
    measured = choice.measured or BackendFacts()
    is_proven = identity.digest and measured.identity and measured.identity.digest
    then = measured.setups.get(name, SetupFacts()).request
    return CheckedServer(
        condition=choice.condition,
        facts=facts,
        variant=replace(choice.variant.constrained(facts.setups[name].form), reads_fences=True),
        reply_model=reply_model,
        model_digest=model_digest,
        unlike_the_run=_differences_from_run(choice.measured, facts, name),
        unlike_its_start=since,
        may_think=server.endpoint.engine.may_think,
        needs_model_check=not is_proven and not _keys_that_differ(then, facts.setups[name].request),
    )


def address_digest(plan: Plan, name: str) -> str:
    """Return a digest of a backend's addresses and launch command."""
    backend = plan.secrets.publishable_race().backends[name]
    return _digest([sorted(backend.urls), backend.start, backend.env])


def _describe_changes(before: Identity, now: Identity, keys: Collection[str] = ()) -> str:
    """List how a server's identity has changed: in the given keys, or else in all."""
    differences = now.differences_from(before)
    return ", ".join(
        f"{key} {old} → {new}" for key, old, new in differences if key in keys or not keys
    )


def _require_the_same_model(began: Identity, now: Identity) -> None:
    """Raise InputError if a resumed job's model is not the one that it began with."""
    if changes := _describe_changes(began, now, _MODEL_KEYS):
        error = OtherWeights if now.model == began.model else InputError
        raise error(
            f"cannot resume: the server has changed ({changes}), and the labels would be of two "
            "models"
        )


def _require_the_runs_weights(backend: str, measured: Identity, now: Identity) -> None:
    """Raise InputError if the weights are not the run's. The same ones may have a new name."""
    if now.digest and now.digest == measured.digest:
        keys = ["simulated"]
    elif now.source and now.source == measured.source:
        keys = [*_WEIGHT_KEYS, "simulated"]
    else:
        keys = [*_WEIGHT_KEYS, "simulated", "model"]
    if changes := _describe_changes(measured, now, keys):
        raise InputError(
            f"{backend} does not have the model that the run measured ({changes}), so its labels "
            "may differ: restore that model, or tune again"
        )


async def _request_facts(
    choice: JobSetup,
    session: ServerSession,
    known: BackendFacts | None,
    say: Callable[[str], None],
    prompts: Callable[[], dict[str, str]],
) -> tuple[BackendFacts, list[Response]]:
    """Take the request's form from `known`, or else from a preflight, whose replies it returns."""
    variant = replace(choice.variant, reads_fences=True)
    load = choice.condition.load
    problems = []
    replies = list[Response]()
    server = await session.server_for(load)
    identity = server.identity

    @asynccontextmanager
    async def checking() -> AsyncIterator[Requester]:
        async with session.requester(load, "check", Sink(replies.append, say)) as requester:
            # One replica speaks for all, since the others may be away.
            yield replace(requester, replicas=server.reached[:1])

    if (
        known
        and known.identity
        and known.identity.engine == identity.engine
        and variant.name in known.setups
    ):
        setup = known.setups[variant.name]
        dialect = known.dialect
        still_holds = {
            "schema_not_enforced": bool(dialect.schema_fallback),
            "only_decides": True,
            "field_dropped": dialect.avoids_streams or dialect.moves_rubric,
        }
        problems = [found for found in known.problems if still_holds.get(found.code)]
        if variant.gives_confidence:  # which a restart with other flags can make fake
            async with checking() as requester:
                asked = variant.constrained(setup.form)
                try:
                    dialect = await dialect_for_confidence(requester, asked, dialect)
                except UnsupportedShape as error:
                    raise Unusable(str(error)) from None
    else:
        async with checking() as requester:
            checked = replace(variant, prompts=prompts() or variant.prompts)
            learned = await run_preflight(requester, [checked], server, check=True)
        setup = learned.setups[variant.name]
        dialect = learned.dialect
        problems = [finding for finding in learned.problems if finding.code != "failures"]
    constrained = variant.constrained(setup.form)
    if constrained.decides:
        session.known.probes = choice.plan.probe_requests(constrained)
    example = server.endpoint.with_dialect(dialect).example(constrained.first_request)
    setups = {variant.name: msgspec.structs.replace(setup, request=example, search=None)}
    facts = BackendFacts(identity=identity, setups=setups, problems=problems, **dialect._asdict())
    return facts, replies


def _differences_from_run(
    measured: BackendFacts | None, facts: BackendFacts, variant: str
) -> list[str]:
    """Describe how the server and the request differ from those that the run measured."""
    if not measured or not measured.identity or not facts.identity:
        return []
    found = []
    if changes := _describe_changes(measured.identity, facts.identity):
        found.append(f"this is not the server that was measured: {changes}")
    then = measured.setups.get(variant, SetupFacts()).request
    if keys := _keys_that_differ(then, facts.setups[variant].request):
        found.append(f"the request is not the one that was measured: it differs in {keys}")
    return found


def _keys_that_differ(then: ExampleRequest | None, now: ExampleRequest | None) -> str:
    """List the keys in which two requests differ. Messages and model are checked elsewhere."""
    if not now or not then:
        return ""
    ours = msgspec.json.decode(msgspec.json.encode(now.body))
    keys = (ours.keys() | then.body.keys()) - {"model", now.item_key, *LOGPROB_FIELDS}
    return ", ".join(sorted(key for key in keys if ours.get(key) != then.body.get(key)))
