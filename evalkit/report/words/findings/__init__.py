"""Findings in words. Each module has its codes, by urgency, and the message of each kind."""

from collections.abc import Iterable

import msgspec

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.run import Reported
from evalkit.record.conditions import Condition
from evalkit.report.words.findings import backends, comparisons, runs

# code: (what it means, what to do)
FINDINGS = runs.CODES | backends.CODES | comparisons.CODES


class Worded(msgspec.Struct, kw_only=True):
    code: str
    backend: str | None
    conditions: list[Condition]
    message: str
    remedy: str
    detail: str | None


def worded(findings: Iterable[Finding]) -> list[Worded]:
    """The most urgent first."""
    rank = {code: position for position, code in enumerate(FINDINGS)}
    return [_worded(one) for one in sorted(findings, key=lambda one: rank.get(one.code, 0))]


def _worded(finding: Finding) -> Worded:
    message = runs.message(finding) or backends.message(finding) or comparisons.message(finding)
    assert message, f"{type(finding).__name__} has no words"
    _, remedy = FINDINGS.get(finding.code, FINDINGS["unusable"])
    return Worded(
        code=finding.code,
        backend=finding.backend,
        conditions=finding.conditions,
        message=message,
        remedy=remedy,
        detail=finding.problem.log_tail or None if isinstance(finding, Reported) else None,
    )
