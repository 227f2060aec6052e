"""Rerunning a study, a race or a tune. No command or address is taken from it."""

from collections.abc import Mapping
from typing import Any, Unpack

from evalkit.api.racing import RaceSettings, measure, refuse_unused, run_folder
from evalkit.api.results import Result
from evalkit.api.runs import EXIT_CODES, run_or_study, stored_run
from evalkit.errors import InputError
from evalkit.files import StrPath
from evalkit.stderr import tell
from evalkit.store.reader import StoredRun
from evalkit.store.study import Study
from evalkit.verbs.race.plan import Plan, plan_classification, plan_decode
from evalkit.verbs.race.steps import RunOptions
from evalkit.verbs.reproduce.report import reproduction_document, reproduction_json
from evalkit.verbs.reproduce.result import confirmation_of, reproduction_of
from evalkit.verbs.reproduce.steps import plan_confirmation, race_to_reproduce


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

    Of a tune, it races the winner against the baseline again, on the rows that confirmed it.
    The verdict is `reproduced`, `not_reproduced` or `inconclusive`. `tolerance` is how far a
    speed-up may be from the original's.
    """
    if not 0 < tolerance < 1:
        raise InputError("the tolerance is a share between 0 and 1, such as 0.15")
    source = run_or_study(original)
    options = RunOptions(output=run_folder(output, resume), resume=resume, quiet=quiet)
    judging: dict[str, Any] = {"tolerance": tolerance, "same_hardware": same_hardware}
    if isinstance(source, StoredRun) and source.manifest.tune:
        unused = ["prompt_tokens", "panel", "variants", "concurrency"]
        refuse_unused(settings, unused, "a reproduction of a tune")
        plan, pair = plan_confirmation(source, race, settings)
        found = confirmation_of(source, stored_run(measure(plan, options)), pair, **judging)
    else:
        rerun = measure(_plan(source, race, settings, quiet=quiet), options)
        found = reproduction_of(source, stored_run(rerun), **judging)
    return Result(
        "reproduction", found, reproduction_document, reproduction_json, EXIT_CODES[found.verdict]
    )


def _plan(
    source: Study | StoredRun, race: StrPath | None, settings: Mapping[str, Any], *, quiet: bool
) -> Plan:
    """Plan the rerun of a study or a race."""
    given = race_to_reproduce(source, race, settings)
    # Labels can only be compared on a run's own items, asked as it asked them.
    panel = source.panel if isinstance(source, StoredRun) else None
    classifying = panel or (isinstance(source, Study) and "panel" in source.protocol())
    if panel:
        unused = ["prompt_tokens", "panel", "variants"]
    else:
        unused = ["prompt_tokens"] if classifying else ["panel", "variants"]
    refuse_unused(settings, unused, f"a reproduction of {source.name}")
    if panel and "panel" in given.stated and not quiet:
        tell("Warning: the original's own panel is raced, and not the race file's")
    if not classifying:
        return plan_decode(given)
    return plan_classification(given, source if isinstance(source, StoredRun) else None)
