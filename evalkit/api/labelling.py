"""Labelling a whole queue."""

import atexit
import shutil
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack
from uuid import uuid4

from evalkit import files
from evalkit.analysis.decide.decision import LimitOptions, Limits
from evalkit.api.queues import given_panel, queue_of, require_the_same_requests, with_tuned_columns
from evalkit.api.racing import RaceSettings, refuse_unused
from evalkit.data.label_list import Labels
from evalkit.errors import InputError
from evalkit.files import StrPath
from evalkit.store.reader import StoredRun
from evalkit.workflows.cascade.plan import plan_cascade, split_backends
from evalkit.workflows.label.job import label_queue
from evalkit.workflows.label.record import JobOptions
from evalkit.workflows.label.setup import CheckPlan, JobSetup, as_decided, as_given, plan_the_check
from evalkit.workflows.plan.chosen import require_servers
from evalkit.workflows.plan.race_input import RaceInput, read_race

if TYPE_CHECKING:
    from evalkit.api.labelled import Labelled


class LabelSettings(RaceSettings, LimitOptions, total=False):
    """The keys of a race file, and the limits of `make_report`."""


def label(
    source: object,
    race: StrPath | None = None,
    *,
    output: StrPath | None = None,
    text: str | int | Sequence[str | int] | None = None,
    labels: Labels | None = None,
    prompt: str | None = None,
    use: StrPath | None = None,
    limit: int | None = None,
    header: bool = True,
    encoding: str | None = None,
    sheet: str | int | None = None,
    split: str | None = None,
    verify: bool = True,
    confidence: bool = False,
    cascade: str | None = None,
    max_cost: float | None = None,
    journal: StrPath | None = None,
    resume: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    quiet: bool = False,
    **settings: Unpack[LabelSettings],
) -> "Labelled":
    """Label every row of `source`: a file, a DataFrame, a Series, a list or a Dataset.

    The task comes from `labels` (a list, a mapping to descriptions, or a file), from a `panel`,
    from the requests of an OpenAI batch file, or from `use`. That is a race or a tune, whose
    setup is first checked on rows of the source unless `verify` is false. If the check fails,
    nothing is labelled, and the result's `exit_code` is 1 or 3. Servers come from `race` or from
    `backends`, never from a run.

    `confidence` adds each label's probability. `cascade` is "student", or the name of a cheaper
    backend, which then labels the rows that it is sure of, within the `tolerance`. The job stops
    before it could cost over `max_cost`, and can be resumed with a higher one.

    Without `output`, no file is left behind, and answers are reused until Python exits.
    `max_cost` then covers every call with the same rows, task and backend.
    """
    given: dict[str, Any] = {key: value for key, value in settings.items() if value is not None}
    limits = {key: given.pop(key) for key in LimitOptions.__annotations__ if key in given}
    own_limits = files.parse(limits, Limits, "the limits")
    unused = ["prompt_tokens", "repeats", "warmup", "method", "auto_seconds", "seed"]
    refuse_unused(given, unused, "labelling")
    reading = {"text": text, "header": header, "encoding": encoding, "sheet": sheet, "split": split}
    queue = queue_of(source, limit=limit, **reading)
    if (use is not None or "panel" in given) and (labels, prompt) != (None, None):
        raise InputError(
            "--use and --panel bring their own task, so they take no --labels or --prompt"
        )
    if use is not None:
        from evalkit.api.runs import stored_run

        refuse_unused(given, ["panel", "variants"], "--use, which brings the run's own task,")
        run = stored_run(use)
        choice, check, first, tolerance = _decided(run, limits, race, given, cascade, verify=verify)
        queue, warnings = with_tuned_columns(queue, run)
        choice = replace(choice, warnings=[*choice.warnings, *warnings])
    elif limits.keys() - {"min_valid", *(["tolerance"] if cascade else [])}:
        raise InputError("limits choose among the setups of a run, so they need --use RUN")
    else:
        race_input, first = split_backends(read_race(race, given), cascade)
        is_given = race_input.race.panel is None or (labels, prompt) != (None, None)
        panel = given_panel(queue, labels, prompt, quiet=quiet) if is_given else None
        choice = as_given(race_input, panel)
        check = CheckPlan("no_run")
        tolerance = own_limits.tolerance
    choice = choice.with_confidence() if confidence else choice
    cascade_plan = None if cascade is None else plan_cascade(choice, first, tolerance)
    assert choice.plan.panel
    require_the_same_requests(queue, choice.plan.panel)
    is_frame = hasattr(queue.source, "iloc")
    if output is None and journal is None:
        journal = _scratch_folder() / f"{threading.get_ident()}.journal"
    options = JobOptions(
        output=_scratch_folder() / f"{uuid4()}.parquet"
        if output is None
        else Path(output).expanduser(),
        is_temporary=output is None,
        answers=[] if is_frame else None,
        journal=None if journal is None else Path(journal).expanduser(),
        min_valid=own_limits.min_valid,
        resume=resume and output is not None,
        max_cost=max_cost,
        workers=workers,
        ray=ray,
        quiet=quiet,
    )
    job = label_queue(choice, check, cascade_plan, queue, options)
    from evalkit.api.labelled import labelled

    return labelled(job, queue.source, options)


@cache
def _scratch_folder() -> Path:
    """Return a private folder that is deleted when Python exits."""
    folder = tempfile.mkdtemp(prefix="evalkit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _decided(
    run: StoredRun,
    limits: Any,
    race: StrPath | None,
    settings: dict[str, Any],
    cascade: str | None,
    *,
    verify: bool,
) -> tuple[JobSetup, CheckPlan, RaceInput | None, float]:
    """Return the setup that a run recommends, its check, any first stage, and the tolerance."""
    from evalkit.api.runs import analyse

    tolerance = limits.get("tolerance")
    if run.panel is None:
        raise InputError(f"{run.folder} is a decode run, which has no task to label with")
    if run.manifest.tune:  # whose choice is fixed, so these two apply to the job alone
        limits = {key: limits[key] for key in limits.keys() - {"min_valid", "tolerance"}}
    if (decision := analyse([run], limits).decision) is None:
        raise InputError(f"{run.folder} recommends nothing: `evalkit report` says why")
    require_servers(decision.condition, race, settings)
    is_load_given = bool(settings.get("concurrency"))
    given, first = split_backends(read_race(race, settings), cascade)
    choice = as_decided(given, run, decision, is_load_given=is_load_given)
    tolerance = decision.limits.tolerance if tolerance is None else tolerance
    return choice, plan_the_check(choice, run, decision, tolerance, verify=verify), first, tolerance
