"""Give a gate's verdict on paired conditions, and gate a run against a panel's references."""

from collections.abc import Collection

from evalkit.analysis.comparison.compare import worst_verdict
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.gate.checks import Rules
from evalkit.analysis.gate.findings import Doubt, doubts_on_backend
from evalkit.analysis.gate.model import Gate
from evalkit.analysis.gate.pairs import changes_in, check_pair, lost_label_findings
from evalkit.analysis.gate.sides import Side
from evalkit.analysis.scoring.backends import (
    ScoredBackend,
    require_a_race,
    score,
)
from evalkit.data.panel import LoadedPanel
from evalkit.errors import InputError, suggest
from evalkit.store.conditions import Condition
from evalkit.store.reader import StoredRun

REFERENCES = "the panel"


def gate_on_references(
    panel: LoadedPanel, candidate: StoredRun, rules: Rules, only: Collection[str] = ()
) -> Gate:
    """Compare a run with the panel's reference labels, such as last month's in production."""
    require_a_race(candidate)
    if candidate.manifest.items_digest != panel.origin.digest:
        raise InputError(f"{candidate.folder} was not raced on the items of {panel.folder}")
    if rules.max_slowdown is not None:
        raise InputError("a panel has no speed to compare: leave out --max-slowdown")
    if not panel.references:
        raise InputError(f"{panel.folder} has no reference labels: freeze it with --label")
    after = select_backends(score([candidate]), only)
    sides = [
        (Side.of_references(panel, condition.on(REFERENCES)), Side.of(backend, condition))
        for backend in after
        for condition in backend.conditions
    ]
    sides, unmeasured = without_unasked_items(sides)
    unmeasured += [
        condition
        for backend in after
        for condition in backend.planned
        if is_unfinished(backend, condition)
    ]
    doubts = [doubt for backend in after for doubt in doubts_on_backend(backend)]
    if not (sides or unmeasured or doubts):
        raise InputError(f"{candidate.folder} has no finished pass")
    result = build_gate(candidate, panel, sides, rules, unmeasured, doubts)
    result.baseline_name = REFERENCES
    result.simulated = any(backend.simulated for backend in after)
    result.against = "panel"
    return result


def without_unasked_items(
    sides: list[tuple[Side, Side]],
) -> tuple[list[tuple[Side, Side]], list[Condition]]:
    """Return the pairs whose requests all reached a model, and the conditions of the rest.

    An item that reached no model must not count as a changed label.
    """
    partly = [new.condition for old, new in sides if old.has_unasked_items or new.has_unasked_items]
    return [(old, new) for old, new in sides if new.condition not in partly], partly


def build_gate(
    run: StoredRun,
    panel: LoadedPanel,
    sides: list[tuple[Side, Side]],
    rules: Rules,
    unmeasured: list[Condition],
    doubts: list[Doubt],
) -> Gate:
    """Check every pair, and give the verdict. Missing fields are added to `doubts`."""
    pairs = [check_pair(panel, *both, rules, len(sides)) for both in sides]
    changes = [
        change
        for both, pair in zip(sides, pairs, strict=True)
        for change in changes_in(run, *both, pair, exact=rules.exact)
    ]
    for old, new in sides:
        if gone := old.table.missing_from(new.table):
            clause = f"its answers have no {', '.join(gone)}"
            missing = Finding.at([new.condition], "missing_field", clause)
            doubts.append(Doubt("candidate", missing))
    verdict = worst_verdict([check.verdict for pair in pairs for check in pair.checks])
    return Gate(
        verdict="inconclusive" if (unmeasured or doubts) and verdict != "fail" else verdict,
        candidate_name=run.name,
        items=len(panel.items),
        candidate_items=len(run.panel.items) if run.panel else 0,
        changed=sorted({change.id for change in changes}),
        changes=changes,
        pairs=pairs,
        unmeasured=unmeasured,
        doubts=doubts,
        noise_known=all(max(pair.passes) > 1 for pair in pairs),
        findings=[*(doubt.finding for doubt in doubts), *lost_label_findings(pairs)],
        rules=rules,
        settings=run.manifest.settings,
    )


def select_backends(backends: list[ScoredBackend], only: Collection[str]) -> list[ScoredBackend]:
    """Select the backends named in `only`, or all. A name selects all of its settings."""
    names = {
        backend.name: {backend.name, backend.setting.backend if backend.setting else backend.name}
        for backend in backends
    }
    for name in set(only).difference(*names.values()):
        raise InputError(f"there is no backend {name!r} to compare; {suggest(name, names)}")
    return [backend for backend in backends if not only or names[backend.name].intersection(only)]


def is_unfinished(backend: ScoredBackend, condition: Condition) -> bool:
    """Return whether a backend was due to measure a condition and lacks some of its passes."""
    planned = condition in backend.planned or not backend.facts.ready
    return planned and backend.finished(condition) < backend.run.manifest.race.repeats
