"""All that is settled before the first request: the race, what it asks, and how servers start."""

import dataclasses
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from evalkit.data.panel import LoadedPanel, fields_by_id, read_panel
from evalkit.errors import InputError
from evalkit.execution.loads import ClosedLoop, OpenLoop
from evalkit.execution.rate_limit import RateLimiter
from evalkit.execution.scheduler import LoadPattern, allow_connections
from evalkit.execution.spending import Meter
from evalkit.files import StrPath
from evalkit.servers.dialect import PreflightResult
from evalkit.servers.embedded import MODELS
from evalkit.servers.preflight import run_preflight
from evalkit.servers.process import KeptServer, Launcher
from evalkit.servers.server import ServerSettings
from evalkit.servers.session import ServerSession
from evalkit.store.manifest import BackendFacts, SetupFacts, UsedSetup
from evalkit.store.race import BATCH_DISCOUNT, EMBEDDED, Backend, Condition, Load, Race, Setting
from evalkit.store.reader import StoredRun
from evalkit.store.secrets import MASK, Secrets, without_query_values
from evalkit.task.request import Request
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant, Variant
from evalkit.task.written import written_body
from evalkit.verbs.race.race_file import (
    NO_PACKS,
    RaceInput,
    check_arrivals,
    request_headers,
    variants_of,
    with_confidence_twins,
)
from evalkit.verbs.race.recorded import AnswerSources, RecordedAnswers, read_answers

_MAX_PROBE_REQUESTS = 8


@dataclass(frozen=True)
class Plan:
    """A race, with what it asks and how each of its servers is started."""

    race: Race
    base: Path  # where servers are started
    secrets: Secrets
    panel: LoadedPanel | None  # a decode run has none
    variants: Mapping[str, Variant]
    launchers: Mapping[str, Launcher]
    limiters: Mapping[str, RateLimiter]
    settings: Mapping[str, Setting]
    # Why a variant that the task cannot take was left out.
    skipped: Mapping[str, str] = dataclasses.field(default_factory=dict)
    search_rows: int | None = None  # in a tune, which keeps a server up for its next trial
    has_fresh_rows: bool = False  # in a tune on a queue, which can time rows that no cache has seen
    longest_start_s: float = math.inf  # in a tune, of any server but the baseline's
    measures_confidence: bool = False  # so a backend that gives none is of no use
    only: tuple[Condition, ...] = ()  # in place of every variant at every load of every backend
    given_limits: frozenset[str] = frozenset()  # of max_tokens and context, those the user set
    used: UsedSetup | None = None  # then only its variant is asked
    recorded: Mapping[str, RecordedAnswers] = dataclasses.field(default_factory=dict)
    preflight: Callable[..., Awaitable[PreflightResult]] = run_preflight

    def with_answers(self, given: AnswerSources | None) -> "Plan":
        """Return the plan with files of answers to its panel's items, which were made elsewhere."""
        assert self.panel
        if given and not self.race.backends and len(self.variants) > 1:
            raise InputError("recorded answers have no variants: those need a --backend")
        recorded = read_answers(given, self.panel.variant)
        taken = {*self.race.backends, *(setting.backend for setting in self.settings.values())}
        for name in recorded:
            if name in taken or not name.strip():
                raise InputError(f"--answers needs a name of its own, and not {name!r}")
        return dataclasses.replace(self, recorded=recorded)

    def variants_for(self, backend: str) -> list[Variant]:
        """Return the variants that a backend is to be asked."""
        wanted = {condition.variant for condition in self.only if condition.backend == backend}
        if self.used:
            wanted = {self.used.condition.variant}
        return [variant for name, variant in self.variants.items() if name in wanted or not wanted]

    def loads_of(self, backend: str) -> list[Load] | None:
        """Return a backend's loads, or None where they must be searched for."""
        levels = self.race.levels_of(backend)
        rates = self.race.rate
        if isinstance(rates, str) or self.race.is_searched(backend):
            return None
        if rates:
            return [self.arrivals_on(backend, rate) for rate in sorted(set(rates))]
        return [Load(level) for level in levels or ()]

    def load_pattern(self, load: Load, latency_s: float | None, draw: object) -> LoadPattern:
        """Return how a load is sent. It is padded if one request's `latency_s` is given.

        One `draw` gives every backend, at every rate, the same bursts of arrivals.
        """
        if load.rate and latency_s:
            return OpenLoop(load.rate, latency_s, self.race.deadline, f"{self.race.seed}/{draw}")
        return ClosedLoop(load.concurrency, latency_s)

    def task_variant(self, name: str) -> TaskVariant:
        """Return one of the variants of a plan that has a panel."""
        variant = self.variants[name]
        assert isinstance(variant, TaskVariant)
        return variant

    def variant_on(self, facts: BackendFacts, name: str) -> Variant:
        """Return a variant as one backend is asked it."""
        return self.variants[name].constrained(facts.setups[name].form)

    def unscored_requests(self, variant: Variant) -> list[Request]:
        """Return the requests for warm-ups, checks and searches. Each is marked when it is sent."""
        # A tune's other rows must meet no server before they confirm.
        return variant.unscored_requests(self.race.seed, self.search_rows)

    def probe_requests(self, variant: Variant) -> list[Request]:
        """Return a few plain requests, by which a server's health is checked."""
        plain = variant.for_probes() if isinstance(variant, TaskVariant) else variant
        return self.unscored_requests(plain)[:_MAX_PROBE_REQUESTS]

    def session(
        self, name: str, facts: BackendFacts, kept: KeptServer, meter: Meter, **options: Any
    ) -> ServerSession:
        """Return a session with one backend. The `options` are further `ServerSettings`."""
        backend = self.race.backends[name]
        first = self.variants_for(name)[0]
        start_timeout_s = backend.start_timeout
        if name != next(iter(self.race.backends)):
            start_timeout_s = min(start_timeout_s, self.longest_start_s)
        usual_model = None
        if isinstance(first, TaskVariant):
            usual_model = written_body(first.task).get("model")
            first = first.constrained(facts.setups.get(first.name, SetupFacts()).form)
        settings = ServerSettings(
            name=name,
            race=self.race,
            launcher=self.launchers[name],
            base=self.base,
            headers=request_headers(backend),
            secrets=self.secrets,
            limiter=self.limiters[name],
            meter=meter,
            kept=kept,
            start_timeout_s=start_timeout_s,
            keeps_running=name in self.settings or bool(self.search_rows),
            usual_model=usual_model,
            **options,
        )
        return ServerSession(settings, facts, self.probe_requests(first))

    def arrivals_on(self, backend: str, rate: float) -> Load:
        """Return the load of an arrival rate, with the slots that its server is started with."""
        levels = self.race.levels_of(backend)
        if levels and self.launchers[backend].starts_for_each_load:
            return Load(levels[-1], rate)
        return Load(0, rate)


def plan_classification(given: RaceInput, original: StoredRun | None = None) -> Plan:
    """Plan a race on a panel. An `original` run gives the panel and the variants instead."""
    if original and original.panel:
        plan = build_plan(given, original.panel, original.variants.values())
        return dataclasses.replace(plan, used=original.manifest.used)
    return plan_on(given, panel_of(given.race))


def plan_from(given: RaceInput, run: StoredRun, panel: LoadedPanel, names: Sequence[str]) -> Plan:
    """Plan a race of some of a run's variants, given by name, on a panel's items."""
    items = fields_by_id(panel.items)
    variants = []
    # A run's own items keep their stored prompts, as a template may render differently now.
    is_own = run.panel and items.items() <= fields_by_id(run.panel.items).items()
    if (
        run.panel
        and len(own_fields := run.panel.items[0].fields) == len(panel.items[0].fields) == 1
    ):
        # A single text field is the item's text, whatever either panel calls it.
        items = {
            key: dict(zip(own_fields, one.values(), strict=True)) | one
            for key, one in items.items()
        }
    for name in dict.fromkeys([DEFAULT_VARIANT, *names]):
        variant = run.variants[name]
        assert isinstance(variant, TaskVariant)
        if is_own:
            variant = dataclasses.replace(variant, prompts={k: variant.prompts[k] for k in items})
        else:
            variant = variant.on(items, f"the task of {run.folder}, on the items of {panel.folder}")
        variants.append(variant)
    panel = dataclasses.replace(panel, variant=variants[0])
    plan = build_plan(given, panel, variants)
    settings = {name: value for name, value in plan.settings.items() if name in plan.race.backends}
    return dataclasses.replace(plan, settings=settings)


def plan_like(given: RaceInput, other: Plan, variant: Variant) -> Plan:
    """Plan a race of other backends on a plan's panel and variants, and on one more."""
    given = given.with_race(cache=other.race.cache)
    return build_plan(given, other.panel, {**other.variants, variant.name: variant}.values())


def panel_of(race: Race) -> LoadedPanel:
    """Open the panel that a race names."""
    if race.panel is None:
        hint = "; a race with prompt_tokens is for `evalkit decode`" if race.prompt_tokens else ""
        raise InputError(f"no panel to race on: give --panel, or panel in the race file{hint}")
    return read_panel(race.panel)


def plan_on(given: RaceInput, panel: LoadedPanel) -> Plan:
    """Plan a race on the given panel."""
    race = given.race
    variants, skipped = variants_of(panel, race.variants)
    if given.measures_confidence:
        variants = with_confidence_twins(variants)
    if race.rate:
        skipped |= {v.name: NO_PACKS for v in variants[1:] if v.items_per_request > 1}
    plan = build_plan(given, panel, [v for v in variants if v.name not in skipped])
    check_arrivals(race, given.stated, panel.variant, plan.launchers)
    return dataclasses.replace(plan, skipped=skipped)


def build_plan(given: RaceInput, panel: LoadedPanel | None, variants: Collection[Variant]) -> Plan:
    """Assemble a race's plan, after making sure that enough connections can be opened."""
    race = given.race
    if panel:
        race = replace(race, prompt_tokens=[])
        panel = dataclasses.replace(panel, variant=_with_token_limits(panel.variant, given))
        variants = [
            _with_token_limits(one, given) for one in variants if isinstance(one, TaskVariant)
        ]
    allow_connections(
        max((n for name in race.backends for n in race.levels_of(name) or [1]), default=1)
    )
    tasks = [variant for variant in variants if isinstance(variant, TaskVariant)]
    # Their tasks are stored whole, and the paths that they came from are the user's own business.
    race = replace(race, variants={task.name: {} for task in tasks[1:]})
    asked = chain(*(task.texts() for task in tasks), panel.references.values() if panel else ())
    context = max(variant.context for variant in variants)
    return Plan(
        race=race,
        base=given.base,
        secrets=Secrets(race, asked),
        panel=panel,
        variants={variant.name: variant for variant in variants},
        launchers={
            name: Launcher.of(backend, given.base, context, decides=any(t.decides for t in tasks))
            for name, backend in race.backends.items()
        },
        limiters=_limiters(race),
        settings=given.settings,
        measures_confidence=given.measures_confidence,
        given_limits=frozenset(given.token_limits),
    )


def _with_token_limits(variant: TaskVariant, given: RaceInput) -> TaskVariant:
    """Return a variant with the output cap and the context that the user gave, if any."""
    if not given.token_limits:
        return variant
    return dataclasses.replace(variant, task=replace(variant.task, **given.token_limits))


def _limiters(race: Race) -> dict[str, RateLimiter]:
    """Give one rate limiter to all the backends that differ only in their requests."""
    shared: dict[object, RateLimiter] = {}
    return {
        name: shared.setdefault(
            (*backend.urls, backend.api_key_env, backend.max_per_minute),
            RateLimiter(backend.max_per_minute),
        )
        for name, backend in race.backends.items()
    }


def require_servers(
    names: Iterable[str], race_file: StrPath | None, settings: Mapping[str, Any]
) -> None:
    """Raise InputError if the user has given no server for the backends that were measured."""
    if race_file is None and not settings.get("backends"):
        raise InputError(
            "evalkit never takes an address from a run or a study: give a race file, or "
            f"--backend NAME=URL, for {', '.join(names)}"
        )


def apply_choice(
    run: StoredRun, chosen: Sequence[Condition], given: RaceInput, *, is_load_given: bool = False
) -> tuple[RaceInput, list[Condition]]:
    """Move conditions that a run measured onto the user's servers.

    Return a race of those servers alone, with the measured settings, and the conditions under
    their names there. Each has its measured concurrency, unless `is_load_given`.
    """
    measured = run.manifest.race.backends
    servers = {old.backend: _given_name(old.backend, given, run) for old in chosen}
    launches = {(*measured[n].urls, *measured[n].start, *measured[n].env.items()) for n in servers}
    if len(set(servers.values())) < len(launches):
        raise InputError(
            f"the tune compared two servers, {' and '.join(servers)}: give both, with "
            "--backend NAME=URL or the tune's race file"
        )
    names = servers
    if len(set(servers.values())) < len(servers):
        # Two settings that differ only in their requests share a server, and keep their own names.
        names = {name: name for name in servers}
    backends = {}
    for name, server in servers.items():
        backend = with_measured_settings(measured[name], given.race.backends[server])
        if not is_load_given:
            levels = {old.concurrency or 1 for old in chosen if old.backend == name}
            backend = replace(backend, concurrency=sorted(levels))
        backends[names[name]] = backend
    return given.with_race(backends=backends), [old.on(names[old.backend]) for old in chosen]


def _given_name(measured: str, given: RaceInput, run: StoredRun) -> str:
    """Return the name under which a measured backend is given: its own, or the only new one."""
    setting = run.manifest.settings.get(measured)
    names = list(given.race.backends)
    for name in (measured, setting.backend if setting else None):
        if name in names:
            return name
    others = [name for name in names if name not in run.manifest.backends]
    if len(others) == 1:
        return others[0]
    raise InputError(f"the run chose {measured}, which is not among {', '.join(names)}")


def with_measured_settings(then: Backend, now: Backend) -> Backend:
    """Fill in the settings that `now` leaves unset from the backend that was measured."""
    kept: dict[str, Any] = {"engine": then.engine, "omit": then.omit}
    kept |= {"max_per_minute": then.max_per_minute, "max_billed_tokens": then.max_billed_tokens}
    if without_query_values(now.urls) == then.urls and not now.priced:
        kept |= {"price_per_hour": then.price_per_hour, "price_per_million": then.price_per_million}
        if now.batch_discount == BATCH_DISCOUNT:
            now = replace(now, batch_discount=then.batch_discount)
    if MASK.encode() not in msgspec.json.encode(then.extra_body):
        kept["extra_body"] = then.extra_body
    if now.url == then.url == EMBEDDED:
        kept["slots"] = then.slots
        if then.model and then.model.lower() not in MODELS and not now.model:
            raise InputError("the run's embedded server had a GGUF file: name it with --model")
    if (now.url == EMBEDDED) == (then.url == EMBEDDED):
        kept["model"] = then.model
    now = replace(now, **{key: value for key, value in kept.items() if not getattr(now, key)})
    if then.client == "openai":
        now = replace(now, client="openai")
    return replace(now, stream=now.stream and then.stream)


def refuse_tests(plan: Plan, verb: str) -> None:
    """Raise InputError if a plan has a variant that is only a test."""
    if any(isinstance(one, TaskVariant) and one.is_a_test for one in plan.variants.values()):
        raise InputError(
            f"shuffled is a test for `run`, and no way to label, so `{verb}` does not take it"
        )
