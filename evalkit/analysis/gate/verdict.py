"""The gate: did the candidate run change the baseline run's labels, validity or speed?"""

from collections.abc import Iterator

import msgspec

from evalkit.analysis.figures.classification import valid_rates
from evalkit.analysis.figures.labels import NO_LABEL, item_text
from evalkit.analysis.gate.checks import (
    Check,
    GateVerdict,
    LabelCheck,
    Rules,
    SpeedCheck,
    ValidityCheck,
    check_labels,
    check_speed,
    check_validity,
    differs,
    worst,
)
from evalkit.analysis.gate.differences import server_differences, task_differences
from evalkit.analysis.model import Finding
from evalkit.analysis.scoring.backends import (
    ScoredBackend,
    ScoredPass,
    items_by_id,
    require_same_items,
    score,
)
from evalkit.analysis.scoring.outcomes import rationale_of
from evalkit.analysis.stats.change import Row
from evalkit.errors import InputError
from evalkit.record.reader import StoredRun
from evalkit.text import counted, sentence


class Pair(msgspec.Struct, kw_only=True):
    baseline: str
    candidate: str
    concurrency: int
    labels: LabelCheck
    validity: ValidityCheck
    speed: SpeedCheck | None

    @property
    def checks(self) -> list[Check]:
        return [check for check in (self.labels, self.validity, self.speed) if check]


class Change(msgspec.Struct, kw_only=True):
    id: str
    backend: str
    concurrency: int
    text: str
    before: list[str]  # its label in each pass
    after: list[str]
    before_rationale: str | None
    after_rationale: str | None


class Gate(msgspec.Struct, kw_only=True):
    verdict: GateVerdict
    reason: str
    simulated: bool
    changed: list[str]
    changes: list[Change]
    pairs: list[Pair]
    unmeasured: list[str]  # conditions that the candidate planned, and did not finish
    differences: list[str]
    notes: list[str]
    findings: list[Finding]
    rules: Rules


def gate(baseline: StoredRun, candidate: StoredRun, rules: Rules) -> Gate:
    if baseline.panel is None or candidate.panel is None:
        raise InputError("the gate compares labels, and a decode run has none")
    require_same_items([baseline, candidate])
    before, after = score([baseline]), score([candidate])
    backends = list(_pair_backends(before, after))
    shared = [(a, b, c) for a, b in backends for _, c in a.conditions if (0, c) in b.conditions]
    unmeasured = [
        f"{b.name} at concurrency {level}"
        for a, b in backends
        for _, level in a.conditions
        if len(b.conditions.get((0, level), ())) < b.run.manifest.race.repeats
        and (level in b.server.levels or not b.server.ready)
    ]
    if not shared and not unmeasured:
        raise InputError(
            "the runs share no backend and concurrency: the baseline has "
            f"{_listed(before)}; the candidate has {_listed(after)}"
        )
    pairs = [_check(a, b, level, rules, len(shared)) for a, b, level in shared]
    changes = [one for a, b, level in shared for one in _changes(a, b, level, rules.exact)]
    verdict, reason = _conclude(pairs, unmeasured)
    differences, findings = task_differences(baseline, candidate)
    return Gate(
        verdict=verdict,
        reason=reason,
        simulated=any(entrant.simulated for pair in backends for entrant in pair),
        changed=sorted({change.id for change in changes}),
        changes=changes,
        pairs=pairs,
        unmeasured=unmeasured,
        differences=[
            *(one for a, b in backends for one in server_differences(a, b)),
            *differences,
        ],
        notes=list(_notes(before, shared)),
        findings=findings,
        rules=rules,
    )


def _pair_backends(
    before: list[ScoredBackend], after: list[ScoredBackend]
) -> Iterator[tuple[ScoredBackend, ScoredBackend]]:
    if len(before) == len(after) == 1:
        yield before[0], after[0]
    else:
        yield from ((a, b) for a in before for b in after if a.name == b.name)


def _listed(entrants: list[ScoredBackend]) -> str:
    levels = {e.name: ", ".join(str(level) for _, level in e.conditions) for e in entrants}
    return " and ".join(f"{name} at {text or 'no level'}" for name, text in levels.items())


def _rows(passes: list[ScoredPass]) -> list[Row]:
    return list(zip(*(one.labels for one in passes), strict=True))


def _check(a: ScoredBackend, b: ScoredBackend, level: int, rules: Rules, pairs: int) -> Pair:
    before, after = _rows(a.at(level)), _rows(b.at(level))
    speed = None
    if rules.max_slowdown is not None:
        rates = valid_rates(a.at(level)), valid_rates(b.at(level))
        speed = check_speed(*rates, rules.max_slowdown, pairs)
        if level > 1 and a.run.manifest.race.method != b.run.manifest.race.method:
            speed.verdict = "inconclusive"
            speed.reason = "rates from the steady and the batch method cannot be compared"
    return Pair(
        baseline=a.name,
        candidate=b.name,
        concurrency=level,
        labels=check_labels(before, after, rules, pairs),
        validity=check_validity(before, after, pairs),
        speed=speed,
    )


def _changes(a: ScoredBackend, b: ScoredBackend, level: int, exact: bool) -> Iterator[Change]:
    sides = a.at(level), b.at(level)
    rows = zip(items_by_id(a.run), *map(_rows, sides), strict=True)
    for index, (item, before, after) in enumerate(rows):
        usual = [max(row, key=row.count) for row in (before, after)]
        if not differs(before, after) or not (exact or usual[0] != usual[1]):
            continue
        rationales = [
            None if label is None else rationale_of(passes[row.index(label)].responses[index].text)
            for label, row, passes in zip(usual, (before, after), sides, strict=True)
        ]
        yield Change(
            id=item.id,
            backend=b.name,
            concurrency=level,
            text=item_text(item.fields),
            before=[NO_LABEL if label is None else label for label in before],
            after=[NO_LABEL if label is None else label for label in after],
            before_rationale=rationales[0],
            after_rationale=rationales[1],
        )


def _conclude(pairs: list[Pair], unmeasured: list[str]) -> tuple[GateVerdict, str]:
    verdict = worst(check.verdict for pair in pairs for check in pair.checks)
    if unmeasured and verdict != "fail":
        return "inconclusive", f"The candidate did not finish {', '.join(unmeasured)}."
    deciding = [pair for pair in pairs if any(check.verdict == verdict for check in pair.checks)]
    if verdict == "pass" and len(pairs) > 1:
        return verdict, f"Every check passes in all {len(pairs)} conditions."
    first = deciding[0]
    reasons = "; ".join(check.reason for check in first.checks if check.verdict == verdict)
    more = f" So it is in {counted(len(deciding) - 1, 'more condition')}." if deciding[1:] else ""
    return verdict, sentence(
        f"for {first.candidate} at concurrency {first.concurrency}, {reasons}"
    ) + more


def _notes(
    before: list[ScoredBackend], shared: list[tuple[ScoredBackend, ScoredBackend, int]]
) -> Iterator[str]:
    compared = {(a.name, level) for a, _, level in shared}
    for entrant in before:
        if levels := [str(c) for _, c in entrant.conditions if (entrant.name, c) not in compared]:
            yield f"Not compared: {entrant.name} at concurrency {', '.join(levels)}."
    if any(len(a.at(level)) == len(b.at(level)) == 1 for a, b, level in shared):
        yield "With one pass a side, the backend's own noise is unknown."
    elif not all(a.backend.managed and b.backend.managed for a, b, _ in shared):
        yield (
            "evalkit did not restart the servers between passes, so noise that is fixed for each "
            "server start counts as change."
        )
