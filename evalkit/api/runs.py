"""Opening, reporting on and gating stored runs. None of it needs a server."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from evalkit import files
from evalkit.analysis.decision import Analysis, Decision, LimitOptions, Limits
from evalkit.api.results import Report, Result
from evalkit.data.panel import ORIGIN_FILE, read_panel
from evalkit.errors import InputError
from evalkit.files import StrPath, shipped_panels, shipped_studies
from evalkit.store.manifest import MANIFEST_FILE
from evalkit.store.reader import StoredRun, read_run
from evalkit.store.study import STUDY_FILE, Study, read_study
from evalkit.verbs.decode.result import analyse_any
from evalkit.verbs.gate.history import history_of, in_order_of_time
from evalkit.verbs.gate.report import gate_document, gate_json
from evalkit.verbs.gate.result import Rules
from evalkit.verbs.gate.steps import Baseline, gate_on_references
from evalkit.verbs.race.rows import render_responses, response_rows
from evalkit.verbs.reproduce.claims import analyse_study
from evalkit.verbs.reproduce.counts import analyse_counts
from evalkit.verbs.tune.result import Tuning, analyse_tune

if TYPE_CHECKING:
    import pandas as pd

EXIT_CODES = {"pass": 0, "reproduced": 0, "fail": 1, "not_reproduced": 1, "inconclusive": 3}


class Run:
    """The stored record of a race. It can be used wherever a run's path can."""

    def __init__(self, stored: StoredRun) -> None:
        self._stored = stored

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._stored.folder

    @cached_property
    def conditions(self) -> "pd.DataFrame":
        """One row for each condition."""
        return self.report().conditions

    @cached_property
    def labels(self) -> "pd.DataFrame":
        """Precision and recall: one row for each condition, field and label."""
        return self.report().labels

    @cached_property
    def responses(self) -> "pd.DataFrame":
        """One row for each scored answer to an item, with the item's text."""
        import pandas as pd

        return pd.DataFrame(response_rows([self._stored]))

    def report(self, **limits: Unpack[LimitOptions]) -> Report:
        """The same as `make_report(run, **limits)`."""
        return make_report(self, **limits)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<evalkit run {str(self.path)!r}: {len(self._stored.passes)} passes>"


def load_run(path: StrPath) -> Run:
    """Open a run's folder, and verify its digests."""
    return Run(stored_run(path))


def stored_run(source: StrPath) -> StoredRun:
    """Return the stored run behind a `Run` or a path."""
    if isinstance(source, Run):
        return source._stored
    return read_run(Path(source).expanduser())


def run_or_study(source: StrPath) -> StoredRun | Study:
    """Open a path or a shipped name as a run or as a study, whichever it is."""
    path = Path(source).expanduser()
    if (path / MANIFEST_FILE).exists():
        return stored_run(source)
    if (path / STUDY_FILE).exists() or os.fspath(source) in shipped_studies():
        return read_study(os.fspath(source))
    cause = f"has no {MANIFEST_FILE} or {STUDY_FILE}" if path.exists() else "does not exist"
    raise InputError(
        f"{path} is not a run or a study: it {cause}. "
        f"The shipped studies are {', '.join(shipped_studies())}"
    )


def make_report(
    source: StrPath,
    /,
    *more: StrPath,
    history: bool = False,
    with_text: bool = False,
    **limits: Unpack[LimitOptions],
) -> Report:
    """Analyse a study, a run, or several runs of one panel.

    The limits are the options of `evalkit report`: queue, max_p95, min_valid, min_agreement,
    max_gpu_gib, tolerance and min_accuracy.

    With `history`, the runs are put in order of time, and each is gated against the first, which
    may be a tune. The only limit is then the tolerance.
    The rows of a queue are private, and a report quotes them only `with_text`.
    """
    paths = [os.fspath(path) for path in (source, *more)]
    command = ["report", *paths, *_flags(limits, history=history)]
    if history:
        if any(value is not None for key, value in limits.items() if key != "tolerance"):
            raise InputError("a history chooses no setup, so its only limit is --tolerance")
        ordered = in_order_of_time([_opened(path, with_text) for path in (source, *more)])
        rules = _gate_rules(ordered[0], tolerance=limits.get("tolerance"))
        return Report(history_of(ordered, rules), command)
    sources = [run_or_study(path) for path in (source, *more)]
    if isinstance(sources[0], Study) and not more:
        if sources[0].counts:
            return Report(analyse_counts(sources[0]))
        return Report(analyse_study(sources[0], _parse_limits(limits)))
    runs = [replace(run, shows_text=with_text) for run in sources if isinstance(run, StoredRun)]
    if len(runs) < len(sources):
        raise InputError("a study is reported alone; `evalkit reproduce` compares one with a run")
    return Report(analyse(runs, limits), command)


def _opened(source: StrPath, with_text: bool) -> StoredRun:
    return replace(stored_run(source), shows_text=with_text)


def _flags(options: Mapping[str, object], **more: object) -> Iterator[object]:
    """Yield the options that are set, as the command line takes them."""
    for key, value in {**options, **more}.items():
        if value is not None and value is not False:
            yield "--" + key.replace("_", "-")
            if value is not True:
                yield value


def analyse(runs: Sequence[StoredRun], limits: LimitOptions) -> Analysis | Tuning:
    """Analyse races of one panel under the limits, or one tune."""
    checked = _parse_limits(limits)
    if len(runs) > 1 or not runs[0].manifest.tune:
        return analyse_any(runs, checked)
    if any(value is not None for value in limits.values()):
        raise InputError("a tune's limits are fixed before it runs, so it takes none now")
    return analyse_tune(runs[0])


def decision_of(run: StoredRun, limits: LimitOptions) -> Decision:
    """Return the setup that a run chooses under the limits. Raises InputError if there is none."""
    if run.panel is None:
        raise InputError(f"{run.folder} is a decode run, which chooses no setup to label with")
    if decision := analyse([run], limits).decision:
        return decision
    raise InputError(f"{run.folder} recommends nothing: `evalkit report` says why")


def _parse_limits(limits: LimitOptions) -> Limits:
    given = {key: value for key, value in limits.items() if value is not None}
    return files.parse_strict(given, Limits, "the limits")


def list_responses(sources: Iterable[StrPath], format: str) -> str:
    """Render every scored answer of some runs in the given format."""
    return render_responses(response_rows([stored_run(source) for source in sources]), format)


def gate(
    baseline: StrPath,
    candidate: StrPath,
    *,
    tolerance: float | None = None,
    exact: bool = False,
    max_slowdown: float | None = None,
    backends: Sequence[str] = (),
    with_text: bool = False,
) -> Result:
    """Test whether the candidate run changed the baseline run's labels, validity or speed.

    The baseline is a run, a tune, or a panel, whose reference labels then stand for its answers.
    The verdict is `pass`, `fail` or `inconclusive`. Unless it is given, the tolerance is a tune's
    own, or else 0.05.
    `backends` names those of the baseline to compare, where not all are wanted.
    The rows of a queue are private, and it quotes them only `with_text`.
    """
    if exact and tolerance is not None:
        raise InputError("give a tolerance or ask for exact labels, not both")
    given = {"tolerance": tolerance, "exact": exact, "max_slowdown": max_slowdown}
    only = [backends] if isinstance(backends, str) else backends
    path = Path(baseline).expanduser()
    if (path / ORIGIN_FILE).exists() or (
        os.fspath(baseline) in shipped_panels() and not path.exists()
    ):
        panel = read_panel(os.fspath(baseline))
        rules = _gate_rules(None, **given)
        result = gate_on_references(panel, _opened(candidate, with_text), rules, only)
    else:
        before = stored_run(baseline)
        rules = _gate_rules(before, **given)
        result = Baseline(before, only).gate(_opened(candidate, with_text), rules)
    command = ["gate", os.fspath(baseline), os.fspath(candidate), *_flags(given)]
    command += [f"--backend={name}" for name in only]
    return Result("gate", result, gate_document, gate_json, EXIT_CODES[result.verdict], command)


def _gate_rules(baseline: StoredRun | None, **options: float | None) -> Rules:
    """Return a gate's limits: those that are given, and otherwise a tune's own tolerance."""
    given = {key: value for key, value in options.items() if value is not None}
    if baseline and baseline.manifest.tuned_tolerance is not None:
        given.setdefault("tolerance", baseline.manifest.tuned_tolerance)
    return files.parse(given, Rules, "the gate's limits")
