"""Finding the fastest way to label a queue that keeps its labels."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

from evalkit import clock, files
from evalkit.api.queues import given_panel, queue_of, require_the_same_requests
from evalkit.api.racing import RaceSettings, refuse_unused, run_folder
from evalkit.data.label_list import Labels
from evalkit.data.queue import QueueSource
from evalkit.errors import InputError
from evalkit.files import StrPath
from evalkit.store.migrations import holds_its_queue_as_a_panel
from evalkit.store.tuning import QueueFacts, TuneFacts, TuneGoal
from evalkit.text import one_line
from evalkit.workflows.plan.plan import panel_of
from evalkit.workflows.plan.race_input import read_race
from evalkit.workflows.race.start import RunOptions, nothing_measured
from evalkit.workflows.tune.rows import draw_rows
from evalkit.workflows.tune.start import run_tune

if TYPE_CHECKING:
    from evalkit.api.results import Report

_PART = r"\s*(\d+(?:\.\d+)?)\s*(h|m|s)(?:ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?\s*"
_LONGEST_S = 7 * 86_400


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
    budget_s = _seconds(budget)
    aim = files.parse(
        {"keep": keep, "tolerance": tolerance, "max_p95": max_p95}, TuneGoal, "the tune's limits"
    )
    refuse_unused(settings, ["prompt_tokens", "repeats", "auto_seconds"], "a tune")
    if settings.get("method") == "batch":
        raise InputError("a tune measures the rate of a long queue, so its method is steady")
    given = read_race(race, settings, {"concurrency": "auto", "warmup": 1})
    reading = {"text": text, "header": header, "encoding": encoding, "sheet": sheet, "split": split}
    queue = queue_of(rows, **reading)
    has_labels = (labels, prompt) != (None, None)
    if has_labels and (rows is None or settings.get("panel")):
        raise InputError("--labels and --prompt take the place of --panel, and need --rows FILE")
    own = (
        given_panel(queue, labels, prompt, quiet=quiet)
        if has_labels or not given.race.panel
        else None
    )
    panel = own or panel_of(given.race)
    require_the_same_requests(queue, panel)
    if keep == "accuracy" and (rows is not None or not panel.references):
        raise InputError(
            "--keep accuracy needs reference labels: give a labelled panel, and no --rows"
        )
    options = RunOptions(
        output=run_folder(output, resume), resume=resume, max_cost=max_cost, quiet=quiet
    )
    is_apart = rows is not None and not (resume and holds_its_queue_as_a_panel(options.output))
    drawn = draw_rows(panel, None if rows is None else queue, given.race.seed, is_apart)
    facts = TuneFacts(
        aim=aim,
        search_rows=drawn.for_the_search,
        drawn_rows=len(drawn.items),
        long_rows=drawn.long,
        queue_rows=drawn.sendable,
        queue=_as_stored(queue, one_line(drawn.queue.table.name) if drawn.queue else None),
        queue_digest=drawn.queue.digest if drawn.queue and is_apart else None,
        race_file=None if race is None or settings.get("backends") else _publishable(race),
        budget_s=budget_s,
    )
    run_tune(given, panel, drawn, options, facts, began)

    from evalkit.api.runs import Run, stored_run

    stored = stored_run(options.output)
    first = next(iter(stored.manifest.backends.values()))
    if first.problems and not first.ready:
        raise nothing_measured(stored.manifest)
    return Run(stored).report()


def _publishable(path: StrPath) -> str:
    """Return the path relative to the working folder, or only its name, as runs get published."""
    whole = Path(path).expanduser().absolute()
    is_below = whole.is_relative_to(Path.cwd()) and ".." not in whole.parts
    return str(whole.relative_to(Path.cwd())) if is_below else whole.name


def _as_stored(queue: QueueSource, name: str | None) -> QueueFacts:
    """Return how the queue was read, for the `label` command that the report gives."""
    source = queue.source
    return QueueFacts(
        name=name,
        path=_publishable(source) if isinstance(source, str | os.PathLike) else None,
        text=queue.columns,
        header=queue.header,
        encoding=queue.encoding,
        sheet=None if queue.sheet is None else str(queue.sheet),
        split=queue.split,
    )


def _seconds(budget: float | str) -> float:
    text = str(budget).strip().lower()
    if isinstance(budget, str) and re.fullmatch(r"[$€£]?\s*[\d.]+\s*[$€£]?", text):
        amount = text.strip("$€£ ")
        raise InputError(
            f"--budget is a time, and needs a unit, as in --budget {amount}m; for money, give "
            f"--max-cost {amount}"
        )
    text += "" if isinstance(budget, str) else "s"
    parts = re.findall(_PART, text) if re.fullmatch(f"({_PART})+", text) else []
    seconds = sum(float(number) * {"h": 3600, "m": 60, "s": 1}[unit] for number, unit in parts)
    if not 0 < seconds <= _LONGEST_S:
        raise InputError(f"write the budget like 45m, 2h or 1h30m, up to a week; not {budget!r}")
    return seconds
