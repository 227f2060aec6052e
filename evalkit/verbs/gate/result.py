"""A gate's result and its parts.

These are the checks of labels, validity and speed, the differences between the two runs, and the
doubts that keep a gate from passing.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Meta

from evalkit.analysis.answers import AnswerTable, ChangedRow
from evalkit.analysis.backends import ScoredBackend
from evalkit.analysis.compare import ALPHA, Comparison, Verdict, compare, worst_verdict
from evalkit.analysis.finding import Finding
from evalkit.analysis.findings.measurement import id_findings, reported_findings
from evalkit.analysis.findings.servers import (
    never_accepted,
    provenance_findings,
    rate_limit_findings,
)
from evalkit.analysis.fixed_sample import FixedSample, validity_drop_p
from evalkit.analysis.statistics import Interval, Row, mean_rate, ratio_of
from evalkit.store.manifest import UNUSABLE_CODES
from evalkit.store.race import Condition, Setting
from evalkit.store.reader import StoredRun
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant
from evalkit.text import figure

_VALIDITY_ALPHA = 0.025  # one side of a 5% test
_MAX_VALIDITY_DROP = 0.01
_KEYS_TOO_LONG_TO_SHOW = ("rubric", "template", "examples", "request")
_DOUBT_WORDS = {
    "replayed_answers": "gave stored answers from a cache, which say nothing of today's model",
    "other_model": "had another model answer for it",
    "missing_backend": "is missing; --backend compares the others alone",
    "missing_answers": "has no answer for some items",
    "missing_field": "no longer gives every field",
    "rate_limited": "met a rate limit that kept some items from the model",
    "unusable": "could not be measured throughout",
}


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    """The limits that a candidate must stay within to pass the gate."""

    tolerance: Annotated[float, Meta(ge=0, lt=1)] = 0.05
    exact: bool = False
    max_slowdown: Annotated[float, Meta(ge=0, lt=1)] | None = None

    def __post_init__(self) -> None:
        if not self.tolerance:  # no bound is under 0, so the labels themselves are compared
            msgspec.structs.force_setattr(self, "exact", True)


class ValidityCheck(msgspec.Struct, kw_only=True):
    """A comparison of the two sides' shares of valid answers."""

    verdict: Verdict
    baseline: float
    candidate: float
    p_value: float


class SpeedCheck(msgspec.Struct, kw_only=True):
    """The candidate's rate relative to the baseline's."""

    verdict: Verdict
    ratio: float | None
    ratio_ci: Interval | None
    comparable: bool = True


Check = Comparison | ValidityCheck | SpeedCheck


def check_labels(
    baseline: AnswerTable,
    candidate: AnswerTable,
    sample: FixedSample,
    fields: Collection[str] | None = None,
    checks: int = 1,
    *,
    exact: bool = False,
) -> Comparison:
    """Compare the labels of some fields, or of all. With `exact`, any difference fails.

    The chance of a false alarm is divided among the gate's `checks` of labels.
    """
    # A baseline with invalid answers can fail the check of validity by chance too.
    has_invalid = any(None in row for row in set(baseline.columns[0].rows.values()))
    alpha = ALPHA - _VALIDITY_ALPHA if has_invalid else ALPHA
    found = compare(baseline, candidate, replace(sample, alpha=alpha / checks), fields=fields)
    if exact and found.rows:
        return replace(found, verdict="fail" if found.differing else "pass")
    return found


def check_validity(baseline: Sequence[Row], candidate: Sequence[Row], pairs: int) -> ValidityCheck:
    """Fail a drop of over one point in the share of valid answers, if it is beyond chance.

    The chance of a false alarm is divided among the gate's `pairs` of conditions (Bonferroni).
    """
    before, after = (
        1 - sum(row.count(None) for row in side) / (len(side) * len(side[0]))
        for side in (baseline, candidate)
    )
    p_value = validity_drop_p(baseline, candidate)
    dropped = round(before - after, 9) > _MAX_VALIDITY_DROP and p_value <= _VALIDITY_ALPHA / pairs
    return ValidityCheck(
        verdict="fail" if dropped else "pass",
        baseline=before,
        candidate=after,
        p_value=p_value,
    )


def check_speed(
    baseline: Mapping[int, float], candidate: Mapping[int, float], max_slowdown: float, pairs: int
) -> SpeedCheck:
    """Check that the candidate's rates are at most `max_slowdown` below the baseline's.

    It is inconclusive while the ratio's interval includes that limit. To fail, the interval is
    widened for the number of `pairs` of conditions (Bonferroni).
    """
    ratio = ratio_of(candidate, baseline, interleaved=False)
    widened = ratio_of(candidate, baseline, interleaved=False, confidence=1 - ALPHA / pairs)
    check = SpeedCheck(verdict="inconclusive", ratio=ratio.value, ratio_ci=ratio.interval)
    if ratio.value is None:
        return check
    low, high = ratio.interval or (ratio.value, ratio.value)
    if widened.interval:
        high = widened.interval[1]
    floor = 1 - max_slowdown
    if high < floor:
        check.verdict = "fail"
    elif low >= floor:
        check.verdict = "pass"
    return check


class Difference(NamedTuple):
    """One property that differs between the baseline and the candidate."""

    of: str  # a backend's name, "task" or "race"
    key: str
    values: tuple[object, object] | None = None  # before and after, where they are short
    kind: Literal["server", "task", "timing"] = "server"  # a task's changes the requests

    def __str__(self) -> str:
        """Describe one difference between the runs, with both values where they are known."""
        if self.values is None:
            return f"{self.of}: {self.key} changed"
        if self.key == "weight_bytes":
            return f"{self.of}: weights of {' → '.join(map(_megabytes, self.values))}"
        was, now = ("none" if value is None else value for value in self.values)
        return f"{self.of}: {self.key} {was} → {now}"


def _megabytes(size: object) -> str:
    return f"{figure(size / 1e6)} MB" if isinstance(size, int) else "unknown"


def _attribute_differences(
    of: str, old: object, new: object, keys: Iterable[str]
) -> Iterator[Difference]:
    """Yield a difference for each attribute in `keys` that changed from `old` to `new`."""
    for key in keys:
        was = getattr(old, key)
        now = getattr(new, key)
        if was == now:
            continue
        if key in _KEYS_TOO_LONG_TO_SHOW:
            yield Difference(of, key)
        else:
            was, now = (None if value is UNSET else value for value in (was, now))
            yield Difference(of, key, (was, now))


def server_differences(a: ScoredBackend, b: ScoredBackend) -> Iterator[Difference]:
    """Yield the differences in two backends' identity and configuration."""
    old = a.facts.identity
    new = b.facts.identity
    if old and new:
        yield from (
            Difference(b.name, key, (was, now)) for key, was, now in new.differences_from(old)
        )
    keys = ("start", "env", "extra_body", "omit", "stream", "client", "weights")
    yield from _attribute_differences(b.name, a.config, b.config, keys)
    if a.model and b.model and a.model != b.model and old and new and old.model == new.model:
        yield Difference(b.name, "model in replies", (a.model, b.model))
    was, now = (side.run.manifest.withheld_digests.get(side.name) for side in (a, b))
    if was != now and not any(side.run.manifest.race_fingerprint for side in (a, b)):
        yield Difference(b.name, "a masked header or variable")


def load_differences(before: Condition, after: Condition) -> Iterator[Difference]:
    """Yield a difference if a setup was sent at another concurrency or arrival rate."""
    if before.is_recorded or after.is_recorded:
        return
    if before.load.size != after.load.size or bool(before.load.rate) != bool(after.load.rate):
        yield Difference(after.backend, "sent at", (str(before.load), str(after.load)), "task")


def task_differences(baseline: StoredRun, candidate: StoredRun) -> Iterator[Difference]:
    """Yield the differences in what two runs asked, and in how they were timed."""
    for found in _request_differences(baseline, candidate):
        yield found._replace(kind="task")
    was, now = (run.manifest.race.method for run in (baseline, candidate))
    if was != now and baseline.manifest.backends and candidate.manifest.backends:
        yield Difference("timing", "method", (was, now), "timing")


def _request_differences(baseline: StoredRun, candidate: StoredRun) -> Iterator[Difference]:
    """Yield the differences in two runs' tasks, schemas, prompts and cache mode."""
    for name, old in baseline.variants.items():
        new = candidate.variants.get(name)
        of = "task" if name == DEFAULT_VARIANT else name
        if isinstance(old, TaskVariant) and isinstance(new, TaskVariant):
            yield from _attribute_differences(of, old.task, new.task, old.task.__struct_fields__)
            if not old.schema.is_same(new.schema):
                yield Difference(of, "schema")
            shared = old.prompts.keys() & new.prompts.keys()
            is_rendered_alike = all(old.prompts[key] == new.prompts[key] for key in shared)
            if old.task.template == new.task.template and not is_rendered_alike:
                yield Difference(of, "prompts")
    races = baseline.manifest.race, candidate.manifest.race
    yield from _attribute_differences("race", *races, ["cache"])


class Doubt(NamedTuple):
    """A finding that keeps a gate from passing, and the run that it is about."""

    side: str  # baseline or candidate
    finding: Finding

    def __str__(self) -> str:
        what = _DOUBT_WORDS.get(self.finding.code, _DOUBT_WORDS["unusable"])
        return f"In the {self.side}, {self.finding.backend} {what}."


def doubts_on_backend(backend: ScoredBackend, side: str = "candidate") -> list[Doubt]:
    """Return the findings that make one backend's answers unreliable as evidence."""
    problems = [problem for problem in backend.problems if problem.code in UNUSABLE_CODES]
    found = [*provenance_findings(backend), *reported_findings(backend.name, problems)]
    if side == "candidate":  # what the baseline lacks is only left unchecked
        found += [finding for finding in id_findings(backend) if finding.code == "missing_answers"]
    if never_accepted(backend):
        found += rate_limit_findings(backend)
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


class AccuracyChange(msgspec.Struct, kw_only=True):
    """Both sides' accuracy in one field, by the reference labels. The verdict ignores it."""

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
    recorded: list[str] = []  # the backends whose answers were made elsewhere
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

    @property
    def accuracy_gains(self) -> list[AccuracyChange]:
        """The changes in accuracy, if only labels fail and every field that fails got better."""
        gains = []
        for pair in self.pairs:
            if any(check and check.verdict == "fail" for check in (pair.validity, pair.speed)):
                return []
            for field, check in pair.label_checks.items():
                change = pair.accuracy.get(field)
                if check.verdict != "fail":
                    continue
                if check.lost_labels or not change or change.candidate <= change.baseline:
                    return []
                gains.append(change)
        return gains
