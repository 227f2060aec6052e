"""Compare one condition of the candidate with its baseline, and list the items that changed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from evalkit.analysis.comparison.answers import Column
from evalkit.analysis.comparison.changed_rows import ChangedRow, changed_rows
from evalkit.analysis.comparison.compare import Comparison, compare
from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.gate.checks import (
    Rules,
    SpeedCheck,
    check_labels,
    check_speed,
    check_validity,
)
from evalkit.analysis.gate.model import AccuracyChange, Pair
from evalkit.analysis.gate.sides import Side
from evalkit.data.panel import LoadedPanel
from evalkit.store.reader import StoredRun
from evalkit.text import counted, one_line


def check_pair(panel: LoadedPanel, before: Side, after: Side, rules: Rules, pairs: int) -> Pair:
    """Check the labels, validity and speed of one of the gate's `pairs` of conditions."""
    speed = None
    are_comparable = _have_comparable_rates(before, after)
    if rules.max_slowdown is not None:
        speed = SpeedCheck(verdict="inconclusive", ratio=None, ratio_ci=None)
        if before.rates and after.rates:
            speed = check_speed(before.rates, after.rates, rules.max_slowdown, pairs)
        if not are_comparable:
            speed.verdict = "inconclusive"
            speed.comparable = False
    paths = [new.field.path for _, new in before.table.matched_with(after.table)]
    # Fields that each change few rows can together change many.
    is_joint = len(paths) > 1 and not rules.exact
    checks = pairs * (len(paths) + 1 if is_joint else len(paths))
    sample = FixedSample.of(panel, rules.tolerance)

    def check(fields: list[str]) -> Comparison:
        found = check_labels(before.table, after.table, sample, fields, checks, exact=rules.exact)
        if not before.passes:  # an item without a reference label was not invalid
            return replace(found, mended=0, reference_failed=0)
        if not before.others or rules.exact or found.lost_labels:
            return found
        # A tune's further answers are another setup's, so they can excuse noise but show no change.
        with_others = before.with_others_on(found.differing)
        beyond_noise = check_labels(with_others, after.table, sample, fields, checks)
        return beyond_noise if beyond_noise.verdict == "pass" else found

    pair = Pair(
        baseline=before.condition,
        candidate=after.condition,
        fields={path: check([path]) for path in paths},
        any_field=check(paths) if is_joint else None,
        validity=check_validity(before.validity(), after.validity(), pairs),
        speed=speed,
        accuracy=dict(_accuracy_changes(before, after)),
        passes=(before.table.repeats, after.table.repeats),
    )
    if are_comparable and not after.condition.load.rate:
        pair.pass_rates = before.rates, after.rates
    return pair


def _accuracy_changes(before: Side, after: Side) -> Iterator[tuple[str, AccuracyChange]]:
    """Yield both sides' accuracy on the panel's items, for each field with reference labels."""
    for old, new in before.table.matched_with(after.table) if before.passes else ():
        path = new.field.path
        loss = compare(before.table, after.table, FixedSample(tolerance=1), "accuracy", [path])
        if loss.rows:
            was, now = (_accuracy(side, old.truth) for side in (old, new))
            is_shown = (loss.at_least or 0) > 0 or (loss.at_most or 0) < 0
            yield path, AccuracyChange(baseline=was, candidate=now, beyond_chance=is_shown)


def _accuracy(column: Column, truth: Mapping[str, str]) -> float:
    rows = ((truth[row], labels) for row, labels in column.rows.items() if row in truth)
    return fmean(label == right for right, labels in rows for label in labels)


def _have_comparable_rates(before: Side, after: Side) -> bool:
    """Return whether both sides have rates, and measured them in the same way."""
    bases = {(scored.padded, scored.steady) for scored in (*before.passes, *after.passes)}
    is_alone = before.condition.concurrency == after.condition.concurrency == 1
    return bool(before.rates and after.rates) and (is_alone or len(bases) == 1)


def changes_in(
    run: StoredRun, before: Side, after: Side, pair: Pair, *, exact: bool
) -> Iterator[ChangedRow]:
    """Yield the items whose most frequent label changed or, if `exact`, whose labels differ."""
    for old, new in before.table.matched_with(after.table):
        for row in changed_rows(run, (old, new), sorted(pair.fields[new.field.path].differing)):
            was, now = row.usual_labels
            if exact or was != now:
                yield row


def lost_label_findings(pairs: Sequence[Pair]) -> Iterator[Finding]:
    """Yield a finding for each pair in which the candidate loses a label."""
    for pair in pairs:
        lost = "; ".join(
            f"{label.label} lost {label.lost} of {counted(label.items, 'item')}"
            for check in pair.fields.values()
            for label in check.lost_labels
        )
        if lost:
            yield Finding.at([pair.candidate], "label_lost", one_line(lost, 600))
