"""Check a job's server against the one that was measured or begun with, and settle its request."""

import hashlib
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from evalkit.analysis.scoring import expected_model
from evalkit.client.probe import Unusable
from evalkit.client.stream import LOGPROB_FIELDS
from evalkit.errors import InputError
from evalkit.execution.sender import Requester, Sink
from evalkit.servers.preflight import confidence_problem, learn_tasks
from evalkit.servers.session import ServerSession
from evalkit.store.facts import Response
from evalkit.store.journal import JobHeader
from evalkit.store.manifest import BackendFacts, ExampleRequest, Identity, SetupFacts
from evalkit.store.race import Condition
from evalkit.task.variant import TaskVariant
from evalkit.verbs.label.setup import JobSetup
from evalkit.verbs.race.plan import Plan

_OF_THE_WEIGHTS = ("source", "digest", "revision", "quantization", "parameters", "weight_bytes")
_OF_THE_LABELS = ("engine", "model", *_OF_THE_WEIGHTS, "simulated")
# They change no valid answer, or else they are part of the request in its own terms.
_OUTSIDE_THE_SCOPE = {
    *("model", "messages", "stream", "stream_options", "cache_prompt"),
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
    needs_asking: bool  # to tell if its model is the run's: the request is, and no digest shows it

    @property
    def warnings(self) -> list[str]:
        """The differences, and what the preflight found."""
        found = [finding.message for finding in self.facts.problems]
        return [*self.unlike_the_run, *self.unlike_its_start, *found]

    @property
    def is_simulated(self) -> bool:
        """Whether it is the simulator."""
        return bool(self.facts.identity and self.facts.identity.simulated)

    def retrained(self) -> "CheckedServer":
        """Return it as another model, of which the server says just the same."""
        return replace(self, model_digest=_digest([self.model_digest, "retrained"]))

    def without_an_idle_switch(self, sent: ExampleRequest) -> ExampleRequest:
        """Remove the `think` that release 3 added to a user's request, if it changed no answer."""
        now = self.facts.setups[self.variant.name].request
        if self.may_think or not now or "think" in now.body:
            return sent
        body = {key: value for key, value in sent.body.items() if key != "think"}
        return msgspec.structs.replace(sent, body=body)

    def scope(
        self, purpose: str = "", sent: ExampleRequest | None = None, *, as_release_3: bool = False
    ) -> int:
        """Return a digest of the model and of all in a request but its rows and its output cap.

        Answers for another `purpose` are kept apart. `sent` is an example of an earlier request.
        Release 3 left out what a `json_schema` says beside its schema.
        """
        variant = self.variant
        sent = sent or self.facts.setups[variant.name].request
        request = variant.empty_request()
        decoding = request.decoding
        asked = [request.messages(), request.schema, request.choices, variant.answer_paths]
        asked += [decoding.temperature, decoding.seed, decoding.thinking]
        settings = json.loads(msgspec.json.encode(_in_the_scope(sent.body if sent else {})))
        if as_release_3 and "response_format" in settings:
            settings["response_format"] = True
        digest = _digest([self.model_digest, purpose, asked, json.dumps(settings, sort_keys=True)])
        return int(digest[:15], 16)


def _in_the_scope(body: dict[str, Any]) -> dict[str, Any]:
    """Return a body's settings. A schema is only marked as sent, since a pack's has its size."""
    kept = {key: value for key, value in body.items() if key not in _OUTSIDE_THE_SCOPE}
    kept |= {
        key: _around_the_schema(kept[key]) for key in ("format", "response_format") if key in kept
    }
    return kept | ({"options": _in_the_scope(kept["options"])} if "options" in kept else {})


def _around_the_schema(constraint: Any) -> Any:
    """Return what a user's `json_schema` says beside its schema, or true if that is as usual."""
    named = constraint.get("json_schema") if isinstance(constraint, dict) else None
    said = {key: value for key, value in (named or {}).items() if key != "schema"}
    return True if said in ({}, {"name": "answer", "strict": True}) else said


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


def task_digest(variant: TaskVariant) -> str:
    """Return a digest of the parts of a task that a backend's output constraint depends on."""
    task = variant.task
    return _digest([variant.name, task.shape, task.label, task.rubric, variant.schema.document])


async def check_server(
    choice: JobSetup, session: ServerSession, before: JobHeader | None, say: Callable[[str], None]
) -> CheckedServer:
    """Reach the server and settle the request. `before` is the header of a resumed job.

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
        reply_model = choice.reply_model if known.identity.model == identity.model else None
    if before and before.task_digest == task_digest(choice.variant):
        known = before.backend
    facts, replies = await _request_facts(choice, session, known, say)
    session.learn(**facts.dialect._asdict())
    reply_model = (
        (before and before.reply_model) or reply_model or expected_model(identity.model, replies)
    )
    upgrades = identity.changes_from(began) if began else []
    since = [f"the server has changed since the job began: {change}" for change in upgrades]
    place = place_of(choice.plan, choice.condition.backend)
    described = [getattr(identity, key) for key in _OF_THE_LABELS]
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
        variant=choice.variant.constrained(facts.setups[name].form),
        reply_model=reply_model,
        model_digest=model_digest,
        unlike_the_run=_unlike(choice.measured, facts, name),
        unlike_its_start=since,
        may_think=server.endpoint.engine.may_think,
        needs_asking=not is_proven and not _keys_that_differ(then, facts.setups[name].request),
    )


def place_of(plan: Plan, name: str) -> str:
    """Return a digest of a backend's addresses and launch command."""
    backend = plan.secrets.publishable_race().backends[name]
    return _digest([sorted(backend.urls), backend.start, backend.env])


def _require_the_same_model(began: Identity, now: Identity) -> None:
    differences = now.differences_from(began)
    if changes := [
        f"{key} {old} → {new}" for key, old, new in differences if key in _OF_THE_LABELS
    ]:
        raise (OtherWeights if now.model == began.model else InputError)(
            f"cannot resume: the server has changed ({', '.join(changes)}), and the labels would "
            "be of two models"
        )


def _require_the_runs_weights(backend: str, measured: Identity, now: Identity) -> None:
    """Raise InputError if the weights are not the run's. The same ones may have a new name."""
    same = {
        k
        for k in ("digest", "source")
        if getattr(now, k) and getattr(now, k) == getattr(measured, k)
    }
    keys = {"simulated"} if "digest" in same else {*_OF_THE_WEIGHTS, "simulated"}
    keys |= set() if same else {"model"}
    if changes := [
        f"{key} {old} → {new}" for key, old, new in now.differences_from(measured) if key in keys
    ]:
        raise InputError(
            f"{backend} does not have the model that the run measured ({', '.join(changes)}), so "
            "its labels may differ: restore that model, or tune again"
        )


async def _request_facts(
    choice: JobSetup, session: ServerSession, known: BackendFacts | None, say: Callable[[str], None]
) -> tuple[BackendFacts, list[Response]]:
    """Take the request's form from `known`, or else from a preflight, whose replies it returns."""
    variant = choice.variant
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
        if variant.gives_confidence:  # which a restart with other flags can make fake
            async with checking() as requester:
                asked = variant.constrained(setup.form)
                if reason := await confidence_problem(requester.with_dialect(dialect), asked):
                    raise Unusable(reason)
    else:
        async with checking() as requester:
            learned = await learn_tasks(requester, [variant], server, check=True)
        setup = learned.setups[variant.name]
        dialect = learned.dialect
        problems = [finding for finding in learned.problems if finding.code != "failures"]
    constrained = variant.constrained(setup.form)
    example = server.endpoint.with_dialect(dialect).example(constrained.first_request)
    setups = {variant.name: msgspec.structs.replace(setup, request=example, search=None)}
    facts = BackendFacts(identity=identity, setups=setups, problems=problems, **dialect._asdict())
    return facts, replies


def _unlike(measured: BackendFacts | None, facts: BackendFacts, variant: str) -> list[str]:
    """Describe how the server and the request differ from those that the run measured."""
    if not measured or not measured.identity or not facts.identity:
        return []
    changes = [
        f"{key} {old} → {new}"
        for key, old, new in facts.identity.differences_from(measured.identity)
    ]
    found = [f"this is not the server that was measured: {', '.join(changes)}"] if changes else []
    then = measured.setups.get(variant, SetupFacts()).request
    if keys := _keys_that_differ(then, facts.setups[variant].request):
        found.append(f"the request is not the one that was measured: it differs in {keys}")
    return found


def _keys_that_differ(then: ExampleRequest | None, now: ExampleRequest | None) -> str:
    """List the keys in which two requests differ. Messages and model are checked elsewhere."""
    if not now or not then:
        return ""
    ours = msgspec.json.decode(msgspec.json.encode(now.body))
    keys = (ours.keys() | then.body.keys()) - {"model", "messages", *LOGPROB_FIELDS}
    return ", ".join(sorted(key for key in keys if ours.get(key) != then.body.get(key)))
