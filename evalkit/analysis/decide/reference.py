"""Choose a race's reference, and judge each condition's labels against it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

from evalkit.analysis.comparison.answers import AnswerTable
from evalkit.analysis.comparison.compare import ALPHA, Comparison, compare
from evalkit.analysis.comparison.disagreement import disagreement, valid_part
from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.comparison.words import lost_labels
from evalkit.analysis.decide.decision import LACKS_A_FIELD, SetupResult, Violation
from evalkit.analysis.words import IN_THE_SOURCES_MIX
from evalkit.store.conditions import Condition
from evalkit.store.rules import is_failing
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import percent

_NOT_COMPARED = Violation("not compared", "its labels could not be compared with the baseline's")


@dataclass(frozen=True)
class RaceLabels:
    """The answers of every condition in a race."""

    tables: Mapping[Condition, AnswerTable]
    baseline: Condition | None
    sample: FixedSample
    items: int = 0  # of the panel, where some may have reached no model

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
        before = self.tables[reference]
        judgement = _Candidate(before, self.tables[candidate], self.sample).judgement()
        assert judgement.labels
        left_out = judgement.labels.reference_failed + self._never_asked(reference)
        judgement.labels = replace(judgement.labels, reference_failed=left_out)
        return judgement

    def _never_asked(self, condition: Condition) -> int:
        return max(self.items - len(self.tables[condition].answers), 0)

    def _was_asked(self, condition: Condition | None) -> bool:
        """Return whether nearly all of its items reached a model, despite any rate limit."""
        if condition is None or condition not in self.tables:
            return False
        return not is_failing(self._never_asked(condition), self.items)

    def _has_labels(self, condition: Condition | None) -> bool:
        columns = self.tables[condition].columns if condition else ()
        return any(label is not None for column in columns for label in column.usual)

    def _most_accurate(
        self, baseline: Condition | None, candidates: Collection[Condition]
    ) -> Condition | None:
        """Find the best of those that beat the baseline by over the tolerance, beyond chance."""
        if baseline is None:
            return None
        rivals = [self.tables[c] for c in candidates if c in self.tables and c != baseline]
        # The best of many is partly luck, so the chance of a false one is shared among them.
        tests = {
            (column.field.path, *column.usual)
            for rival in rivals
            for column in rival.columns
            if column.referenced
        }
        gains = {}
        for rival in rivals if tests else ():
            strict = replace(self.sample, alpha=ALPHA / len(tests))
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
        tolerance = self._sample.tolerance
        missing = self._labels.missing_fields if tolerance < 1 else []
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
        """Yield what the labels and the accuracy rule the candidate out for."""
        reference = self._reference.condition
        mix = f" {IN_THE_SOURCES_MIX}" if self._labels.is_worth_fewer_rows else ""
        # Labels that are mostly noise can hide a loss of accuracy from the comparison of labels.
        less_accurate = [
            f"{percent(loss.share or 0).removesuffix('%')} points less accurate{self._in(path)}"
            for path, loss in self._accuracy.items()
            if self._reaches_tolerance(loss.share or 0)
        ]
        for loss in less_accurate:
            yield Violation("less accurate", f"{loss} than {reference}{mix}", is_about_labels=True)
        if not self._must_keep or self._labels.verdict == "pass":
            return
        if (share := self._must_keep_labels.share) is None:
            yield _NOT_COMPARED
        elif self._reaches_tolerance(share):
            if not less_accurate:
                field = self._in(self._worst_field(share))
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
        tolerance = self._sample.tolerance
        return tolerance < 1 and round(share, 9) >= max(tolerance, 1e-9)

    def _in(self, path: str | None) -> str:
        """Return a phrase that names a field, if there are several."""
        return f" in {path}" if path and len(self._paths) > 1 else ""

    def _worst_field(self, whole: float) -> str | None:
        """Name the field that accounts for the whole change, if one of several does."""
        for path in self._must_keep if len(self._paths) > 1 else ():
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
        by_accuracy = None if None in by_field else max(filter(None, by_field), default=None)
        if is_ruled_out:
            return by_accuracy
        return min(filter(None, [by_labels, by_accuracy]), default=None)
