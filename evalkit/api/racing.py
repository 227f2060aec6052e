"""`check`, `run`, `decode` and `reproduce`. Analysis is imported only after measuring."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from evalkit import files
from evalkit.errors import EvalkitError, InputError
from evalkit.files import StrPath
from evalkit.store.reader import StoredRun
from evalkit.store.study import RACE_FILE, Study, read_study
from evalkit.text import unique_name
from evalkit.verbs.decode.steps import plan_decode
from evalkit.verbs.race.plan import Plan, plan_classification
from evalkit.verbs.race.race_file import read_race, refuse_unused
from evalkit.verbs.race.recorded import AnswerSources
from evalkit.verbs.race.steps import RunOptions, check_race, nothing_measured, run_race

if TYPE_CHECKING:
    from evalkit.api.results import Result
    from evalkit.api.runs import Run


class RaceSettings(TypedDict, total=False):
    """The keys of a race file. `model` and `api_key_env` apply to every backend, or by name."""

    panel: StrPath | None
    prompt_tokens: int | Sequence[int] | None
    backends: str | Sequence[str] | Mapping[str, str | Sequence[str] | Mapping[str, Any]] | None
    variants: Sequence[str] | Mapping[str, StrPath | Mapping[str, Any]] | None
    model: str | Mapping[Any, str] | None
    api_key_env: str | Mapping[Any, str] | None
    price: str | Sequence[float] | Mapping[Any, str | Sequence[float]] | None
    concurrency: int | Sequence[int] | Literal["auto"] | None
    rate: float | Sequence[float] | Literal["auto"] | None
    deadline: float | None
    on_time: float | None
    repeats: int | None
    warmup: int | None
    method: Literal["steady", "batch"] | None
    cache: Literal["shared", "off"] | None
    timeout: float | None
    max_reply_mib: float | None
    auto_seconds: float | None
    seed: int | None
    max_tokens: int | None
    context: int | None


def check(
    race: StrPath | None = None, *, quiet: bool = False, **settings: Unpack[RaceSettings]
) -> "Result":
    """Try each backend with a few requests, and estimate the race's duration and cost."""
    from evalkit.api.results import Result
    from evalkit.verbs.race.check import check_document, check_json, check_result_of

    given = read_race(race, settings, arrivals=True)
    if given.race.panel is None and given.race.prompt_tokens:
        plan = plan_decode(read_race(race, settings))
    else:
        plan = plan_classification(given)
    manifest, estimate, spent = check_race(plan, quiet=quiet)
    seconds, costs = (estimate.seconds, estimate.costs) if estimate else (None, {})
    warnings = plan.panel.warnings if plan.panel else []
    result = check_result_of(manifest, seconds, costs, warnings, spent)
    usable = any(backend.usable for backend in result.backends)
    return Result("check", result, check_document, check_json, 0 if usable else 4)


def run(
    race: StrPath | None = None,
    *,
    use: StrPath | None = None,
    output: StrPath | None = None,
    resume: bool = False,
    preflight: bool = True,
    answers: AnswerSources | None = None,
    prompt: str | Sequence[str] = (),
    confidence: bool = False,
    max_cost: float | None = None,
    workers: int | None = None,
    ray: str | None = None,
    quiet: bool = False,
    **settings: Unpack[RaceSettings],
) -> "Run":
    """Race backends on a panel, from a race file, from settings, or from both.

    Settings are the keys of a race file, and override it. It works inside a running event loop.
    `use` names a tune or a race. Only the setup that it chose is then raced, on the rows that
    confirmed it or on `panel`, for `gate` to compare.
    `answers` has, by name, a file, "FILE:COLUMN", a DataFrame or a (DataFrame, column) pair with
    answers that were made elsewhere. They are scored as backends, and the first is the baseline.
    Each `prompt` is raced as a variant, in place of the instruction that opens the panel's rubric.
    With `confidence`, each variant is raced both with a confidence for each label and without.
    It stops before it could cost over `max_cost`, and can be resumed with a higher one.
    """
    refuse_unused(settings, ["prompt_tokens"], "a race on a panel")
    if hasattr(answers, "columns"):
        raise InputError('give a frame of answers a name, as in answers={"mine": frame}')
    if use is None:
        given = read_race(race, settings, arrivals=True, needs_a_backend=not answers)
        variants = dict(given.race.variants)
        for text in [prompt] if isinstance(prompt, str) else prompt or ():
            variants[unique_name("prompt", set(variants))] = {"prompt": text}
        given = given.with_race(variants=variants)
        plan = plan_classification(given._replace(measures_confidence=confidence))
        plan = plan.with_answers(answers)
    else:
        refuse_unused(
            {**settings, "confidence": confidence, "prompt": prompt, "answers": answers},
            ["variants", "confidence", "prompt", "answers"],
            "--use, which brings the run's own task,",
        )
        plan = _plan_chosen_setup(use, race, settings, quiet=quiet)
    options = RunOptions(
        output=run_folder(output, resume),
        resume=resume,
        preflight=preflight,
        workers=workers,
        ray=ray,
        max_cost=max_cost,
        quiet=quiet,
    )
    return measure(plan, options)


def _plan_chosen_setup(
    use: StrPath, race: StrPath | None, settings: Mapping[str, Any], *, quiet: bool
) -> Plan:
    """Plan a race of the condition that a stored run chose, or of the only one that it has."""
    from evalkit.api.runs import decision_of, stored_run
    from evalkit.verbs.reproduce.steps import plan_rerun

    stored = stored_run(use)
    if stored.panel and len(stored.manifest.conditions) == 1 and not stored.manifest.tune:
        chosen = stored.manifest.conditions[0]
    else:
        chosen = decision_of(stored, {}).condition
    return plan_rerun(stored, chosen, race, settings, quiet=quiet)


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
    refuse_unused(
        settings,
        ["panel", "variants", "max_tokens", "context"],
        "decode, which makes its own prompts,",
    )
    given = read_race(race, settings)
    folder = run_folder(output, resume)
    options = RunOptions(
        output=folder, resume=resume, preflight=preflight, workers=workers, ray=ray, quiet=quiet
    )
    return measure(plan_decode(given), options)


def reproduce(
    original: StrPath,
    *,
    race: StrPath | None = None,
    data: StrPath | None = None,
    output: StrPath | None = None,
    resume: bool = False,
    tolerance: float = 0.15,
    same_hardware: bool = False,
    quiet: bool = False,
    **settings: Unpack[RaceSettings],
) -> "Result":
    """Rerun a study's or a run's protocol on your backends, named as in the original.

    Of a tune, it races the winner against the baseline again, on the rows that confirmed it.
    For a study that published each answer, `data` is the folder with its items and answers. Its
    table is checked against those, and then against your backends, if you give any.
    The verdict is `reproduced`, `not_reproduced` or `inconclusive`. `tolerance` is how far a
    speed-up may be from the original's.
    """
    from evalkit.api.results import Result
    from evalkit.api.runs import EXIT_CODES, run_or_study, stored_run
    from evalkit.verbs.reproduce.report import reproduction_document, reproduction_json
    from evalkit.verbs.reproduce.result import (
        check_published_answers,
        confirmation_of,
        reproduction_of,
    )
    from evalkit.verbs.reproduce.steps import (
        plan_confirmation,
        plan_on_published_answers,
        plan_reproduction,
    )

    if not 0 < tolerance < 1:
        raise InputError("the tolerance is a share between 0 and 1, such as 0.15")
    source = run_or_study(original)
    options = RunOptions(output=run_folder(output, resume), resume=resume, quiet=quiet)
    judging: dict[str, Any] = {"tolerance": tolerance, "same_hardware": same_hardware}
    if isinstance(source, Study) and source.description.kind == "answers":
        with plan_on_published_answers(source, data, race, settings) as plan:
            found = check_published_answers(source, stored_run(measure(plan, options)))
    elif data is not None:
        raise InputError("--data is for a study that published its items and answers")
    elif isinstance(source, StoredRun) and source.manifest.tune:
        unused = ["prompt_tokens", "panel", "variants", "concurrency"]
        refuse_unused(settings, unused, "a reproduction of a tune")
        plan, pair = plan_confirmation(source, race, settings)
        found = confirmation_of(source, stored_run(measure(plan, options)), pair, **judging)
    else:
        if isinstance(source, StoredRun):
            source = source.without_recordings()
        rerun = measure(plan_reproduction(source, race, settings, quiet=quiet), options)
        found = reproduction_of(source, stored_run(rerun), **judging)
    return Result(
        "reproduction", found, reproduction_document, reproduction_json, EXIT_CODES[found.verdict]
    )


class NothingMeasured(EvalkitError):
    """The run is stored, with its causes, but holds no measurement."""

    def __init__(self, message: str, run: "Run") -> None:
        super().__init__(message)
        self.run = run


def measure(plan: Plan, options: RunOptions) -> "Run":
    """Run a plan, and return the stored run. Raises NothingMeasured if no request connected."""
    run_race(plan, options)
    folder = options.output
    from evalkit.api.runs import Run, stored_run

    stored = stored_run(folder)
    live = stored.without_recordings().passes
    responses = (response for finished in live for response in finished.scored)
    if stored.manifest.backends and all(response.failure == "connection" for response in responses):
        raise NothingMeasured(f"{nothing_measured(stored.manifest)}; see {folder}", Run(stored))
    return Run(stored)


def run_folder(output: StrPath | None, resume: bool) -> Path:
    """Return the run's folder: `output`, or else a new one named after the current time."""
    if output is not None:
        return Path(output).expanduser()
    if resume:
        raise InputError("name the run to resume with -o")
    stem = f"runs/{datetime.now():%Y%m%d-%H%M%S}"
    names = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def write_race_file(folder: files.StrPath, study: str | None) -> Path:
    """Copy the starter race file, or a study's, into a folder, and return its path."""
    source = read_study(study).folder if study else Path(__file__).parent
    content = files.read_text(source / RACE_FILE)
    path = Path(folder) / RACE_FILE
    if path.exists():
        raise InputError(f"{path} already exists, and is left as it is")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    return path
