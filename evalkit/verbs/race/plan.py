"""All that is settled before the first request: the race, what it asks, and how servers start."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from evalkit.data.panel import LoadedPanel, fields_by_id, read_panel
from evalkit.errors import InputError
from evalkit.execution.loads import ClosedLoop, OpenLoop
from evalkit.execution.scheduler import LoadPattern, allow_connections
from evalkit.execution.sender import RateLimiter
from evalkit.execution.spending import Meter
from evalkit.files import StrPath
from evalkit.servers.embedded import MODELS
from evalkit.servers.process import KeptServer, Launcher
from evalkit.servers.server import ServerSettings
from evalkit.servers.session import ServerSession
from evalkit.store.manifest import BackendFacts, UsedSetup
from evalkit.store.race import EMBEDDED, Backend, Condition, Load, Race, Setting
from evalkit.store.reader import StoredRun
from evalkit.store.secrets import MASK, Secrets, without_query_values
from evalkit.task.decode import DecodeVariant, decode_variants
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

_PROBES = 8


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
    skipped: Mapping[str, str]  # why a variant that the task cannot take was left out
    search_rows: int | None = None  # in a tune, which keeps a server up for its next trial
    has_fresh_rows: bool = False  # in a tune on a queue, which can time rows that no cache has seen
    longest_start_s: float = math.inf  # in a tune, of any server but the baseline's
    measures_confidence: bool = False  # so a backend that gives none is of no use
    only: tuple[Condition, ...] = ()  # in place of every variant at every load of every backend
    used: UsedSetup | None = None  # then only its variant is asked

    def variants_for(self, backend: str) -> list[Variant]:
        """Return the variants that a backend is to be asked."""
        wanted = {condition.variant for condition in self.only if condition.backend == backend}
        wanted = {self.used.condition.variant} if self.used else wanted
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

    def variant_on(self, facts: BackendFacts, name: str) -> Variant:
        """Return a variant as one backend is asked it."""
        return self.variants[name].constrained(facts.setups[name].form)

    def unscored_requests(self, variant: Variant) -> list[Request]:
        """Return the requests for warm-ups, checks and searches. Each is marked when it is sent."""
        if isinstance(variant, DecodeVariant):
            return [variant.short_request()]
        if self.search_rows:  # a tune's other rows must meet no server before they confirm
            return variant.requests(islice(variant.prompts, self.search_rows))
        return variant.shuffled(self.race.seed, 0)

    def session(
        self, name: str, facts: BackendFacts, kept: KeptServer, meter: Meter, **options: Any
    ) -> ServerSession:
        """Return a session with one backend. The `options` are further `ServerSettings`."""
        backend = self.race.backends[name]
        first = self.variants_for(name)[0]
        longest_s = math.inf if name == next(iter(self.race.backends)) else self.longest_start_s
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
            start_timeout_s=min(backend.start_timeout, longest_s),
            keeps_running=name in self.settings or bool(self.search_rows),
            usual_model=written_body(first.task).get("model")
            if isinstance(first, TaskVariant)
            else None,
            **options,
        )
        plain = first
        if isinstance(first, TaskVariant):
            plain = first.for_probes()
        return ServerSession(settings, facts, self.unscored_requests(plain)[:_PROBES])

    def arrivals_on(self, backend: str, rate: float) -> Load:
        """Return the load of an arrival rate, with the slots that its server is started with."""
        levels = self.race.levels_of(backend)
        is_sized = self.launchers[backend].starts_for_each_load
        return Load(levels[-1] if levels and is_sized else 0, rate)


def plan_classification(given: RaceInput, original: StoredRun | None = None) -> Plan:
    """Plan a race on a panel. An `original` run gives the panel and the variants instead."""
    if original and original.panel:
        race = replace(given.race, prompt_tokens=[])
        plan = _build_plan(given, race, original.panel, original.variants.values(), {})
        return dataclasses.replace(plan, used=original.manifest.used)
    return plan_on(given, panel_of(given.race))


def plan_from(given: RaceInput, run: StoredRun, panel: LoadedPanel, names: Sequence[str]) -> Plan:
    """Plan a race of some of a run's variants, given by name, on a panel's items."""
    items = fields_by_id(panel.items)
    variants = []
    # A run's own items keep their stored prompts, as a template may render differently now.
    is_own = run.panel and items.items() <= fields_by_id(run.panel.items).items()
    for name in dict.fromkeys([DEFAULT_VARIANT, *names]):
        variant = run.variants[name]
        assert isinstance(variant, TaskVariant)
        variants.append(
            dataclasses.replace(variant, prompts={key: variant.prompts[key] for key in items})
            if is_own
            else variant.on(items, f"the task of {run.folder}, on the items of {panel.folder}")
        )
    panel = dataclasses.replace(panel, variant=variants[0])
    plan = _build_plan(given, replace(given.race, prompt_tokens=[]), panel, variants, {})
    settings = {name: value for name, value in plan.settings.items() if name in plan.race.backends}
    return dataclasses.replace(plan, settings=settings)


def plan_like(given: RaceInput, other: Plan) -> Plan:
    """Plan a race of other backends on a plan's panel and variants."""
    race = replace(given.race, prompt_tokens=[], cache=other.race.cache)
    return _build_plan(given, race, other.panel, other.variants.values(), {})


def panel_of(race: Race) -> LoadedPanel:
    """Open the panel that a race names."""
    if race.panel is None:
        hint = "; a race with prompt_tokens is for `evalkit decode`" if race.prompt_tokens else ""
        raise InputError(f"no panel to race on: give --panel, or panel in the race file{hint}")
    return read_panel(race.panel)


def plan_on(given: RaceInput, panel: LoadedPanel) -> Plan:
    """Plan a race on the given panel."""
    race = replace(given.race, prompt_tokens=[])
    variants, skipped = variants_of(panel, race.variants)
    if given.measures_confidence:
        variants = with_confidence_twins(variants)
    if race.rate:
        skipped |= {v.name: NO_PACKS for v in variants[1:] if v.items_per_request > 1}
    plan = _build_plan(given, race, panel, [v for v in variants if v.name not in skipped], skipped)
    check_arrivals(race, given.stated, panel.variant, plan.launchers)
    return plan


def plan_decode(given: RaceInput) -> Plan:
    """Plan a race of token speed on seeded prompts."""
    steady = "method" in given.stated and given.race.method == "steady"
    if given.race.panel is None and (steady or given.race.cache == "off"):
        raise InputError("decode's protocol fixes the method (batch) and the cache (shared)")
    race = replace(given.race, panel=None, method="batch", cache="shared")  # its protocol
    if not race.prompt_tokens:
        raise InputError("no prompt lengths: give --prompt-tokens, such as 4000,16000")
    if not all(backend.stream for backend in race.backends.values()):
        raise InputError("decode times the tokens of a stream, so it takes no stream = false")
    if any(race.levels_of(name) is None for name in race.backends):
        raise InputError("decode cannot search for a concurrency: list the users, such as -c 1,4,8")
    return _build_plan(given, race, None, decode_variants(race.prompt_tokens, race.seed), {})


def _build_plan(
    given: RaceInput,
    race: Race,
    panel: LoadedPanel | None,
    variants: Collection[Variant],
    skipped: Mapping[str, str],
) -> Plan:
    """Assemble a race's plan, after making sure that enough connections can be opened."""
    allow_connections(max(level for name in race.backends for level in race.levels_of(name) or [1]))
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
            name: Launcher.of(backend, given.base, context)
            for name, backend in race.backends.items()
        },
        limiters=_limiters(race),
        settings=given.settings,
        skipped=skipped,
        measures_confidence=given.measures_confidence,
    )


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
    chosen: Condition, race_file: StrPath | None, settings: Mapping[str, Any]
) -> None:
    """Raise InputError if the user has named no server."""
    if race_file is None and not settings.get("backends"):
        raise InputError(
            f"the run chose {chosen.backend}, but evalkit never takes an address from a run: "
            "give its race file, or --backend URL"
        )


def backend_for(measured: str, given: RaceInput, run: StoredRun) -> str:
    """Find the measured backend among those given: by its name, or as the only new name."""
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
    if MASK.encode() not in msgspec.json.encode(then.extra_body):
        kept["extra_body"] = then.extra_body
    if now.url == then.url == EMBEDDED:
        kept["slots"] = then.slots
        if then.model and then.model.lower() not in MODELS and not now.model:
            raise InputError("the run's embedded server had a GGUF file: name it with --model")
    if (now.url == EMBEDDED) == (then.url == EMBEDDED):
        kept["model"] = then.model
    now = replace(now, **{key: value for key, value in kept.items() if not getattr(now, key)})
    client = "openai" if "openai" in (now.client, then.client) else now.client
    return replace(now, stream=now.stream and then.stream, client=client)
