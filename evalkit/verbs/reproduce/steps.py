"""Plan the rerun of a study, a race or a tune. No command or address is taken from it."""

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from evalkit import files
from evalkit.analysis.backends import score
from evalkit.data.freeze.steps import freeze_panel
from evalkit.data.panel import LoadedPanel, read_panel
from evalkit.errors import InputError, suggest
from evalkit.files import StrPath
from evalkit.stderr import tell
from evalkit.store.manifest import UsedSetup
from evalkit.store.race import Condition
from evalkit.store.reader import StoredRun
from evalkit.store.study import PROTOCOL_KEYS, Study
from evalkit.task.task import SCHEMA_FILE, TASK_FILE
from evalkit.text import one_line
from evalkit.verbs.decode.steps import plan_decode
from evalkit.verbs.gate.sides import confirming_rows
from evalkit.verbs.race.plan import (
    Plan,
    apply_choice,
    plan_classification,
    plan_from,
    plan_on,
    require_servers,
)
from evalkit.verbs.race.race_file import RaceInput, check_arrivals, read_race, refuse_unused
from evalkit.verbs.reproduce.result import TunedPair
from evalkit.verbs.tune.result import analyse_tune

_ITEMS_FILE = "items.csv"
_ANSWERS_FILE = "answers.csv"
_CONCURRENCY = 4  # where speed is no part of the study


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
    require_servers([chosen.backend], race_file, settings)
    given = read_race(race_file, settings, protocol_of(run), arrivals=True)
    is_load_given = bool(settings.get("concurrency"))
    given, (applied,) = apply_choice(run, [chosen], given, is_load_given=is_load_given)
    name = applied.backend
    if name != chosen.backend and chosen.backend in run.manifest.settings and not quiet:
        warning = f"Warning: the run chose {chosen.backend}: check that {name} has its settings"
        tell(one_line(warning))
    if not settings.get("rate"):
        given = given.with_race(rate=[], deadline=settings.get("deadline"))
        if chosen.load.rate and not is_load_given:
            given = given.with_race(
                rate=[chosen.load.rate],
                deadline=settings.get("deadline") or run.manifest.race.deadline,
                on_time=settings.get("on_time") or run.manifest.race.on_time,
            )
    if given.race.is_searched(name):
        raise InputError("--use does not search: give -c or --rate as numbers, or leave them out")
    panel = read_panel(settings["panel"]) if settings.get("panel") else items_of(run, chosen)
    plan = plan_from(given, run, panel, [chosen.variant])
    variant = plan.task_variant(chosen.variant)
    check_arrivals(given.race, [key for key in settings if settings[key]], variant, plan.launchers)
    used = UsedSetup(run.name, chosen, run.manifest.tuned_tolerance, run.manifest.tuned_columns)
    return dataclasses.replace(plan, used=used)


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


def plan_reproduction(
    original: Study | StoredRun, race: StrPath | None, settings: Mapping[str, Any], *, quiet: bool
) -> Plan:
    """Plan a study's or a race's protocol on the user's backends, at the original's levels."""
    if isinstance(original, Study):
        protocol, levels = _study_protocol(original)
    else:
        protocol, levels = _run_protocol(original)
    require_servers(levels, race, settings)
    given = _match_backends(read_race(race, settings, protocol), levels)
    verb = f"a reproduction of {original.name}"
    if isinstance(original, StoredRun) and original.panel:
        # Labels can only be compared on a run's own items, asked as it asked them.
        refuse_unused(settings, ["prompt_tokens", "panel", "variants"], verb)
        if "panel" in given.stated and not quiet:
            tell("Warning: the original's own panel is raced, and not the race file's")
        return plan_classification(given, original)
    if "panel" in protocol:
        refuse_unused(settings, ["prompt_tokens"], verb)
        return plan_classification(given)
    refuse_unused(settings, ["panel", "variants"], verb)
    return plan_decode(given)


@contextmanager
def plan_on_published_answers(
    study: Study, data: StrPath | None, race: StrPath | None, settings: Mapping[str, Any]
) -> Iterator[Plan]:
    """Plan a run of a study's own answers and of any backends, on a panel of its items.

    The panel is frozen in a temporary folder, and the run keeps a copy.
    """
    refuse_unused(
        settings, ["prompt_tokens", "panel", "variants"], f"a reproduction of {study.name}"
    )
    folder = study.folder if data is None else Path(data).expanduser()
    names = list(dict.fromkeys(row.backend for row in study.counts))
    for name in (_ITEMS_FILE, _ANSWERS_FILE):
        if not (folder / name).is_file():
            steps = study.folder / "README.md"
            how = f"{steps} says how to make them" if steps.exists() else study.description.data
            raise InputError(
                f"give --data a folder with the study's {_ITEMS_FILE} and {_ANSWERS_FILE}: {how}"
            )
    given = read_race(race, settings, study.protocol(), needs_a_backend=False)
    if "concurrency" not in given.stated:
        given = given.with_race(concurrency=[_CONCURRENCY])
    # One file has the answers of all its backends, in a column each if there are several.
    answers = {name: (folder / _ANSWERS_FILE, name if names[1:] else None) for name in names}
    with tempfile.TemporaryDirectory(prefix="evalkit-") as temporary:
        panel = Path(temporary, study.name)
        panel.mkdir()
        for name in (TASK_FILE, SCHEMA_FILE):
            (panel / name).write_text(files.read_text(study.folder / name), encoding="utf-8")
        frozen = freeze_panel(
            folder / _ITEMS_FILE,
            panel,
            text="text",
            label="label",
            id="id",
            stratum=study.description.stratum,
            size="all",
            credit=study.description.credit,
        )
        yield plan_on(given, frozen.panel).with_answers(answers)


def plan_confirmation(
    tune: StoredRun, race: StrPath | None, settings: Mapping[str, Any]
) -> tuple[Plan, TunedPair]:
    """Plan a race of a tune's baseline and winner alone, on the rows that confirmed the winner."""
    outcome = analyse_tune(tune).outcome
    if outcome.verdict != "confirmed" or not outcome.baseline or not outcome.winner:
        raise InputError(
            f"{tune.folder} confirmed nothing faster than its baseline, so it has no speed-up to "
            "reproduce: check its labels with `evalkit run --use` and `evalkit gate`"
        )
    measured = [outcome.baseline.condition, outcome.winner.condition]
    require_servers(dict.fromkeys(condition.backend for condition in measured), race, settings)
    given, conditions = apply_choice(tune, measured, read_race(race, settings, protocol_of(tune)))
    winner = outcome.winner.condition
    plan = plan_from(given, tune, items_of(tune, winner), [winner.variant])
    return dataclasses.replace(plan, only=tuple(conditions)), TunedPair(*conditions)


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


def _match_backends(given: RaceInput, levels: dict[str, set[int]]) -> RaceInput:
    """Put the user's backends in the original's order, and at its levels unless given others."""
    backends = given.race.backends
    if len(backends) == len(levels) == 1:
        backends = dict(zip(levels, backends.values(), strict=True))
    for name in backends.keys() - levels.keys():
        raise InputError(f"the original has no backend {name!r}; {suggest(name, levels)}")
    matched = {name: backends[name] for name in levels if name in backends}
    for name, backend in matched.items():
        if "concurrency" not in given.stated and not backend.concurrency:
            matched[name] = replace(backend, concurrency=sorted(levels[name]))
    return given.with_race(backends=matched)
