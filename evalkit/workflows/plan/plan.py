"""All that is settled before the first request: the race, what it asks, and how servers start."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from evalkit.data.panel import LoadedPanel, read_panel
from evalkit.errors import InputError
from evalkit.execution.arrivals import Arrivals
from evalkit.execution.rate_limit import RateLimiter
from evalkit.open_files import allow_connections
from evalkit.servers.launcher import Launcher
from evalkit.store.conditions import Load
from evalkit.store.race import Race, Setting
from evalkit.store.reader import StoredRun
from evalkit.store.secrets import Secrets
from evalkit.task.decode import decode_variants
from evalkit.task.variant import TaskVariant, Variant
from evalkit.workflows.plan.arrival_input import NO_PACKS, check_arrivals
from evalkit.workflows.plan.race_input import RaceInput
from evalkit.workflows.plan.variant_input import variants_of


@dataclass(frozen=True)
class Plan:
    race: Race
    base: Path  # where servers are started
    secrets: Secrets
    panel: LoadedPanel | None  # a decode run has none
    variants: Mapping[str, Variant]
    launchers: Mapping[str, Launcher]
    throttles: Mapping[str, RateLimiter]
    settings: Mapping[str, Setting]
    skipped: Mapping[str, str]  # why a variant that the task cannot take was left out
    search_rows: int | None = None  # in a tune, which keeps a server up for its next trial

    def loads_of(self, backend: str) -> list[Load] | None:
        """None where they must be searched for."""
        levels, rates = self.race.levels_of(backend), self.race.rate
        if isinstance(rates, str) or self.race.is_searched(backend):
            return None
        if rates:
            return [self.arrivals_on(backend, rate) for rate in sorted(set(rates))]
        return [Load(level) for level in levels or ()]

    def arrivals(self, load: Load, latency_s: float | None, draw: object) -> Arrivals | None:
        """Return the schedule of arrivals. One `draw` gives every backend the same bursts."""
        if not load.rate or not latency_s:
            return None
        return Arrivals(load.rate, latency_s, self.race.deadline, f"{self.race.seed}/{draw}")

    def arrivals_on(self, backend: str, rate: float) -> Load:
        levels = self.race.levels_of(backend)
        is_sized = self.launchers[backend].starts_for_each_load
        return Load(levels[-1] if levels and is_sized else 0, rate)


def plan_classification(given: RaceInput, original: StoredRun | None = None) -> Plan:
    """An `original` has its panel and variants raced, in place of the race's own."""
    if original and original.panel:
        return _plan(
            given,
            replace(given.race, prompt_tokens=[]),
            original.panel,
            original.variants.values(),
            {},
        )
    return plan_on(given, panel_of(given.race))


def panel_of(race: Race) -> LoadedPanel:
    if race.panel is None:
        hint = "; a race with prompt_tokens is for `evalkit decode`" if race.prompt_tokens else ""
        raise InputError(f"no panel to race on: give --panel, or panel in the race file{hint}")
    return read_panel(race.panel)


def plan_on(given: RaceInput, panel: LoadedPanel) -> Plan:
    race = replace(given.race, prompt_tokens=[])
    variants, skipped = variants_of(panel, race.variants)
    if race.rate:
        skipped |= {one.name: NO_PACKS for one in variants[1:] if one.items_a_request > 1}
    plan = _plan(given, race, panel, [one for one in variants if one.name not in skipped], skipped)
    check_arrivals(race, given.stated, panel.variant, plan.launchers)
    return plan


def plan_decode(given: RaceInput) -> Plan:
    steady = "method" in given.stated and given.race.method == "steady"
    if given.race.panel is None and (steady or given.race.cache == "off"):
        raise InputError("decode's protocol fixes the method (batch) and the cache (shared)")
    race = replace(given.race, panel=None, method="batch", cache="shared")  # its protocol
    if not race.prompt_tokens:
        raise InputError("no prompt lengths: give --prompt-tokens, such as 4000,16000")
    if not all(backend.stream for backend in race.backends.values()):
        raise InputError("decode times the tokens of a stream, so it takes no stream = false")
    if any(race.levels_of(name) is None for name in race.backends):
        raise InputError("decode cannot search for levels: list the users, such as -c 1,4,8")
    return _plan(given, race, None, decode_variants(race.prompt_tokens, race.seed), {})


def _plan(
    given: RaceInput,
    race: Race,
    panel: LoadedPanel | None,
    variants: Collection[Variant],
    skipped: Mapping[str, str],
) -> Plan:
    allow_connections(max(level for name in race.backends for level in race.levels_of(name) or [1]))
    tasks = [one for one in variants if isinstance(one, TaskVariant)]
    # Their tasks are stored whole, and the paths that they came from are the user's own business.
    race = replace(race, variants={one.name: {} for one in tasks[1:]})
    asked = chain(*(one.texts() for one in tasks), panel.references.values() if panel else ())
    context = max(variant.context for variant in variants)
    return Plan(
        race=race,
        base=given.base,
        secrets=Secrets(race, asked),
        panel=panel,
        variants={one.name: one for one in variants},
        launchers={
            name: Launcher.of(one, given.base, context) for name, one in race.backends.items()
        },
        throttles=_throttles(race),
        settings=given.settings,
        skipped=skipped,
    )


def _throttles(race: Race) -> dict[str, RateLimiter]:
    """Backends that differ only in their requests are under one limit."""
    shared: dict[object, RateLimiter] = {}
    return {
        name: shared.setdefault(
            (*one.urls, one.api_key_env, one.max_per_minute), RateLimiter(one.max_per_minute)
        )
        for name, one in race.backends.items()
    }
