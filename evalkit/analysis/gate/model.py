"""The result of a gate."""

import msgspec

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.gate.checks import (
    Check,
    GateVerdict,
    LabelCheck,
    Rules,
    SpeedCheck,
    ValidityCheck,
)
from evalkit.analysis.gate.differences import Difference
from evalkit.analysis.gate.doubts import Doubt
from evalkit.record.conditions import Condition
from evalkit.record.race import Setting


class Pair(msgspec.Struct, kw_only=True):
    baseline: Condition
    candidate: Condition
    fields: dict[str, LabelCheck]  # by the candidate's names
    validity: ValidityCheck
    speed: SpeedCheck | None
    passes: tuple[int, int]  # the baseline's first
    rates: tuple[float, float] | None = None

    @property
    def labels(self) -> LabelCheck:
        return next(iter(self.fields.values()))

    @property
    def checks(self) -> list[Check]:
        return [check for check in (*self.fields.values(), self.validity, self.speed) if check]


class Change(msgspec.Struct, kw_only=True):
    id: str
    condition: Condition  # the candidate's
    field: str
    steady: bool  # no pass of the candidate gave a label that the baseline did
    text: str
    reference: str | None
    before: list[str]  # its label in each pass
    after: list[str]
    before_rationale: str | None
    after_rationale: str | None


class Gate(msgspec.Struct, kw_only=True):
    verdict: GateVerdict
    simulated: bool = False
    baseline_name: str = ""
    candidate_name: str
    items: int
    changed: list[str]
    changes: list[Change]
    pairs: list[Pair]
    unmeasured: list[Condition]  # those that the candidate planned, and did not finish
    doubts: list[Doubt]
    differences: list[Difference] = []
    not_compared: list[Condition] = []  # the baseline's
    noise_known: bool
    servers_restarted: bool = True
    findings: list[Finding]
    rules: Rules
    settings: dict[str, Setting]  # by the name that each was raced under
    against_references: bool = False  # the baseline is a panel
