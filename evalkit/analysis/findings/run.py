"""Findings about what was and was not measured."""

from collections.abc import Iterator

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.manifest import StoredFinding


class Simulated(Finding, frozen=True, kw_only=True):
    code: str = "simulated"
    backends: list[str]


class Reported(Finding, frozen=True, kw_only=True):
    """What the run itself noted, outside its passes."""

    problem: StoredFinding


class Skipped(Finding, frozen=True, kw_only=True):
    code: str = "variant_skipped"
    variant: str
    reason: str


class PassesMissing(Finding, frozen=True, kw_only=True):
    code: str = "incomplete_run"
    finished: int
    planned: int


class NeverChecked(Finding, frozen=True, kw_only=True):
    code: str = "incomplete_run"


def reported(backend: str, problems: list[StoredFinding]) -> list[Finding]:
    return [Reported(code=one.code, backend=backend, problem=one) for one in problems]


def unfinished(backend: ScoredBackend) -> Iterator[Finding]:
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
