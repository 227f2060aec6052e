"""The verbs that send requests. Analysis loads after measuring, to keep the client small."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from evalkit.errors import EvalkitError, InputError
from evalkit.measure.plan import Plan, make_plan
from evalkit.measure.runner import Runner, nothing_measured

if TYPE_CHECKING:
    from evalkit.api.results import Result
    from evalkit.api.runs import Run

StrPath = str | os.PathLike[str]


class RaceSettings(TypedDict, total=False):
    """The keys of a race file. `model` and `api_key_env` apply to every backend, or by name."""

    panel: StrPath | None
    prompt_tokens: int | Sequence[int] | None
    backends: Mapping[str, str | Sequence[str] | Mapping[str, Any]] | None
    model: str | Mapping[Any, str] | None
    api_key_env: str | Mapping[Any, str] | None
    concurrency: int | Sequence[int] | Literal["auto"] | None
    repeats: int | None
    warmup: int | None
    method: Literal["steady", "batch"] | None
    cache: Literal["shared", "off"] | None
    timeout: float | None
    max_reply_mib: float | None
    auto_seconds: float | None
    seed: int | None


def check(
    race: StrPath | None = None, *, quiet: bool = False, **settings: Unpack[RaceSettings]
) -> "Result":
    """Try each backend with a few requests, and estimate how long the race would take."""
    from evalkit.analysis.readiness import readiness_of
    from evalkit.api.results import Result
    from evalkit.report.verdicts import readiness_document

    plan = make_plan(race, settings)
    runner = Runner(
        plan, decode=plan.race.panel is None and bool(plan.race.prompt_tokens), quiet=quiet
    )
    estimate = runner.check()
    result = readiness_of(runner.manifest, estimate, runner.warnings)
    usable = any(backend.usable for backend in result.backends)
    return Result("check", result, readiness_document, 0 if usable else 4)


def run(
    race: StrPath | None = None,
    *,
    output: StrPath | None = None,
    resume: bool = False,
    preflight: bool = True,
    workers: int | None = None,
    ray: str | None = None,
    quiet: bool = False,
    **settings: Unpack[RaceSettings],
) -> "Run":
    """Race backends on a panel, from a race file, from settings, or from both.

    Settings are the keys of a race file, and override it. It works inside a running event loop.
    """
    plan = make_plan(race, settings)
    return measure(plan, False, output, quiet, resume, preflight, workers, ray)


def decode(
    race: StrPath | None = None,
    *,
    output: StrPath | None = None,
    resume: bool = False,
    preflight: bool = True,
    workers: int | None = None,
    ray: str | None = None,
    quiet: bool = False,
    **settings: Unpack[RaceSettings],
) -> "Run":
    """Measure token speed on seeded prompts of the lengths in `prompt_tokens`."""
    if settings.get("method") == "steady" or settings.get("cache") == "off":
        raise InputError("decode's protocol fixes the method (batch) and the cache (shared)")
    plan = make_plan(race, settings)
    return measure(plan, True, output, quiet, resume, preflight, workers, ray)


class NothingMeasured(EvalkitError):
    """The run is stored, with its causes, but holds no measurement."""

    def __init__(self, message: str, run: "Run") -> None:
        super().__init__(message)
        self.run = run


def measure(
    plan: Plan,
    decoding: bool,
    output: StrPath | None,
    quiet: bool,
    resume: bool = False,
    preflight: bool = True,
    workers: int | None = None,
    ray: str | None = None,
) -> "Run":
    folder = _folder(output, resume)
    runner = Runner(plan, decode=decoding, quiet=quiet)
    runner.run(folder, resume=resume, preflight=preflight, workers=workers, ray=ray)
    from evalkit.api.runs import Run, stored_run

    stored = stored_run(folder)
    responses = (response for one in stored.passes for response in one.responses)
    if all(response.failure == "connection" for response in responses):
        raise NothingMeasured(f"{nothing_measured(stored.manifest)}; see {folder}", Run(stored))
    return Run(stored)


def _folder(output: StrPath | None, resume: bool) -> Path:
    if output is not None:
        return Path(output).expanduser()
    if resume:
        raise InputError("name the run to resume with -o")
    stem = f"runs/{datetime.now():%Y%m%d-%H%M%S}"
    names = (Path(stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(path for path in names if not path.exists())
