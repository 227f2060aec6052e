"""Findings that make a gate inconclusive although no check fails."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalkit.analysis.findings.delivery import never_accepted, throttling
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.provenance import provenance_findings
from evalkit.analysis.findings.run import reported
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.conditions import Condition
from evalkit.store.manifest import UNUSABLE_CODES

_DOUBTS = {
    "replayed_answers": "gave stored answers from a cache, which say nothing of today's model",
    "other_model": "had another model answer for it",
    "missing_backend": "is missing; --backend compares the others alone",
    "missing_field": "no longer gives every field",
    "rate_limited": "met a rate limit that kept some items from the model",
    "unusable": "could not be measured throughout",
}


class Doubt(NamedTuple):
    """A finding that keeps a gate from passing, and the run that it is about."""

    side: str  # baseline or candidate
    finding: Finding

    def __str__(self) -> str:
        what = _DOUBTS.get(self.finding.code, _DOUBTS["unusable"])
        return f"In the {self.side}, {self.finding.backend} {what}."


def doubts_on_backend(backend: ScoredBackend, side: str = "candidate") -> list[Doubt]:
    """Return the findings that make one backend's answers unreliable as evidence."""
    problems = [problem for problem in backend.problems if problem.code in UNUSABLE_CODES]
    found = [*provenance_findings(backend), *reported(backend.name, problems)]
    if never_accepted(backend):
        found += throttling(backend)
    return [Doubt(side, finding) for finding in found]


def doubts_on_pairs(
    before: Sequence[ScoredBackend],
    pairs: Sequence[tuple[ScoredBackend, ScoredBackend]],
    chosen: Condition | None,
) -> Iterator[Doubt]:
    """Yield the doubts on each pair of backends, and one for each backend without a pair.

    Where only a `chosen` condition of the baseline is compared, its others do not matter.
    """
    for old, new in pairs:
        for doubt in doubts_on_backend(old, "baseline"):
            if not chosen or chosen in (doubt.finding.conditions or [chosen]):
                yield doubt
        yield from doubts_on_backend(new)
    paired = {old.name for old, _ in pairs}
    message = "The candidate did not race it, so its labels are unchecked."
    for old in before:
        if old.passes and old.name not in paired:
            yield Doubt("candidate", Finding("missing_backend", message, old.name))
