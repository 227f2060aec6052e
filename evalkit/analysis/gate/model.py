"""The result of a gate."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from evalkit.analysis.comparison.changed_rows import ChangedRow
from evalkit.analysis.comparison.compare import Comparison, Verdict, worst_verdict
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.gate.checks import Check, Rules, SpeedCheck, ValidityCheck
from evalkit.analysis.gate.differences import Difference
from evalkit.analysis.gate.findings import Doubt
from evalkit.analysis.stats.intervals import mean_rate
from evalkit.store.conditions import Condition
from evalkit.store.race import Setting


class AccuracyChange(msgspec.Struct, kw_only=True):
    """Both sides' accuracy in one field, by the reference labels. It is no check of the gate's."""

    baseline: float
    candidate: float
    beyond_chance: bool  # the 95% interval of their difference excludes 0


class Pair(msgspec.Struct, kw_only=True):
    """The checks of one candidate condition against its baseline condition."""

    baseline: Condition
    candidate: Condition
    fields: dict[str, Comparison]  # by the candidate's names
    any_field: Comparison | None = None  # all of them together, where there are several
    validity: ValidityCheck
    speed: SpeedCheck | None
    accuracy: dict[str, AccuracyChange] = {}  # by field, where there are reference labels
    passes: tuple[int, int]  # the baseline's first
    pass_rates: tuple[Mapping[int, float], Mapping[int, float]] | None = None  # if comparable

    @property
    def rates(self) -> tuple[float, float] | None:
        """The valid answers a second of the baseline and of the candidate, if comparable."""
        if self.pass_rates is None:
            return None
        before, after = (mean_rate(list(rates.values())) for rates in self.pass_rates)
        return before, after

    @property
    def all_fields(self) -> Comparison:
        """The check that covers every field."""
        return self.any_field or next(iter(self.fields.values()))

    @property
    def label_checks(self) -> dict[str, Comparison]:
        """Each field's check, and that of all fields together where its verdict is worse."""
        verdict = worst_verdict([check.verdict for check in self.fields.values()])
        if self.any_field and worst_verdict([verdict, self.any_field.verdict]) != verdict:
            return self.fields | {"any field": self.any_field}
        return self.fields

    @property
    def checks(self) -> list[Check]:
        """The checks that decide the pair's verdict."""
        return list(filter(None, [*self.label_checks.values(), self.validity, self.speed]))


class Gate(msgspec.Struct, kw_only=True):
    """The gate's verdict, with the checks, changed items and findings behind it."""

    verdict: Verdict
    simulated: bool = False
    baseline_name: str = ""
    candidate_name: str
    items: int
    changed: list[str]
    changes: list[ChangedRow]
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
    backends: list[tuple[str, str]] = []  # the names of each pair, even one without a pass
    candidate_items: int = 0  # more than `items` where a tune answered only some
    without_long_rows: bool = False  # the rates leave out those that a tune times apart
    # What the baseline is. "condition" is another condition of the candidate's own run.
    against: Literal["race", "tune", "panel", "condition"] = "race"
