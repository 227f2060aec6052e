"""One condition of the candidate against its baseline: the checks, and the items that changed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalkit.analysis.figures.classification import valid_rates
from evalkit.analysis.figures.labels import NO_LABEL
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.gate.checks import Rules, check_labels, check_speed, check_validity, differs
from evalkit.analysis.gate.doubts import LabelsLost
from evalkit.analysis.gate.model import Change, Pair
from evalkit.analysis.scoring.backends import ScoredBackend, items_by_id
from evalkit.analysis.scoring.columns import Column, twins
from evalkit.analysis.scoring.mix import source_mix
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.agreement import most_frequent
from evalkit.analysis.stats.intervals import typical
from evalkit.analysis.stats.permutation import Row
from evalkit.record.conditions import Condition
from evalkit.record.reader import StoredRun


class Side(NamedTuple):
    condition: Condition
    columns: Sequence[Column]
    passes: Sequence[ScoredPass]  # a panel's references have none

    @classmethod
    def of(cls, backend: ScoredBackend, condition: Condition) -> "Side":
        return cls(condition, backend.columns[condition], backend.conditions[condition])

    def validity(self) -> list[Row]:
        rows = self.columns[0].rows
        return rows if self.passes else [("given",)] * len(rows)

    def rationale(self, index: int, row: Row, label: str | None) -> str | None:
        if label is None or not self.passes:
            return None
        return self.passes[row.index(label)].rationale(index)


def check_pair(run: StoredRun, before: Side, after: Side, rules: Rules, pairs: int) -> Pair:
    speed, rates = None, (valid_rates(before.passes), valid_rates(after.passes))
    bases = {(one.padded, one.steady) for one in (*before.passes, *after.passes)}
    are_comparable = before.condition.concurrency == 1 or len(bases) == 1
    if rules.max_slowdown is not None:
        speed = check_speed(*rates, rules.max_slowdown, pairs)
        if not are_comparable:
            speed.verdict, speed.comparable = "inconclusive", False
    mix, fields = source_mix(run), list(twins(before.columns, after.columns))
    weights, checks = mix.weights if mix else None, pairs * len(fields)
    pair = Pair(
        baseline=before.condition,
        candidate=after.condition,
        fields={
            new.field.path: check_labels(old.rows, new.rows, rules, checks, weights)
            for old, new in fields
        },
        validity=check_validity(before.validity(), after.validity(), pairs),
        speed=speed,
        passes=(len(before.passes), len(after.passes)),
    )
    if before.passes and are_comparable and not after.condition.load.rate:
        pair.rates = typical(list(rates[0].values())), typical(list(rates[1].values()))
    for check in () if before.passes else pair.fields.values():
        check.mended = 0  # an item without a reference was not invalid
    return pair


def changes_in(run: StoredRun, before: Side, after: Side, *, exact: bool) -> Iterator[Change]:
    for old, new in twins(before.columns, after.columns):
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
    for pair in pairs:
        if labels := [one for check in pair.fields.values() for one in check.lost_labels]:
            yield LabelsLost(
                backend=pair.candidate.backend, conditions=[pair.candidate], labels=labels
            )
