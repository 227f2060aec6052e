"""Labelling a whole queue."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from evalkit.api.racing import RaceSettings, refuse_unused
from evalkit.errors import InputError
from evalkit.files import StrPath
from evalkit.labelling.choice import Choice, as_advised, as_given
from evalkit.labelling.job import label_queue
from evalkit.measure.race_input import read_race
from evalkit.measure.start import RunOptions
from evalkit.panel.queue import QueueSource

if TYPE_CHECKING:
    from evalkit.api.results import Result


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
    **settings: Unpack[RaceSettings],
) -> "Result":
    """Label every row of `source`, which is any source of `freeze`, into the file `output`.

    `use` is a race or a tune, whose recommended setup is sent; without it, a `panel` gives the
    task. Servers come from `race` or from the settings, never from the run.
    """
    unused = ["prompt_tokens", "repeats", "warmup", "method", "auto_seconds", "seed"]
    refuse_unused(settings, unused, "labelling")
    choice = as_given(read_race(race, settings)) if use is None else _advised(use, race, settings)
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


def _advised(use: StrPath, race: StrPath | None, settings: RaceSettings) -> Choice:
    from evalkit.analysis.advice import advice_of
    from evalkit.api.runs import stored_run

    refuse_unused(settings, ["panel", "variants"], "--use, which brings the run's own task,")
    run = stored_run(use)
    advice = advice_of(run)
    if race is None and not settings.get("backends"):
        raise InputError(
            f"the run chose {advice.condition.backend}, but no server is ever taken from a run: "
            "give its race file, or --backend NAME=URL"
        )
    return as_advised(
        read_race(race, settings), run, advice, own_load=bool(settings.get("concurrency"))
    )
