"""Rerunning a study or someone's run. Only its protocol is taken: never a command or an address."""

from typing import Any, Unpack

from evalkit.analysis.studies.reproduction import reproduction_of
from evalkit.api.racing import RaceSettings, measure
from evalkit.api.results import Result, StrPath
from evalkit.api.runs import EXIT_CODES, run_or_study, stored_run
from evalkit.errors import InputError, suggest
from evalkit.measure.plan import Plan, make_plan
from evalkit.record.reader import StoredRun
from evalkit.record.study import PROTOCOL_KEYS, Study
from evalkit.report.verdicts import reproduction_document


def reproduce(
    original: StrPath,
    *,
    race: StrPath | None = None,
    output: StrPath | None = None,
    resume: bool = False,
    tolerance: float = 0.15,
    same_hardware: bool = False,
    quiet: bool = False,
    **settings: Unpack[RaceSettings],
) -> Result:
    """Rerun a study's or a run's protocol on your backends, named as in the original.

    The verdict is `reproduced`, `not_reproduced` or `inconclusive`. `tolerance` is how far a
    speed-up may be from the original's.
    """
    if not 0 < tolerance < 1:
        raise InputError("the tolerance is a share between 0 and 1, such as 0.15")
    source = run_or_study(original)
    protocol, levels = _of_study(source) if isinstance(source, Study) else _of_run(source)
    if race is None and not settings.get("backends"):
        raise InputError(
            f"name your servers with --race or --backend NAME=URL, for {', '.join(levels)}"
        )
    plan = make_plan(race, settings, protocol)
    if isinstance(source, StoredRun):
        plan.race.panel = protocol.get("panel")  # labels can only be compared on its own items
    _match_backends(plan, levels, keep_levels=settings.get("concurrency") is not None)
    rerun = measure(plan, "panel" not in protocol, output, quiet, resume)
    result = reproduction_of(
        source, stored_run(rerun), tolerance=tolerance, same_hardware=same_hardware
    )
    return Result("reproduction", result, reproduction_document, EXIT_CODES[result.verdict])


def _of_study(study: Study) -> tuple[dict[str, Any], dict[str, set[int]]]:
    levels: dict[str, set[int]] = {}
    for row in study.rerun_rows:
        levels.setdefault(row.backend, set()).add(row.concurrency)
    return study.protocol(), levels


def _of_run(run: StoredRun) -> tuple[dict[str, Any], dict[str, set[int]]]:
    protocol = {key: getattr(run.manifest.race, key) for key in PROTOCOL_KEYS if key != "panel"}
    if run.panel:
        protocol["panel"] = str(run.panel.folder)
    levels: dict[str, set[int]] = {name: set() for name in run.manifest.servers}
    for one in run.passes:
        levels[one.start.backend].add(one.start.concurrency)
    if not run.passes:
        raise InputError(f"{run.folder} has no finished pass to reproduce")
    return protocol, {name: measured for name, measured in levels.items() if measured}


def _match_backends(plan: Plan, levels: dict[str, set[int]], *, keep_levels: bool) -> None:
    """Give the user's backends the original's order and levels."""
    backends = plan.race.backends
    if len(backends) == len(levels) == 1:
        backends = dict(zip(levels, backends.values(), strict=True))
    for name in backends.keys() - levels.keys():
        raise InputError(f"the original has no backend {name!r}; {suggest(name, levels)}")
    # In place, as the plan's secrets refer to this race.
    plan.race.backends = {name: backends[name] for name in levels if name in backends}
    if not keep_levels:
        for name, backend in plan.race.backends.items():
            backend.concurrency = sorted(levels[name])
