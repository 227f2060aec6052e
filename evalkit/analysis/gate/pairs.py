"""Compare one condition of the candidate with its baseline, and list the items that changed."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from evalkit.analysis.comparison.fixed_sample import FixedSample
from evalkit.analysis.comparison.rule import PairedField
from evalkit.analysis.figures.accuracy import NO_LABEL
from evalkit.analysis.figures.classification import valid_rates
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.gate.checks import Rules, check_labels, check_speed, check_validity, differs
from evalkit.analysis.gate.findings import LabelsLost
from evalkit.analysis.gate.model import Change, Pair
from evalkit.analysis.scoring.backends import ScoredBackend, items_by_id
from evalkit.analysis.scoring.columns import Column, matching_fields
from evalkit.analysis.scoring.mix import source_mix
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.agreement import Row, most_frequent
from evalkit.analysis.stats.intervals import mean_rate
from evalkit.store.conditions import Condition
from evalkit.store.reader import StoredRun


class Side(NamedTuple):
    """The labels and passes of one condition, in the baseline or in the candidate."""

    condition: Condition
    columns: Sequence[Column]
    passes: Sequence[ScoredPass]  # a panel's references have none

    @classmethod
    def of(cls, backend: ScoredBackend, condition: Condition) -> "Side":
        """Return the side for one of a backend's conditions."""
        return cls(condition, backend.columns[condition], backend.conditions[condition])

    def validity(self) -> list[Row]:
        """Return each item's answers, with None for invalid ones.

        A panel's references are all valid.
        """
        rows = self.columns[0].rows
        return rows if self.passes else [("given",)] * len(rows)

    def rationale(self, index: int, row: Row, label: str | None) -> str | None:
        """Return the rationale from the first pass that gave item `index` this label."""
        if label is None or not self.passes:
            return None
        return self.passes[row.index(label)].rationale(index)


def check_pair(run: StoredRun, before: Side, after: Side, rules: Rules, pairs: int) -> Pair:
    """Check the labels, validity and speed of one of the gate's `pairs` of conditions."""
    speed, rates = None, (valid_rates(before.passes), valid_rates(after.passes))
    bases = {(scored.padded, scored.steady) for scored in (*before.passes, *after.passes)}
    are_comparable = before.condition.concurrency == 1 or len(bases) == 1
    if rules.max_slowdown is not None:
        speed = check_speed(*rates, rules.max_slowdown, pairs)
        if not are_comparable:
            speed.verdict, speed.comparable = "inconclusive", False
    fields = [
        PairedField(new.field, old.rows, new.rows)
        for old, new in matching_fields(before.columns, after.columns)
    ]
    # Fields that each change few rows can together change many.
    is_joint = len(fields) > 1 and not rules.exact
    checks = pairs * (len(fields) + 1 if is_joint else len(fields))
    sample = FixedSample.of(source_mix(run.panel), rules.tolerance)
    check = partial(check_labels, sample=sample, checks=checks, exact=rules.exact)
    pair = Pair(
        baseline=before.condition,
        candidate=after.condition,
        fields={paired.field.path: check([paired]) for paired in fields},
        any_field=check(fields) if is_joint else None,
        validity=check_validity(before.validity(), after.validity(), pairs),
        speed=speed,
        passes=(len(before.passes), len(after.passes)),
    )
    if before.passes and are_comparable and not after.condition.load.rate:
        pair.rates = mean_rate(list(rates[0].values())), mean_rate(list(rates[1].values()))
    for result in () if before.passes else filter(None, [*pair.fields.values(), pair.any_field]):
        result.mended = result.baseline_failed = 0  # an item without a reference was not invalid
    return pair


def changes_in(run: StoredRun, before: Side, after: Side, *, exact: bool) -> Iterator[Change]:
    """Yield the items whose most frequent label changed or, if `exact`, whose labels differ."""
    for old, new in matching_fields(before.columns, after.columns):
        for index, (item, was, now) in enumerate(
            zip(items_by_id(run), old.rows, new.rows, strict=True)
        ):
            usual = most_frequent(was), max(now, key=now.count)
            if differs(was, now) and (exact or usual[0] != usual[1]):
                yield Change(
                    id=item.id,
                    condition=after.condition,
                    field=new.field.path,
                    steady=set(was).isdisjoint(now),
                    text=item.text,
                    reference=old.references[index] if before.passes else None,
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
