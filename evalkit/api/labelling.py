"""Labelling a whole queue."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from evalkit.api.racing import RaceSettings, refuse_unused
from evalkit.data.queue import QueueSource
from evalkit.errors import InputError
from evalkit.files import StrPath
from evalkit.workflows.label.job import label_queue
from evalkit.workflows.label.setup import JobSetup, as_decided, as_given
from evalkit.workflows.plan.race_input import read_race
from evalkit.workflows.race.start import RunOptions

if TYPE_CHECKING:
    from evalkit.api.results import Result
    from evalkit.api.runs import LimitOptions


def label(
    source: object,
    race: StrPath | None = None,
    *,
    output: StrPath,
    use: StrPath | None = None,
    text: str | int | Sequence[str | int] | None = None,
    header: bool = True,
    encoding: str | None = None,
    sheet: str | int | None = None,
    split: str | None = None,
    resume: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    quiet: bool = False,
    limits: "LimitOptions | None" = None,
    **settings: Unpack[RaceSettings],
) -> "Result":
    """Label every row of `source`, which is any source of `freeze`, into the file `output`.

    `use` is a race or a tune, whose recommended setup is sent; without it, a `panel` gives the
    task. Servers come from `race` or from the settings, never from the run. `limits` are those
    of `make_report`, under which a race's recommendation is made.
    """
    unused = ["prompt_tokens", "repeats", "warmup", "method", "auto_seconds", "seed"]
    refuse_unused(settings, unused, "labelling")
    if use is not None:
        choice = _decided(use, limits or {}, race, settings)
    elif any(value is not None for value in (limits or {}).values()):
        raise InputError("limits choose among the setups of a race, so they need --use RUN")
    else:
        choice = as_given(read_race(race, settings))
    queue = QueueSource(
        source=source, text=text, header=header, encoding=encoding, sheet=sheet, split=split
    )
    options = RunOptions(
        output=Path(output).expanduser(), resume=resume, workers=workers, ray=ray, quiet=quiet
    )
    labelled = label_queue(choice, queue, options)
    from evalkit.api.results import Result
    from evalkit.report.labelling import labelling_document

    return Result("labelling", labelled, labelling_document, 0 if labelled.valid else 4)


def _decided(
    use: StrPath, limits: "LimitOptions", race: StrPath | None, settings: RaceSettings
) -> JobSetup:
    from evalkit.api.runs import analyse, stored_run

    refuse_unused(settings, ["panel", "variants"], "--use, which brings the run's own task,")
    run = stored_run(use)
    if run.panel is None:
        raise InputError(f"{run.folder} is a decode run, which has no task to label with")
    if (decision := analyse([run], limits).decision) is None:
        raise InputError(f"{run.folder} recommends nothing: `evalkit report` says why")
    if race is None and not settings.get("backends"):
        raise InputError(
            f"the run chose {decision.condition.backend}, but no server is ever taken from a run: "
            "give its race file, or --backend NAME=URL"
        )
    return as_decided(
        read_race(race, settings), run, decision, is_load_given=bool(settings.get("concurrency"))
    )
