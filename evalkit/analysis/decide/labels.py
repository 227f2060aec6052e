"""What a condition's labels cost: against the most accurate one, or else against the baseline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

from evalkit.analysis.decide.model import Objection
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.labels import LabelsDiffer, PanelTooSmall
from evalkit.analysis.scoring.columns import Column, lacking, twins
from evalkit.analysis.stats.change import label_change
from evalkit.analysis.stats.shares import items_to_settle, tango
from evalkit.record.conditions import Condition

_ALPHA = 0.05


def _different(ours: Column, theirs: Column) -> int:
    pairs = zip(ours.usual, theirs.usual, strict=True)
    return sum(a != b and None not in (a, b) for a, b in pairs)


@dataclass(frozen=True)
class LabelJudge:
    columns: Mapping[Condition, Sequence[Column]]  # published figures have none
    baseline: Condition | None
    tolerance: float

    def objections(self, rivals: Sequence[Condition]) -> dict[Condition, list[Objection]]:
        """To each of the conditions that meet every other limit."""
        rivals = [one for one in rivals if one in self.columns]
        # The best of many is partly luck, so the chance of a false alarm is shared among them.
        distinct = {tuple(tuple(column.usual) for column in self.columns[one]) for one in rivals}
        fields = max((len(self.columns[one]) for one in rivals), default=1)
        alpha = _ALPHA / max((len(distinct) - 1) * fields, 2)
        return {one: list(self._objections(one, rivals, alpha)) for one in rivals}

    def findings(self, winner: Condition, rivals: Sequence[Condition]) -> Iterator[Finding]:
        if winner not in self.columns:
            return
        if self.baseline:
            pairs = twins(self.columns[winner], self.columns[self.baseline])
            if different := {a.field.path: n for a, b in pairs if (n := _different(a, b))}:
                items = len(self.columns[winner][0].usual)
                yield LabelsDiffer(
                    backend=winner.backend,
                    conditions=[winner],
                    baseline=self.baseline,
                    items=items,
                    different=different,
                )
        for ours, against, theirs in self._contests(winner, rivals):
            if _different(ours, theirs) and (doubt := self._doubt(winner, ours, against, theirs)):
                yield doubt
                return

    def _contests(
        self, condition: Condition, rivals: Sequence[Condition]
    ) -> Iterator[tuple[Column, Condition, Column]]:
        """Each of its fields that is judged, and whose field it is held to."""
        own = self.columns[condition]
        for ours, theirs in twins(own, self.columns[self.baseline]) if self.baseline else ():
            if self.baseline and not ours.referenced:
                yield ours, self.baseline, theirs
        best: dict[str, tuple[Column, Condition, Column]] = {}
        for rival in rivals:
            for ours, theirs in twins(own, self.columns[rival]):
                path = ours.field.path
                if (
                    ours.referenced
                    and theirs.referenced
                    and (path not in best or theirs.accuracy > best[path][2].accuracy)
                ):
                    best[path] = ours, rival, theirs
        yield from best.values()

    def _objections(
        self, condition: Condition, rivals: Sequence[Condition], alpha: float
    ) -> Iterator[Objection]:
        for gone in (
            lacking(self.columns[condition], self.columns[self.baseline]) if self.baseline else ()
        ):
            if self.tolerance < 1:
                yield Objection("lacks", None, 0, gone.field.path)
        several = len(self.columns[condition]) > 1
        for ours, against, theirs in self._contests(condition, rivals):
            field = ours.field.path if several else None
            if ours.referenced:
                if round(theirs.accuracy - ours.accuracy, 9) > self.tolerance:
                    z = NormalDist().inv_cdf(1 - alpha)
                    if tango(*ours.gains_and_losses(theirs), ours.referenced, z)[1] < 0:
                        yield Objection(
                            "less_accurate", ours.accuracy, theirs.accuracy, field, against
                        )
            elif (share := _different(ours, theirs) / len(ours.usual)) > self.tolerance:
                change = label_change(theirs.rows, ours.rows, alpha)
                chances = [p for p in (change.p_value, change.noisier_p_value) if p is not None]
                shown = min(chances) <= alpha if chances else change.lower > self.tolerance
                if shown and change.effect > self.tolerance:
                    yield Objection("changed", share, self.tolerance, field, against)

    def _doubt(
        self, winner: Condition, ours: Column, against: Condition, theirs: Column
    ) -> Finding | None:
        items = ours.referenced or len(ours.usual)
        gains, losses = (
            ours.gains_and_losses(theirs) if ours.referenced else (0, _different(ours, theirs))
        )
        low, at_most = tango(losses, gains, items)
        if at_most <= self.tolerance or low > self.tolerance:
            return None
        return PanelTooSmall(
            backend=winner.backend,
            conditions=[winner],
            against=against,
            measure="accuracy" if ours.referenced else "labels",
            loss=(losses - gains) / items,
            at_most=at_most,
            items_needed=items_to_settle(gains, losses, items, self.tolerance),
        )
