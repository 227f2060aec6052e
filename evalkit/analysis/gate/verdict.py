"""The gate: did the candidate run change the baseline run's labels, validity or speed?"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from evalkit.analysis.figures.classification import valid_rates
from evalkit.analysis.figures.labels import NO_LABEL, item_text
from evalkit.analysis.gate.checks import (
    Rules,
    check_labels,
    check_speed,
    check_validity,
    differs,
    worst,
)
from evalkit.analysis.gate.differences import AskedOtherwise, server_differences, task_differences
from evalkit.analysis.gate.doubts import LabelsLost, doubts_about
from evalkit.analysis.gate.model import Change, Gate, Pair
from evalkit.analysis.scoring.backends import (
    ScoredBackend,
    items_by_id,
    require_same_items,
    score,
)
from evalkit.analysis.scoring.mix import source_mix
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.agreement import most_frequent
from evalkit.analysis.stats.permutation import Row
from evalkit.errors import InputError, suggest
from evalkit.record.conditions import Condition
from evalkit.record.reader import StoredRun
from evalkit.task.answers import rationale_of


class _Twins(NamedTuple):
    """One of the baseline's conditions, and the same on the candidate's backend."""

    old: ScoredBackend
    new: ScoredBackend
    baseline: Condition
    candidate: Condition

    @property
    def before(self) -> list[ScoredPass]:
        return self.old.conditions[self.baseline]

    @property
    def after(self) -> list[ScoredPass]:
        return self.new.conditions.get(self.candidate, [])

    @property
    def unfinished(self) -> bool:
        planned = self.candidate in self.new.planned or not self.new.facts.ready
        return planned and self.new.finished(self.candidate) < self.new.run.manifest.race.repeats


def gate(
    baseline: StoredRun, candidate: StoredRun, rules: Rules, only: Collection[str] = ()
) -> Gate:
    """`only` names the baseline's backends to compare, where not all are wanted."""
    if baseline.panel is None or candidate.panel is None:
        raise InputError("the gate compares labels, and a decode run has none")
    require_same_items([baseline, candidate])
    before, after = score([baseline]), score([candidate])
    for name in set(only) - set(baseline.manifest.backends):
        raise InputError(
            f"the baseline has no backend {name!r}; {suggest(name, baseline.manifest.backends)}"
        )
    before = [one for one in before if not only or one.name in only]
    backends = list(_pair_backends(before, after))
    twins = [
        _Twins(a, b, condition, condition.on(b.name))
        for a, b in backends
        for condition in a.conditions
    ]
    shared = [one for one in twins if one.after]
    unmeasured = [one.candidate for one in twins if one.unfinished]
    if not shared and not unmeasured:
        raise InputError(
            "the runs share no backend and concurrency: the baseline has "
            f"{_listed(before)}; the candidate has {_listed(after)}"
        )
    pairs = [_check(one, rules, len(shared)) for one in shared]
    changes = [change for one in shared for change in _changes(one, rules.exact)]
    verdict = worst(check.verdict for pair in pairs for check in pair.checks)
    differences = list(task_differences(baseline, candidate))
    doubts = list(doubts_about(before, backends))
    lost = [
        LabelsLost(backend=pair.candidate.backend, conditions=[pair.candidate], labels=labels)
        for pair in pairs
        if (labels := pair.labels.lost_labels)
    ]
    compared = {one.baseline for one in shared}
    return Gate(
        verdict="inconclusive" if (unmeasured or doubts) and verdict != "fail" else verdict,
        simulated=any(backend.simulated for pair in backends for backend in pair),
        changed=sorted({change.id for change in changes}),
        changes=changes,
        pairs=pairs,
        unmeasured=unmeasured,
        doubts=doubts,
        differences=[
            *(one for a, b in backends for one in server_differences(a, b)),
            *differences,
        ],
        not_compared=[one for old in before for one in old.conditions if one not in compared],
        noise_known=not any(len(one.before) == len(one.after) == 1 for one in shared),
        servers_restarted=all(one.old.config.managed and one.new.config.managed for one in shared),
        findings=[
            *(doubt.finding for doubt in doubts),
            *lost,
            *([AskedOtherwise(differences=differences)] if differences else []),
        ],
        rules=rules,
    )


def _pair_backends(
    before: list[ScoredBackend], after: list[ScoredBackend]
) -> Iterator[tuple[ScoredBackend, ScoredBackend]]:
    if len(before) == len(after) == 1:
        yield before[0], after[0]
    else:
        yield from ((a, b) for a in before for b in after if a.name == b.name)


def _listed(backends: list[ScoredBackend]) -> str:
    levels = {e.name: ", ".join(str(one.concurrency) for one in e.conditions) for e in backends}
    return " and ".join(f"{name} at {text or 'no level'}" for name, text in levels.items())


def _rows(passes: list[ScoredPass]) -> list[Row]:
    return list(zip(*(one.labels for one in passes), strict=True))


def _check(twins: _Twins, rules: Rules, pairs: int) -> Pair:
    before, after = _rows(twins.before), _rows(twins.after)
    speed = None
    if rules.max_slowdown is not None:
        rates = valid_rates(twins.before), valid_rates(twins.after)
        speed = check_speed(*rates, rules.max_slowdown, pairs)
        bases = {(one.padded, one.steady) for one in (*twins.before, *twins.after)}
        if twins.baseline.concurrency > 1 and len(bases) > 1:
            speed.verdict, speed.comparable = "inconclusive", False
    mix = source_mix(twins.old.run)
    return Pair(
        baseline=twins.baseline,
        candidate=twins.candidate,
        labels=check_labels(before, after, rules, pairs, mix.weights if mix else None),
        validity=check_validity(before, after, pairs),
        speed=speed,
    )


def _changes(twins: _Twins, exact: bool) -> Iterator[Change]:
    sides = twins.before, twins.after
    rows = zip(items_by_id(twins.old.run), *map(_rows, sides), strict=True)
    for index, (item, before, after) in enumerate(rows):
        usual = [most_frequent(before), max(after, key=after.count)]
        if not differs(before, after) or not (exact or usual[0] != usual[1]):
            continue
        rationales = [
            None
            if label is None
            else rationale_of(passes[row.index(label)].results[index].response.text)
            for label, row, passes in zip(usual, (before, after), sides, strict=True)
        ]
        yield Change(
            id=item.id,
            condition=twins.candidate,
            text=item_text(item.fields),
            before=[NO_LABEL if label is None else label for label in before],
            after=[NO_LABEL if label is None else label for label in after],
            before_rationale=rationales[0],
            after_rationale=rationales[1],
        )
