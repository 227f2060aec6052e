"""Plan `run --use`: a race of only the setup that a tune or a race chose."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from evalkit.analysis.scoring.backends import score
from evalkit.analysis.tuning.answers import confirming_rows
from evalkit.data.panel import LoadedPanel, read_panel
from evalkit.errors import InputError
from evalkit.files import StrPath
from evalkit.stderr import tell
from evalkit.store.conditions import Condition
from evalkit.store.manifest import UsedSetup
from evalkit.store.race import Race
from evalkit.store.reader import StoredRun
from evalkit.store.study import PROTOCOL_KEYS
from evalkit.task.variant import TaskVariant
from evalkit.text import one_line
from evalkit.workflows.plan.arrival_input import check_arrivals
from evalkit.workflows.plan.chosen import backend_for, require_servers, with_measured_settings
from evalkit.workflows.plan.plan import Plan, plan_from
from evalkit.workflows.plan.race_input import read_race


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
