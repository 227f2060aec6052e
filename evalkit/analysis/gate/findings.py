"""What keeps a gate from passing although no check fails: the runs doubt their own evidence."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from evalkit.analysis.comparison.lost_labels import LostLabel
from evalkit.analysis.findings.delivery import throttling
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.provenance import provenance_findings
from evalkit.analysis.findings.run import reported
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.manifest import UNUSABLE_CODES

Whose = Literal["baseline", "candidate"]


class GateFinding(NamedTuple):
    side: Whose
    finding: Finding


class BackendMissing(Finding, frozen=True, kw_only=True):
    code: str = "missing_backend"


class FieldsMissing(Finding, frozen=True, kw_only=True):
    code: str = "missing_field"
    fields: list[str]


class LabelsLost(Finding, frozen=True, kw_only=True):
    code: str = "label_lost"
    labels: list[LostLabel]


def doubts_of(side: Whose, backend: ScoredBackend) -> list[GateFinding]:
    problems = [one for one in backend.facts.problems if one.code in UNUSABLE_CODES]
    found = [*provenance_findings(backend), *reported(backend.name, problems)]
    found += [one for one in throttling(backend) if one.given_up]
    return [GateFinding(side, finding) for finding in found]


def doubts_about(
    before: Sequence[ScoredBackend], pairs: Sequence[tuple[ScoredBackend, ScoredBackend]]
) -> Iterator[GateFinding]:
    for old, new in pairs:
        yield from (*doubts_of("baseline", old), *doubts_of("candidate", new))
    paired = {old.name for old, _ in pairs}
    for old in before:
        if old.passes and old.name not in paired:
            yield GateFinding("candidate", BackendMissing(backend=old.name))
