"""Rerunning a study or someone's run. Only its protocol is taken: never a command or an address."""

from typing import Any, Unpack

from msgspec.structs import replace

from evalkit.analysis.scoring.backends import require_a_race
from evalkit.analysis.studies.reproduction import Reproduction, reproduction_of
from evalkit.api.racing import RaceSettings, measure, refuse_unused, run_folder
from evalkit.api.results import Result
from evalkit.api.runs import EXIT_CODES, run_or_study, stored_run
from evalkit.errors import InputError, suggest
from evalkit.files import StrPath
from evalkit.report.reproduction import reproduction_document
from evalkit.stderr import tell
from evalkit.store.race import Race
from evalkit.store.reader import StoredRun
from evalkit.store.study import PROTOCOL_KEYS, Study
from evalkit.workflows.plan.plan import plan_classification, plan_decode
from evalkit.workflows.plan.race_input import read_race
from evalkit.workflows.race.start import RunOptions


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
    protocol, levels = (
        _study_protocol(source) if isinstance(source, Study) else _run_protocol(source)
    )
    if race is None and not settings.get("backends"):
        raise InputError(
            f"name your servers with --race or --backend NAME=URL, for {', '.join(levels)}"
        )
    given = read_race(race, settings, protocol)
    keep_levels = "concurrency" in given.stated
    given = given._replace(race=_match_backends(given.race, levels, keep_levels=keep_levels))
    options = RunOptions(output=run_folder(output, resume), resume=resume, quiet=quiet)
    # Labels can only be compared on a run's own items, asked as it asked them.
    panel = source.panel if isinstance(source, StoredRun) else None
    classifying = panel or "panel" in protocol
    if panel:
        unused = ["prompt_tokens", "panel", "variants"]
    else:
        unused = ["prompt_tokens"] if classifying else ["panel", "variants"]
    refuse_unused(settings, unused, f"a reproduction of {source.name}")
    if panel and "panel" in given.stated and not quiet:
        tell("Warning: the original's own panel is raced, and not the race file's")
    rerun = measure(
        plan_classification(given, source if isinstance(source, StoredRun) else None)
        if classifying
        else plan_decode(given),
        options,
    )
    return _result(
        reproduction_of(source, stored_run(rerun), tolerance=tolerance, same_hardware=same_hardware)
    )


def _result(found: Reproduction) -> Result:
    return Result("reproduction", found, reproduction_document, EXIT_CODES[found.verdict])


def _study_protocol(study: Study) -> tuple[dict[str, Any], dict[str, set[int]]]:
    """Return a study's protocol, and each backend's concurrency levels."""
    levels: dict[str, set[int]] = {}
    for row in study.rerun_rows:
        levels.setdefault(row.backend, set()).add(row.concurrency)
    return study.protocol(), levels


def _run_protocol(run: StoredRun) -> tuple[dict[str, Any], dict[str, set[int]]]:
    """Return a run's protocol, and each backend's measured concurrency levels."""
    require_a_race(run)
    if run.manifest.race.rate:
        raise InputError(
            f"{run.folder} is live traffic, which has no speed-up to reproduce: `run` its rates "
            "again, and `gate` the labels"
        )
    protocol = {key: getattr(run.manifest.race, key) for key in PROTOCOL_KEYS if key != "panel"}
    levels: dict[str, set[int]] = {name: set() for name in run.manifest.backends}
    for finished_pass in run.passes:
        levels[finished_pass.start.condition.backend].add(finished_pass.start.condition.concurrency)
    if not run.passes:
        raise InputError(f"{run.folder} has no finished pass to reproduce")
    return protocol, {name: measured for name, measured in levels.items() if measured}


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
