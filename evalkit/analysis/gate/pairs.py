"""Compare one condition of the candidate with its baseline, and list the items that changed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.comparison.rule import PairedField, compare_accuracy
from evalkit.analysis.figures.accuracy import NO_LABEL
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.gate.checks import (
    LabelCheck,
    Rules,
    SpeedCheck,
    check_labels,
    check_speed,
    check_validity,
    differs,
)
from evalkit.analysis.gate.findings import LabelsLost
from evalkit.analysis.gate.model import AccuracyChange, Change, Pair
from evalkit.analysis.gate.sides import Side
from evalkit.analysis.scoring.columns import Column, matching_fields
from evalkit.analysis.scoring.mix import source_mix
from evalkit.analysis.stats.agreement import most_frequent
from evalkit.data.panel import LoadedPanel


def check_pair(panel: LoadedPanel, before: Side, after: Side, rules: Rules, pairs: int) -> Pair:
    """Check the labels, validity and speed of one of the gate's `pairs` of conditions."""
    speed, are_comparable = None, _have_comparable_rates(before, after)
    if rules.max_slowdown is not None:
        speed = SpeedCheck(verdict="inconclusive", ratio=None, ratio_ci=None)
        if before.rates and after.rates:
            speed = check_speed(before.rates, after.rates, rules.max_slowdown, pairs)
        if not are_comparable:
            speed.verdict, speed.comparable = "inconclusive", False
    fields = list(matching_fields(before.columns, after.columns))
    # Fields that each change few rows can together change many.
    is_joint = len(fields) > 1 and not rules.exact
    checks = pairs * (len(fields) + 1 if is_joint else len(fields))
    sample = FixedSample.of(source_mix(panel), rules.tolerance)

    def check(columns: Sequence[tuple[Column, Column]]) -> LabelCheck:
        paired = [PairedField(new.field, old.rows, new.rows) for old, new in columns]
        found = check_labels(paired, sample, checks, exact=rules.exact)
        if not before.others or rules.exact or found.lost_labels:
            return found
        # A tune's further answers are another setup's, so they can excuse noise but show no change.
        paired = [
            PairedField(new.field, before.rows_with_others(old, new), new.rows)
            for old, new in columns
        ]
        beyond_noise = check_labels(paired, sample, checks)
        return beyond_noise if beyond_noise.verdict == "pass" else found

    pair = Pair(
        baseline=before.condition,
        candidate=after.condition,
        fields={new.field.path: check([(old, new)]) for old, new in fields},
        any_field=check(fields) if is_joint else None,
        validity=check_validity(before.validity(), after.validity(), pairs),
        speed=speed,
        accuracy=dict(_accuracy_changes(before, after)),
        passes=(len(before.results), len(after.results)),
    )
    if are_comparable and not after.condition.load.rate:
        pair.pass_rates = before.rates, after.rates
    for result in () if before.results else filter(None, [*pair.fields.values(), pair.any_field]):
        result.mended = result.baseline_failed = 0  # an item without a reference was not invalid
    return pair


def _accuracy_changes(before: Side, after: Side) -> Iterator[tuple[str, AccuracyChange]]:
    """Yield both sides' accuracy on the panel's items, for each field with reference labels."""
    for old, new in matching_fields(before.columns, after.columns) if before.results else ():
        paired = PairedField(new.field, old.rows, new.rows, old.references)
        if loss := compare_accuracy(paired, FixedSample(tolerance=1)).overall:
            was, now = (
                sum(n for (truth, label), n in side.table.items() if truth == label)
                / side.table.total()
                for side in (old, replace(new, references=old.references))
            )
            is_shown = loss.at_least > 0 or loss.at_most < 0
            yield (
                new.field.path,
                AccuracyChange(baseline=was, candidate=now, beyond_chance=is_shown),
            )


def _have_comparable_rates(before: Side, after: Side) -> bool:
    """Return whether both sides have rates, and measured them in the same way."""
    bases = {(scored.padded, scored.steady) for scored in (*before.passes, *after.passes)}
    is_alone = before.condition.concurrency == after.condition.concurrency == 1
    return bool(before.rates and after.rates) and (is_alone or len(bases) == 1)


def changes_in(panel: LoadedPanel, before: Side, after: Side, *, exact: bool) -> Iterator[Change]:
    """Yield the items whose most frequent label changed or, if `exact`, whose labels differ."""
    items = sorted(panel.items, key=lambda item: item.id)
    for old, new in matching_fields(before.columns, after.columns):
        for index, (item, was, now) in enumerate(zip(items, old.rows, new.rows, strict=True)):
            usual = most_frequent(was), max(now, key=now.count)
            if differs(was, now) and (exact or usual[0] != usual[1]):
                yield Change(
                    id=item.id,
                    condition=after.condition,
                    field=new.field.path,
                    steady=set(was).isdisjoint(now),
                    text=item.text,
                    reference=old.references[index] if before.results else None,
                    before=[NO_LABEL if label is None else label for label in was],
                    after=[NO_LABEL if label is None else label for label in now],
                    before_rationale=before.rationale(index, was, usual[0]),
                    after_rationale=after.rationale(index, now, usual[1]),
                )


def lost_labels(pairs: Sequence[Pair]) -> Iterator[Finding]:
    """Yield a finding for each pair in which the candidate loses a label."""
    for pair in pairs:
        if labels := [label for check in pair.fields.values() for label in check.lost_labels]:
            yield LabelsLost(
                backend=pair.candidate.backend, conditions=[pair.candidate], labels=labels
            )
