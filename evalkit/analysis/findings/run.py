"""Findings about what was and was not measured."""

from collections.abc import Iterator

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.manifest import StoredFinding


class Simulated(Finding, frozen=True, kw_only=True):
    """Some backends are simulators, so their figures describe no real server."""

    code: str = "simulated"
    backends: list[str]


class Reported(Finding, frozen=True, kw_only=True):
    """A problem that the run recorded outside its passes."""

    problem: StoredFinding


class Skipped(Finding, frozen=True, kw_only=True):
    """A variant was not measured, for the given reason."""

    code: str = "variant_skipped"
    variant: str
    reason: str


class PassesMissing(Finding, frozen=True, kw_only=True):
    """Some of a backend's planned passes did not finish."""

    code: str = "incomplete_run"
    finished: int
    planned: int


class NeverChecked(Finding, frozen=True, kw_only=True):
    """The run ended before the backend's preflight did."""

    code: str = "incomplete_run"


def reported(backend: str, problems: list[StoredFinding]) -> list[Finding]:
    """Convert the problems that a run recorded for a backend to findings."""
    return [Reported(code=problem.code, backend=backend, problem=problem) for problem in problems]


def unfinished(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if a backend lacks planned passes, or was never checked."""
    repeats = backend.run.manifest.race.repeats
    if short := [c for c in backend.planned if backend.finished(c) < repeats]:
        yield PassesMissing(
            backend=backend.name,
            conditions=short,
            finished=sum(map(backend.finished, backend.planned)),
            planned=len(backend.planned) * repeats,
        )
    elif not backend.facts.ready and not backend.facts.problems:
        yield NeverChecked(backend=backend.name)
