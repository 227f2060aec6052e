"""`label` and `tune`, which work on a queue."""

import atexit
import io
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack
from uuid import uuid4

from evalkit import clock, files
from evalkit.analysis.decision import LimitOptions, Limits
from evalkit.api.racing import RaceSettings, run_folder
from evalkit.data.labels import Labels
from evalkit.data.queue import (
    Queue,
    QueueSource,
    as_queue_source,
    given_panel,
    require_matching_requests,
)
from evalkit.data.writers.text import AddedColumns
from evalkit.errors import InputError
from evalkit.files import StrPath
from evalkit.store.manifest import QueueFacts, TuneFacts, TuneGoal
from evalkit.store.migrations import is_v2_queue_tune
from evalkit.store.reader import StoredRun
from evalkit.text import one_line
from evalkit.verbs.label.output import JobOptions
from evalkit.verbs.label.result import DryRun, JobResult
from evalkit.verbs.label.setup import (
    CheckPlan,
    JobSetup,
    plan_file_check,
    plan_search,
    setup_from_run,
    setup_from_settings,
    with_tuned_columns,
)
from evalkit.verbs.label.steps import label_queue
from evalkit.verbs.race.plan import panel_of, require_servers
from evalkit.verbs.race.race_file import RaceInput, read_race, refuse_unused
from evalkit.verbs.race.steps import RunOptions, nothing_measured
from evalkit.verbs.tune.steps import run_tune
from evalkit.verbs.tune.trials import draw_rows

if TYPE_CHECKING:
    import pandas as pd

    from evalkit.api.results import Labelled, Report


_DURATION_PART = r"\s*(\d+(?:\.\d+)?)\s*(h|m|s)(?:ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?\s*"
_AUTO: dict[str, Any] = {"concurrency": "auto"}
_MAX_BUDGET_S = 7 * 86_400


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
    dry_run: bool = False,
    batch: bool = False,
    cancel: bool = False,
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

    Without `use`, the concurrency adapts unless it is given. With a `tolerance`, the job also finds
    and uses the fastest way to ask that changes at most that share of the labels.

    `confidence` adds each label's probability. `cascade` is "student", or the name of a cheaper
    backend, which then labels the rows that it is sure of, within the `tolerance`. The job stops
    before it could cost over `max_cost`, and can be resumed with a higher one.

    `dry_run` only estimates the requests, the tokens and the cost. `batch` sends the rows through
    the provider's batch route, and waits. With `cancel`, it cancels the job's open batches.

    Without `output`, no file is left behind, and answers are reused until Python exits.
    `max_cost` then covers every call with the same rows, task and backend.
    """
    given: dict[str, Any] = {key: value for key, value in settings.items() if value is not None}
    limits = {key: given.pop(key) for key in LimitOptions.__annotations__ if key in given}
    own_limits = files.parse(limits, Limits, "the limits")
    unused = ["prompt_tokens", "repeats", "warmup", "method", "auto_seconds", "seed"]
    refuse_unused(given, unused, "labelling")
    if batch:
        searches = use is None and "tolerance" in limits
        others = {"--cascade": cascade, "--tolerance": searches, "--workers": workers, "--ray": ray}
        refuse_unused(others, list(others), "--batch, whose answers may take a day,")
        if output is None and not dry_run:
            raise InputError("a batch may outlast this process, so it needs an output to resume")
    elif cancel:
        raise InputError("--cancel is for the batches of a job: add --batch")
    reading = {"text": text, "header": header, "encoding": encoding, "sheet": sheet, "split": split}
    queue = as_queue_source(source, limit=limit, **reading)
    if (use is not None or "panel" in given) and (labels, prompt) != (None, None):
        raise InputError(
            "--use and --panel bring their own task, so they take no --labels or --prompt"
        )
    if use is not None:
        from evalkit.api.runs import stored_run

        refuse_unused(given, ["panel", "variants"], "--use, which brings the run's own task,")
        run = stored_run(use)
        choice, check, first, tolerance = _setup_chosen_by(
            run, limits, race, given, cascade, verify=verify
        )
        queue, warnings = with_tuned_columns(queue, run)
        choice = replace(choice, warnings=[*choice.warnings, *warnings])
    elif limits.keys() - {"min_valid", "tolerance"}:
        raise InputError("limits choose among the setups of a run, so they need --use RUN")
    else:
        race_input, first = _without_first_stage(read_race(race, given, _AUTO), cascade)
        panel = None
        if race_input.race.panel is None or (labels, prompt) != (None, None):
            panel = given_panel(queue, labels, prompt, quiet=quiet)
        choice = setup_from_settings(race_input, panel)
        check = CheckPlan("no_run")
        tolerance = own_limits.tolerance
        if "tolerance" in limits and cascade is None:
            choice, search = plan_search(choice, tolerance)
            check = CheckPlan("construction", search=search)
    if confidence:
        choice = choice.with_confidence()
    cascade_plan = None
    if cascade is not None:
        from evalkit.verbs.label.cascade.steps import plan_cascade

        cascade_plan = plan_cascade(choice, first, tolerance)
    assert choice.plan.panel
    require_matching_requests(queue, choice.plan.panel)
    if output is None:
        output_path = _scratch_folder() / f"{uuid4()}.parquet"
        if journal is None:
            journal = _scratch_folder() / f"{threading.get_ident()}.journal"
    else:
        output_path = Path(output).expanduser()
    is_frame = hasattr(queue.source, "iloc")
    options = JobOptions(
        output=output_path,
        is_temporary=output is None,
        answers=[] if is_frame else None,
        journal=None if journal is None else Path(journal).expanduser(),
        min_valid=own_limits.min_valid,
        resume=(resume or cancel) and output is not None,
        is_batch=batch,
        cancels=cancel,
        is_dry_run=dry_run,
        max_cost=max_cost,
        workers=workers,
        ray=ray,
        quiet=quiet,
    )
    job = label_queue(choice, check, cascade_plan, queue, options)
    return _job_result(job, queue.source, options)


@cache
def _scratch_folder() -> Path:
    """Return a private folder that is deleted when Python exits."""
    folder = tempfile.mkdtemp(prefix="evalkit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _without_first_stage(
    given: RaceInput, cascade: str | None
) -> tuple[RaceInput, RaceInput | None]:
    """Return the race without a cascade's first stage, and that stage's own race if it has one."""
    if cascade is None:
        return given, None
    from evalkit.verbs.label.cascade.steps import split_backends

    return split_backends(given, cascade)


def _setup_chosen_by(
    run: StoredRun,
    limits: Any,
    race: StrPath | None,
    settings: dict[str, Any],
    cascade: str | None,
    *,
    verify: bool,
) -> tuple[JobSetup, CheckPlan, RaceInput | None, float]:
    """Return the setup that a run recommends, its check, any first stage, and the tolerance."""
    from evalkit.api.runs import decision_of

    tolerance = limits.get("tolerance")
    if run.manifest.tune:  # whose choice is fixed, so these two apply to the job alone
        limits = {key: limits[key] for key in limits.keys() - {"min_valid", "tolerance"}}
    decision = decision_of(run, limits)
    require_servers([decision.condition.backend], race, settings)
    is_load_given = bool(settings.get("concurrency"))
    given, first = _without_first_stage(read_race(race, settings, _AUTO), cascade)
    choice = setup_from_run(given, run, decision, is_load_given=is_load_given)
    if tolerance is None:
        tolerance = decision.limits.tolerance
    return (
        choice,
        plan_file_check(choice, run, decision, tolerance, verify=verify),
        first,
        tolerance,
    )


def tune(
    race: StrPath | None = None,
    *,
    rows: object = None,
    labels: Labels | None = None,
    prompt: str | None = None,
    budget: float | str = "1h",
    max_cost: float | None = None,
    keep: Literal["labels", "accuracy"] = "labels",
    tolerance: float = 0.05,
    max_p95: float | None = None,
    text: str | int | Sequence[str | int] | None = None,
    header: bool = True,
    encoding: str | None = None,
    sheet: str | int | None = None,
    split: str | None = None,
    output: StrPath | None = None,
    resume: bool = False,
    quiet: bool = False,
    **settings: Unpack[RaceSettings],
) -> "Report":
    """Search backends, settings, variants and concurrency, then confirm the winner on fresh rows.

    `rows` is the queue, as any source of `label`, and `labels` take the place of a panel.
    `budget` is seconds, or a text such as "45m", and `max_cost` caps the money.
    The verdict is `confirmed`, `baseline` or `unconfirmed`.
    """
    began = clock.now()
    budget_s = _parse_budget(budget)
    aim = files.parse(
        {"keep": keep, "tolerance": tolerance, "max_p95": max_p95}, TuneGoal, "the tune's limits"
    )
    refuse_unused(settings, ["prompt_tokens", "repeats", "auto_seconds"], "a tune")
    if settings.get("method") == "batch":
        raise InputError("a tune measures the rate of a long queue, so its method is steady")
    given = read_race(race, settings, _AUTO | {"warmup": 1})
    reading = {"text": text, "header": header, "encoding": encoding, "sheet": sheet, "split": split}
    queue = as_queue_source(rows, **reading)
    has_labels = (labels, prompt) != (None, None)
    if has_labels and (rows is None or settings.get("panel")):
        raise InputError("--labels and --prompt take the place of --panel, and need --rows FILE")
    own = None
    if has_labels or not given.race.panel:
        own = given_panel(queue, labels, prompt, quiet=quiet)
    panel = own or panel_of(given.race)
    require_matching_requests(queue, panel)
    if keep == "accuracy" and (rows is not None or not panel.references):
        raise InputError(
            "--keep accuracy needs reference labels: give a labelled panel, and no --rows"
        )
    options = RunOptions(
        output=run_folder(output, resume), resume=resume, max_cost=max_cost, quiet=quiet
    )
    is_apart = rows is not None and not (resume and is_v2_queue_tune(options.output))
    drawn = draw_rows(panel, None if rows is None else queue, given.race.seed, is_apart)
    facts = TuneFacts(
        aim=aim,
        search_rows=drawn.for_the_search,
        drawn_rows=len(drawn.items),
        long_rows=drawn.long,
        queue_rows=drawn.sendable,
        queue=_queue_facts(queue, one_line(drawn.queue.table.name) if drawn.queue else None),
        queue_digest=drawn.queue.digest if drawn.queue and is_apart else None,
        race_file=None if race is None or settings.get("backends") else _publishable_path(race),
        budget_s=budget_s,
    )
    run_tune(given, panel, drawn, options, facts, began)

    from evalkit.api.runs import Run, stored_run

    stored = stored_run(options.output)
    first = next(iter(stored.manifest.backends.values()))
    if first.problems and not first.ready:
        raise nothing_measured(stored.manifest)
    return Run(stored).report()


def _publishable_path(path: StrPath) -> str:
    """Return the path relative to the working folder, or only its name, as runs get published."""
    whole = Path(path).expanduser().absolute()
    if whole.is_relative_to(Path.cwd()) and ".." not in whole.parts:
        return str(whole.relative_to(Path.cwd()))
    return whole.name


def _queue_facts(queue: QueueSource, name: str | None) -> QueueFacts:
    """Return how the queue was read, for the `label` command that the report gives."""
    source = queue.source
    return QueueFacts(
        name=name,
        path=_publishable_path(source) if isinstance(source, str | os.PathLike) else None,
        text=queue.columns,
        header=queue.header,
        encoding=queue.encoding,
        sheet=None if queue.sheet is None else str(queue.sheet),
        split=queue.split,
    )


def _parse_budget(budget: float | str) -> float:
    """Parse a budget, such as "1h30m" or a number of seconds. Raises InputError if it is none."""
    text = str(budget).strip().lower()
    if isinstance(budget, str) and re.fullmatch(r"[$€£]?\s*[\d.]+\s*[$€£]?", text):
        amount = text.strip("$€£ ")
        raise InputError(
            f"--budget is a time, and needs a unit, as in --budget {amount}m; for money, give "
            f"--max-cost {amount}"
        )
    if not isinstance(budget, str):
        text += "s"
    parts = []
    if re.fullmatch(f"({_DURATION_PART})+", text):
        parts = re.findall(_DURATION_PART, text)
    seconds = sum(float(number) * {"h": 3600, "m": 60, "s": 1}[unit] for number, unit in parts)
    if not 0 < seconds <= _MAX_BUDGET_S:
        raise InputError(f"write the budget like 45m, 2h or 1h30m, up to a week; not {budget!r}")
    return seconds


def _job_result(job: JobResult | DryRun, source: Any, options: JobOptions) -> "Labelled":
    """Return a job's result. An output that was only temporary is taken into memory."""
    from evalkit.api.results import Labelled  # after the job, as it loads numpy

    if isinstance(job, DryRun) or job.is_stopped:
        return Labelled(job, None)
    if options.answers is not None:
        frame = source.iloc[: job.rows].copy()
        for name, cells in zip(job.added_columns, zip(*options.answers, strict=True), strict=True):
            frame.insert(frame.shape[1], name, list(cells))
    elif options.is_temporary:
        frame = read_back(options.output)
    else:
        return Labelled(job, partial(read_back, options.output.resolve()))
    if options.is_temporary:
        options.output.unlink()
    return Labelled(job, frame.copy)


def read_back(path: Path, column: str = "outcome") -> "pd.DataFrame":
    """Read an output as evalkit reads any table, so that no text is taken for a number.

    Its header is the row that has `column`.
    """
    from evalkit.data.writers.parquet import ParquetWriter

    if path.suffix.lower() == ".parquet":
        return _as_frame(path)
    queue = Queue(QueueSource(source=path, text=column), ["text"])
    content = io.BytesIO()
    writer = ParquetWriter(queue.table)
    queue.scan(lambda batch: writer.inspect_batch(batch.whole))
    writer.write(content, AddedColumns([], [], ((batch.whole, []) for batch in queue.batches())))
    return _as_frame(content)


def _as_frame(parquet: Path | io.BytesIO) -> "pd.DataFrame":
    """Read Parquet without turning whole numbers into floats where some are missing."""
    import pyarrow.parquet

    frame: pd.DataFrame = pyarrow.parquet.read_table(parquet).to_pandas(integer_object_nulls=True)
    return frame
