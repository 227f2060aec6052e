"""Findings that make a gate inconclusive although no check fails."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from evalkit.analysis.comparison.lost_labels import LostLabel
from evalkit.analysis.findings.delivery import throttling
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.provenance import provenance_findings
from evalkit.analysis.findings.run import reported
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.manifest import UNUSABLE_CODES

SideName = Literal["baseline", "candidate"]


class GateFinding(NamedTuple):
    """A finding, and the run that it is about."""

    side: SideName
    finding: Finding


class BackendMissing(Finding, frozen=True, kw_only=True):
    """A backend of the baseline has no counterpart in the candidate."""

    code: str = "missing_backend"


class FieldsMissing(Finding, frozen=True, kw_only=True):
    """The candidate's answers lack fields that the baseline's have."""

    code: str = "missing_field"
    fields: list[str]


class LabelsLost(Finding, frozen=True, kw_only=True):
    """The candidate no longer gives some labels to most of the items that had them."""

    code: str = "label_lost"
    labels: list[LostLabel]


def findings_on_backend(side: SideName, backend: ScoredBackend) -> list[GateFinding]:
    """Return the findings that make one backend's answers unreliable as evidence."""
    problems = [problem for problem in backend.problems if problem.code in UNUSABLE_CODES]
    found = [*provenance_findings(backend), *reported(backend.name, problems)]
    found += [finding for finding in throttling(backend) if finding.given_up]
    return [GateFinding(side, finding) for finding in found]


def findings_on_pairs(
    before: Sequence[ScoredBackend], pairs: Sequence[tuple[ScoredBackend, ScoredBackend]]
) -> Iterator[GateFinding]:
    """Yield the findings on each pair of backends, and one for each backend without a pair."""
    for old, new in pairs:
        yield from (*findings_on_backend("baseline", old), *findings_on_backend("candidate", new))
    paired = {old.name for old, _ in pairs}
    for old in before:
        if old.passes and old.name not in paired:
            yield GateFinding("candidate", BackendMissing(backend=old.name))
