"""Plan the rerun of a study, a race or a tune. No command or address is taken from it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from evalkit.analysis.backends import score
from evalkit.data.panel import LoadedPanel, read_panel
from evalkit.errors import InputError, suggest
from evalkit.files import StrPath
from evalkit.stderr import tell
from evalkit.store.manifest import UsedSetup
from evalkit.store.race import Condition, Race
from evalkit.store.reader import StoredRun
from evalkit.store.study import PROTOCOL_KEYS, Study
from evalkit.task.variant import TaskVariant
from evalkit.text import one_line
from evalkit.verbs.gate.sides import confirming_rows
from evalkit.verbs.race.plan import (
    Plan,
    backend_for,
    plan_from,
    require_servers,
    with_measured_settings,
)
from evalkit.verbs.race.race_file import RaceInput, check_arrivals, read_race
from evalkit.verbs.reproduce.result import TunedPair
from evalkit.verbs.tune.result import tuning_of


def plan_rerun(
    run: StoredRun,
    chosen: Condition,
    race_file: StrPath | None,
    settings: Mapping[str, Any],
    *,
    quiet: bool,
) -> Plan:
    """Plan a race of a run's chosen condition on the given server.

    The run gives the items and the load. Only `settings` replace those, and not the race file,
    which may be the one that the run searched with.
    """
    require_servers(chosen, race_file, settings)
    given = read_race(race_file, settings, protocol_of(run), arrivals=True)
    name = backend_for(chosen.backend, given, run)
    if name != chosen.backend and chosen.backend in run.manifest.settings and not quiet:
        tell(
            one_line(f"Warning: the run chose {chosen.backend}: check that {name} has its settings")
        )
    backend = with_measured_settings(
        run.manifest.race.backends[chosen.backend], given.race.backends[name]
    )
    if not settings.get("concurrency"):
        backend = replace(backend, concurrency=[chosen.concurrency or 1])
    race = replace(given.race, backends={name: backend})
    if not settings.get("rate"):
        race = _with_arrivals_of(
            run, None if settings.get("concurrency") else chosen, race, settings
        )
    if race.is_searched(name):
        raise InputError("--use does not search: give -c or --rate as numbers, or leave them out")
    panel = read_panel(settings["panel"]) if settings.get("panel") else items_of(run, chosen)
    plan = plan_from(given._replace(race=race), run, panel, [chosen.variant])
    variant = plan.variants[chosen.variant]
    assert isinstance(variant, TaskVariant)
    check_arrivals(race, [key for key in settings if settings[key]], variant, plan.launchers)
    used = UsedSetup(run.name, chosen, run.manifest.tuned_tolerance, run.manifest.tuned_columns)
    return dataclasses.replace(plan, used=used)


def _with_arrivals_of(
    run: StoredRun, chosen: Condition | None, race: Race, settings: Mapping[str, Any]
) -> Race:
    """Give a race the chosen condition's arrival rate and deadline, or none if it has none."""
    if not chosen or not chosen.load.rate:
        return replace(race, rate=[], deadline=settings.get("deadline"))
    limits = {
        key: settings.get(key) or getattr(run.manifest.race, key) for key in ("deadline", "on_time")
    }
    return replace(race, rate=[chosen.load.rate], **limits)


def protocol_of(run: StoredRun) -> dict[str, Any]:
    """Return the keys of a run's race that say how it was measured."""
    return {key: getattr(run.manifest.race, key) for key in PROTOCOL_KEYS if key != "panel"}


def items_of(run: StoredRun, chosen: Condition) -> LoadedPanel:
    """Return the items to send again: a race's panel, or the rows that confirmed a tune."""
    assert run.panel
    if not run.manifest.tune:
        return run.panel
    backend = next(scored for scored in score([run]) if scored.name == chosen.backend)
    return confirming_rows(backend, chosen)


def race_to_reproduce(
    original: Study | StoredRun, race: StrPath | None, settings: Mapping[str, Any]
) -> RaceInput:
    """Apply the original's protocol to the user's backends, in its order and at its levels."""
    protocol, levels = (
        _study_protocol(original) if isinstance(original, Study) else _run_protocol(original)
    )
    _require_servers(race, settings, levels)
    given = read_race(race, settings, protocol)
    keep_levels = "concurrency" in given.stated
    return given._replace(race=_match_backends(given.race, levels, keep_levels=keep_levels))


def plan_confirmation(
    tune: StoredRun, race: StrPath | None, settings: Mapping[str, Any]
) -> tuple[Plan, TunedPair]:
    """Plan a race of a tune's baseline and winner alone, on the rows that confirmed the winner."""
    outcome = tuning_of(tune).outcome
    if outcome.verdict != "confirmed" or not outcome.baseline or not outcome.winner:
        raise InputError(
            f"{tune.folder} confirmed nothing faster than its baseline, so it has no speed-up to "
            "reproduce: check its labels with `evalkit run --use` and `evalkit gate`"
        )
    measured = [outcome.baseline.condition, outcome.winner.condition]
    _require_servers(race, settings, dict.fromkeys(condition.backend for condition in measured))
    given = read_race(race, settings, protocol_of(tune))
    then = tune.manifest.race.backends
    servers = {old.backend: backend_for(old.backend, given, tune) for old in measured}
    launches = {(*then[name].urls, *then[name].start, *then[name].env.items()) for name in servers}
    if len(set(servers.values())) < len(launches):
        raise InputError(
            f"the tune compared two servers, {' and '.join(servers)}: give both, with "
            "--backend NAME=URL or the tune's race file"
        )
    # Two settings that differ only in their requests share one server, and keep their own names.
    names = servers if len(set(servers.values())) == len(servers) else {n: n for n in servers}
    conditions = [old.on(names[old.backend]) for old in measured]
    backends = {
        names[old]: replace(
            with_measured_settings(then[old], given.race.backends[server]),
            concurrency=sorted({c.concurrency for c in conditions if c.backend == names[old]}),
        )
        for old, server in servers.items()
    }
    given = given._replace(race=replace(given.race, backends=backends))
    winner = outcome.winner.condition
    plan = plan_from(given, tune, items_of(tune, winner), [winner.variant])
    return dataclasses.replace(plan, only=tuple(conditions)), TunedPair(*conditions)


def _require_servers(
    race: StrPath | None, settings: Mapping[str, Any], names: Iterable[str]
) -> None:
    if race is None and not settings.get("backends"):
        raise InputError(
            f"name your servers with --race or --backend NAME=URL, for {', '.join(names)}"
        )


def _study_protocol(study: Study) -> tuple[dict[str, Any], dict[str, set[int]]]:
    """Return a study's protocol, and each backend's concurrency levels."""
    levels: dict[str, set[int]] = {}
    for row in study.rerun_rows:
        levels.setdefault(row.backend, set()).add(row.concurrency)
    return study.protocol(), levels


def _run_protocol(run: StoredRun) -> tuple[dict[str, Any], dict[str, set[int]]]:
    """Return a run's protocol, and each backend's measured concurrency levels."""
    if run.manifest.race.rate:
        raise InputError(
            f"{run.folder} is live traffic, which has no speed-up to reproduce: `run` its rates "
            "again, and `gate` the labels"
        )
    levels: dict[str, set[int]] = {name: set() for name in run.manifest.backends}
    for finished_pass in run.passes:
        levels[finished_pass.start.condition.backend].add(finished_pass.start.condition.concurrency)
    if not run.passes:
        raise InputError(f"{run.folder} has no finished pass to reproduce")
    return protocol_of(run), {name: measured for name, measured in levels.items() if measured}


def _match_backends(race: Race, levels: dict[str, set[int]], *, keep_levels: bool) -> Race:
    """Put the user's backends in the original's order, and at its levels unless given others."""
    backends = race.backends
    if len(backends) == len(levels) == 1:
        backends = dict(zip(levels, backends.values(), strict=True))
    for name in backends.keys() - levels.keys():
        raise InputError(f"the original has no backend {name!r}; {suggest(name, levels)}")
    matched = {
        name: backends[name]
        if keep_levels or backends[name].concurrency
        else replace(backends[name], concurrency=sorted(original_levels))
        for name, original_levels in levels.items()
        if name in backends
    }
    return replace(race, backends=matched)
