"""Findings about what was and was not measured."""

from collections.abc import Iterable, Iterator, Mapping

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.manifest import StoredFinding
from evalkit.text import counted, sentence


def skipped(reasons: Mapping[str, str]) -> Iterator[Finding]:
    """Yield a finding for each variant that was measured nowhere."""
    for variant, reason in reasons.items():
        yield Finding("variant_skipped", f"`{variant}` was skipped: {reason}.")


def simulated(backends: Iterable[ScoredBackend]) -> Iterator[Finding]:
    """Yield a finding if any backend is the simulator."""
    if names := ", ".join(backend.name for backend in backends if backend.simulated):
        message = f"No model ran behind {names}: its timings and labels are made up."
        yield Finding("simulated", message)


def reported(backend: str, problems: Iterable[StoredFinding]) -> Iterator[Finding]:
    """Yield a finding for each problem that a run recorded outside a backend's passes."""
    for problem in problems:
        where = f"at {problem.load}, " if problem.load else ""
        if problem.variant:
            where += f"with {problem.variant}, "
        message = sentence(where + problem.message)
        if problem.code == "variant_skipped":
            message = f"`{problem.variant}` was skipped on {backend}: {problem.message}."
        yield Finding(problem.code, message, backend, detail=problem.log_tail or None)


def unfinished(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if a backend lacks planned passes, or was never checked."""
    repeats = backend.run.manifest.race.repeats
    if short := [c for c in backend.planned if backend.finished(c) < repeats]:
        finished = sum(map(backend.finished, backend.planned))
        planned = counted(len(backend.planned) * repeats, "pass")
        yield Finding.on(short, "incomplete_run", f"{finished} of its {planned} finished.")
    elif not backend.facts.ready and not backend.facts.problems:
        yield Finding("incomplete_run", "The run stopped before it was checked.", backend.name)
