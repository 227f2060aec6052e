"""A race's recommendation: the fastest condition that keeps the labels, within the limits.

`violations_of` checks a condition against the user's limits. `RaceLabels` chooses the reference and
compares each remaining condition's labels with it. `Ranking` orders the conditions by speed, and
recommends the fastest that neither has ruled out.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import msgspec
from msgspec.structs import asdict

from evalkit.analysis.answers import AnswerTable, disagreement, valid_part
from evalkit.analysis.compare import ALPHA, Comparison, compare
from evalkit.analysis.decision import (
    LACKS_A_FIELD,
    Decision,
    Forecast,
    Limits,
    RacedSetup,
    Recommendation,
    SetupResult,
    Violation,
)
from evalkit.analysis.figures import ClassificationFigures, Figures
from evalkit.analysis.finding import Finding
from evalkit.analysis.fixed_sample import FixedSample
from evalkit.analysis.scaling import sheds_load
from evalkit.analysis.statistics import MARGIN, Ratio, mean_rate, ratio_of
from evalkit.analysis.words import IN_THE_SOURCES_MIX, lost_labels
from evalkit.store.race import Condition, Load, is_failing
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import counted, figure, percent

_MAX_RULED_OUT_NAMED = 4  # in the finding that no condition meets the limits
A_TEST = Violation("a test", "it only tests whether the order of the labels matters")
_NOT_COMPARED = Violation("not compared", "its labels could not be compared with the baseline's")


@dataclass(frozen=True)
class RaceLabels:
    """The answers of every condition in a race, and the means to compare them."""

    tables: Mapping[Condition, AnswerTable]
    baseline: Condition | None
    sample: FixedSample
    items: int = 0  # of the panel, where some may have reached no model
    exact_variants: Collection[str] = ()  # that give the default one's labels by construction

    def reference_among(self, candidates: Collection[Condition]) -> tuple[Condition | None, bool]:
        """Return the reference, and whether it stands in for a baseline without labels."""
        baseline = self.baseline if self._was_asked(self.baseline) else None
        reference = self._most_accurate(baseline, candidates) or baseline
        if self._has_labels(reference):
            return reference, False
        usable = (c for c in self.tables if self._was_asked(c) and self._has_labels(c))
        first = min(usable, key=lambda c: c.variant != DEFAULT_VARIANT, default=None)
        return self._most_accurate(first, candidates) or first, True

    def judge(self, reference: Condition | None, candidate: Condition) -> SetupResult:
        """Compare a candidate with the reference."""
        if candidate == reference:
            return SetupResult(condition=candidate, confirmed_by="reference")
        if reference is None or candidate not in self.tables:
            return SetupResult(condition=candidate, violations=[_NOT_COMPARED])
        if candidate.variant in self.exact_variants:
            # It has the labels of the whole request at its load.
            in_full = Condition(candidate.backend, DEFAULT_VARIANT, candidate.load)
            if in_full == reference:
                return SetupResult(condition=candidate, confirmed_by="construction")
        before = self.tables[reference]
        judgement = _Candidate(before, self.tables[candidate], self.sample).judgement()
        assert judgement.labels
        left_out = judgement.labels.reference_failed + self._never_asked(reference)
        judgement.labels = replace(judgement.labels, reference_failed=left_out)
        return judgement

    def _never_asked(self, condition: Condition) -> int:
        """Count the panel's items that reached no model under a condition."""
        return max(self.items - len(self.tables[condition].answers), 0)

    def _was_asked(self, condition: Condition | None) -> bool:
        """Return whether nearly all of its items reached a model, despite any rate limit."""
        if condition is None or condition not in self.tables:
            return False
        return condition.is_recorded or not is_failing(self._never_asked(condition), self.items)

    def _has_labels(self, condition: Condition | None) -> bool:
        if condition is None:
            return False
        columns = self.tables[condition].columns
        return any(label is not None for column in columns for label in column.usual)

    def _most_accurate(
        self, baseline: Condition | None, candidates: Collection[Condition]
    ) -> Condition | None:
        """Return the most accurate candidate, if any is clearly more accurate than the baseline.

        Its gain must exceed the tolerance, and be statistically significant.
        """
        if baseline is None:
            return None
        rivals = [self.tables[c] for c in candidates if c in self.tables and c != baseline]
        # The best of many is partly luck, so alpha is divided among the distinct sets of answers.
        tests = {
            (column.field.path, *column.usual)
            for rival in rivals
            for column in rival.columns
            if column.referenced
        }
        if not tests:
            return None
        strict = replace(self.sample, alpha=ALPHA / len(tests))
        gains = {}
        for rival in rivals:
            losses = _accuracy_by_field(self.tables[baseline], rival, strict).values()
            shown = (-(loss.share or 0) for loss in losses if (loss.at_most or 0) < 0)
            gain = round(max(shown, default=0), 9)
            if gain > strict.tolerance and not self.judge(baseline, rival.condition).violations:
                gains[rival.condition] = gain
        return max(gains, key=gains.__getitem__, default=None)


def _accuracy_by_field(
    reference: AnswerTable, candidate: AnswerTable, sample: FixedSample
) -> dict[str, Comparison]:
    """Compare the accuracy in each field that has reference labels."""
    paths = [new.field.path for old, new in reference.matched_with(candidate) if old.referenced]
    every = {path: compare(reference, candidate, sample, "accuracy", [path]) for path in paths}
    return {path: found for path, found in every.items() if found.rows}


class _Candidate:
    """A candidate compared with the reference. Each field must keep its labels or its accuracy."""

    def __init__(self, reference: AnswerTable, table: AnswerTable, sample: FixedSample) -> None:
        self._reference = reference
        self._table = table
        self._sample = sample
        self._paths = [new.field.path for _, new in reference.matched_with(table)]
        self._labels = compare(reference, table, sample)
        self._accuracy = _accuracy_by_field(reference, table, sample)
        # The fields that are not shown to be as accurate, whose labels must therefore be kept.
        self._must_keep = [path for path in self._paths if not self._is_as_accurate(path)]
        self._must_keep_labels = self._labels
        if self._must_keep != self._paths:
            self._must_keep_labels = compare(reference, table, sample, fields=self._must_keep)

    def judgement(self) -> SetupResult:
        """Return the violations, or else what confirms the candidate if anything does."""
        missing = self._labels.missing_fields if self._sample.tolerance < 1 else []
        of_labels = list(self._violations())
        lacking = [Violation(LACKS_A_FIELD, f"it gives no {path}") for path in missing]
        result = SetupResult(
            condition=self._table.condition,
            violations=lacking + of_labels,
            labels=self._labels,
            accuracy_loss=next(iter(self._accuracy.values()), None),
        )
        if len(self._accuracy) > 1:
            result.accuracy_loss = compare(self._reference, self._table, self._sample, "accuracy")
        if not of_labels and self._labels.verdict == "pass":
            result.confirmed_by = "labels"
        elif not of_labels and (not self._must_keep or self._must_keep_labels.verdict == "pass"):
            result.confirmed_by = "accuracy"
        else:
            result.labels = replace(
                self._labels,
                lost_labels=self._must_keep_labels.lost_labels,
                find_rows_needed=lambda: self._rows_needed(is_ruled_out=bool(of_labels)),
            )
        return result

    def _violations(self) -> Iterator[Violation]:
        """Yield the violations that come from changed labels or from lost accuracy."""
        reference = self._reference.condition
        mix = f" {IN_THE_SOURCES_MIX}" if self._labels.is_worth_fewer_rows else ""
        # Labels that are mostly noise can hide a loss of accuracy from the comparison of labels.
        is_less_accurate = False
        for path, loss in self._accuracy.items():
            if self._reaches_tolerance(loss.share or 0):
                is_less_accurate = True
                points = percent(loss.share or 0).removesuffix("%")
                field = self._in_field(path)
                reason = f"{points} points less accurate{field} than {reference}{mix}"
                yield Violation("less accurate", reason, is_about_labels=True)
        if not self._must_keep or self._labels.verdict == "pass":
            return
        if (share := self._must_keep_labels.share) is None:
            yield _NOT_COMPARED
        elif self._reaches_tolerance(share):
            if not is_less_accurate:
                field = self._in_field(self._worst_field(share))
                allowed = percent(self._sample.tolerance)
                reason = f"{percent(share)} of labels changed{field}{mix}, with {allowed} allowed"
                if self._accuracy and not field:
                    reason += f", and it is not shown to be as accurate as {reference}"
                yield Violation("changes labels", reason, is_about_labels=True)
        elif lost := self._must_keep_labels.lost_labels:
            yield Violation("loses a label", lost_labels(lost), is_about_labels=True)

    def _is_as_accurate(self, path: str) -> bool:
        """Return whether a field keeps its accuracy, and its unlabelled rows change no more."""
        if path not in self._accuracy or self._accuracy[path].verdict != "pass":
            return False
        matched = self._reference.matched_with(self._table)
        old, new = next((old, new) for old, new in matched if new.field.path == path)
        changes: dict[bool, list[float]] = {True: [], False: []}
        for row in (rows := old.shared_rows(new)):
            change = disagreement(valid_part(old.rows[row]), valid_part(new.rows[row]))
            changes[row in old.truth].append(change)
        excess = sum(changes[False]) - len(changes[False]) * fmean(changes[True])
        return not self._reaches_tolerance(excess / len(rows))

    def _reaches_tolerance(self, share: float) -> bool:
        """Return whether a share is above 0 and at least the tolerance, unless that is 1."""
        tolerance = self._sample.tolerance
        return tolerance < 1 and round(share, 9) >= max(tolerance, 1e-9)

    def _in_field(self, path: str | None) -> str:
        """Return a phrase that names a field, if there are several."""
        return f" in {path}" if path and len(self._paths) > 1 else ""

    def _worst_field(self, whole: float) -> str | None:
        """Name the field that accounts for the whole change, if one of several does."""
        if len(self._paths) <= 1:
            return None
        for path in self._must_keep:
            part = compare(self._reference, self._table, self._sample, fields=[path]).share
            if part is not None and part >= whole - 1e-9:
                return path
        return None

    def _rows_needed(self, *, is_ruled_out: bool) -> int | None:
        """Count the rows that would decide: by accuracy, where every field has reference labels."""
        by_labels = self._must_keep_labels.rows_needed
        if any(path not in self._accuracy for path in self._must_keep):
            return by_labels
        by_field = [self._accuracy[path].rows_needed for path in self._must_keep]
        by_accuracy = None
        if None not in by_field:
            by_accuracy = max(filter(None, by_field), default=None)
        if is_ruled_out:
            return by_accuracy
        return min(filter(None, [by_labels, by_accuracy]), default=None)


def violations_of(
    figures: ClassificationFigures,
    limits: Limits,
    findings: Sequence[Finding],
    *,
    has_settled: bool,
) -> Iterator[Violation]:
    """Yield each limit that the figures break. What was not measured cannot meet a limit.

    Unless the rate `has_settled`, the latencies cover only the items that the server favoured,
    so they count as not measured.
    """
    if any(f.code == "replayed_answers" and figures.condition in f.conditions for f in findings):
        yield Violation("cached answers", "its answers came from a cache")
    if figures.backlog_grew:
        yield Violation("backlog grew", "its backlog grew")
        return
    on_time = figures.on_time_share or 0
    if (least := figures.on_time_target) and on_time < least:
        yield Violation("answers too late", f"{percent(on_time)} on time, under {percent(least)}")
    valid = figures.valid_share
    if valid is not None and (valid < limits.min_valid or not valid):
        reason = f"{percent(valid)} of answers valid, under {percent(limits.min_valid)}"
        yield Violation("invalid answers", reason)
    elif sheds_load(figures):
        yield Violation(
            "no answers", f"{counted(figures.unanswered or 0, 'request')} got no answer"
        )
    yield from _label_violations(figures, limits)
    if most := limits.max_p95:
        if figures.latency_p95_s is None or not has_settled:
            yield Violation("answers too late", "its latency was not measured")
        elif figures.latency_p95_s > most:
            reason = f"95% of answers within {figure(figures.latency_p95_s)} s, over {most:g}"
            yield Violation("answers too late", reason)
    if most := limits.max_gpu_gib:
        if figures.gpu_gib is None:
            yield Violation("too much memory", "its GPU memory was not measured")
        elif figures.gpu_gib > most:
            reason = f"GPU memory {figure(figures.gpu_gib)} GiB, over {most:g}"
            yield Violation("too much memory", reason)


def _label_violations(figures: ClassificationFigures, limits: Limits) -> Iterator[Violation]:
    """Yield the limits on agreement and on accuracy that the figures break."""
    violation = partial(Violation, is_about_labels=True)
    agreements = [figures.agreement, *(field.agreement for field in figures.fields.values())]
    agreed = min((agreement.share for agreement in agreements if agreement), default=None)
    if (least := limits.min_agreement) is not None:
        if agreed is None:
            yield violation("changes labels", "its agreement was not measured")
        elif agreed < least:
            yield violation(
                "changes labels", f"{percent(agreed)} agreement, under {percent(least)}"
            )
    if (least := limits.min_accuracy) is not None:
        measured = {k: f.accuracy for k, f in figures.fields.items() if f.accuracy is not None}
        if not measured:
            yield violation("not accurate", "its accuracy was not measured")
        for field, accuracy in measured.items():
            if accuracy < least:
                where = f" in {field}" if len(measured) > 1 else ""
                reason = f"{percent(accuracy)} accurate{where}, under {percent(least)}"
                yield violation("not accurate", reason)


def best_for_one_user(fastest_first: Sequence[Figures]) -> Figures | None:
    """Return the fastest of the conditions at concurrency 1, if there is one."""
    return next((figures for figures in fastest_first if figures.condition.load == Load(1)), None)


def _raced_setup(figures: ClassificationFigures, result: SetupResult) -> RacedSetup:
    """Join a condition's figures with what rules it out or confirms it."""
    shared = ("valid_per_s", "valid_per_s_ci", "speedup", "cost_per_1000")
    return RacedSetup(
        figures=figures, **asdict(result) | {key: getattr(figures, key) for key in shared}
    )


class Ranking:
    """A race's conditions, fastest first, each judged by the limits and by its labels."""

    def __init__(
        self,
        conditions: Sequence[ClassificationFigures],
        violations: Mapping[Condition, list[Violation]],
        forecasts: Mapping[Condition, Forecast],
        labels: RaceLabels,
    ) -> None:
        self._forecasts = forecasts
        self._baseline = labels.baseline
        self._first = next(iter(conditions), None)
        candidates = [condition for condition, broken in violations.items() if not broken]
        self._reference, self._stands_in = labels.reference_among(candidates)
        setups = []
        for figures in conditions:
            condition = figures.condition
            result = SetupResult(condition=condition, violations=violations[condition])
            if not result.violations:
                result = labels.judge(self._reference, condition)
            if self._stands_in:  # agreement with a stand-in says nothing of the baseline's labels
                result.confirmed_by = None
                result.labels = result.labels and replace(
                    result.labels, find_rows_needed=lambda: None
                )
            setups.append(_raced_setup(figures, result))
        self._by_forecast = bool(forecasts) and not any(
            forecasts[setup.condition].withheld for setup in setups if not setup.violations
        )
        self._ranked = sorted(setups, key=self._sort_key)
        self._eligible = [setup for setup in self._ranked if not setup.violations]
        self._best = self._lowest_tied_load(self._eligible)

    def at_best_loads(self) -> list[RacedSetup]:
        """Return each setup at its best load, and the baseline; fastest first."""
        best = self._best
        shown = {self._baseline} if best else set()
        for name in {setup.condition.setup for setup in self._ranked}:
            own = [setup for setup in self._ranked if setup.condition.setup == name]
            eligible = [setup for setup in own if not setup.violations]
            chosen = self._lowest_tied_load(eligible) or own[0]
            if best and name == best.condition.setup:
                chosen = best
            elif best and eligible and not best.condition.load.rate:
                chosen.behind = self._speed_ratio(best, eligible[0])
            shown.add(chosen.condition)
        return [setup for setup in self._ranked if setup.condition in shown]

    def recommend(self, limits: Limits) -> Recommendation | Finding:
        """Choose the fastest condition that is confirmed or provisional, or say why none is."""
        if (best := self._best) is None:
            return self._no_recommendation()
        others = [
            msgspec.structs.replace(setup, behind=self._speed_ratio(best, setup))
            for setup in self._eligible
            if setup is not best and not setup.condition.load.rate
        ]
        # A rival that may be as fast matters most, and the same setup under another load least.
        others.sort(
            key=lambda rival: (
                rival.condition.setup == best.condition.setup,
                rival.behind and rival.behind.verdict == "faster",
            )
        )
        close = {
            rival.condition.setup
            for rival in others
            if rival.behind and rival.behind.interval and rival.behind.interval[0] <= 1
        }
        confirmed: RacedSetup | None = best
        if not best.confirmed_by:
            confirmed = self._lowest_tied_load([one for one in self._eligible if one.confirmed_by])
        eligible = [setup.figures for setup in self._eligible]
        choice = Recommendation(
            best=best.figures,
            decision=Decision(
                condition=best.condition,
                baseline=self._baseline,
                reference=self._reference,
                stands_in=self._stands_in,
                confirmed_by=best.confirmed_by,
                labels=best.labels,
                accuracy=best.accuracy_loss,
                limits=limits,
            ),
            baseline=self._first,
            ruled_out=[
                one
                for one in self._ranked[: self._ranked.index(best)]
                if one.violations not in ([], [A_TEST])
            ],
            runner_up=next(iter(others), None),
            single_user=best_for_one_user(eligible),
            close_rivals=len(close - {best.condition.setup}),
            forecast=self._forecasts.get(best.condition),
            by_forecast=self._by_forecast,
            surely_holding=next((figures for figures in eligible if figures.holds), None),
        )
        if confirmed:
            choice.fastest_confirmed = confirmed.figures
            choice.decision.fastest_confirmed = confirmed.condition
        if self._baseline:
            choice.baseline_forecast = self._forecasts.get(self._baseline)
        return choice

    def _no_recommendation(self) -> Finding:
        """Say why nothing is recommended, naming the limits that the fastest conditions miss."""
        ranked = self._ranked
        sentences = ["No setup meets the limits." if ranked else "Nothing was measured."]
        sentences += [
            f"{setup.condition}: {setup.why_not}." for setup in ranked[:_MAX_RULED_OUT_NAMED]
        ]
        if more := ranked[_MAX_RULED_OUT_NAMED:]:
            sentences.append(f"{len(more)} slower ones miss them too.")
        conditions = [setup.condition for setup in ranked]
        return Finding("no_recommendation", " ".join(sentences), conditions=conditions)

    def _pass_rates(self, setup: RacedSetup) -> dict[int, float]:
        """Return a condition's rate in each pass, in the source's mix where that is known."""
        in_the_mix = self._by_forecast and self._forecasts[setup.condition].pass_rates
        return in_the_mix or setup.figures.pass_rates

    def _speed_ratio(self, a: RacedSetup, b: RacedSetup) -> Ratio:
        """Return a's rate over b's, with its interval and verdict."""
        return ratio_of(
            self._pass_rates(a), self._pass_rates(b), interleaved=a.figures.run == b.figures.run
        )

    def _sort_key(self, setup: RacedSetup) -> tuple[float, ...]:
        """Return a sort key, fastest first. At equal arrival rates, the lower latency wins."""
        if offered := setup.condition.load.rate:
            return -offered, setup.figures.latency_p95_s or math.inf
        return (-mean_rate(list(self._pass_rates(setup).values())),)

    def _lowest_tied_load(self, fastest_first: Sequence[RacedSetup]) -> RacedSetup | None:
        """Return the condition with the lowest load among those that tie with the first."""
        ratios = ((setup, self._speed_ratio(setup, fastest_first[0])) for setup in fastest_first)
        tied = [
            setup
            for setup, ratio in ratios
            if not setup.condition.load.rate
            if (ratio.value or 0) >= 1 - MARGIN
            if ratio.verdict != "slower"
            or setup.condition.setup == fastest_first[0].condition.setup
        ]
        return min(
            tied or fastest_first[:1],
            key=lambda s: (s.condition.load, not s.confirmed_by, -(s.figures.accuracy or 0)),
            default=None,
        )
