"""The steps of `gate`: pair a run's conditions with a baseline's, compare them, give a verdict."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product
from statistics import fmean

from evalkit.analysis.answers import ChangedRow, Column, changed_rows
from evalkit.analysis.backends import ScoredBackend, require_a_race, require_same_items, score
from evalkit.analysis.compare import Comparison, compare, worst_verdict
from evalkit.analysis.finding import Finding
from evalkit.analysis.findings.measurement import id_findings
from evalkit.analysis.fixed_sample import FixedSample
from evalkit.data.panel import LoadedPanel, fields_by_id
from evalkit.errors import InputError, suggest
from evalkit.store.race import Condition
from evalkit.store.reader import StoredRun
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import counted, one_line
from evalkit.verbs.gate.result import (
    AccuracyChange,
    Doubt,
    Gate,
    Pair,
    Rules,
    SpeedCheck,
    check_labels,
    check_speed,
    check_validity,
    doubts_on_backend,
    doubts_on_pairs,
    load_differences,
    server_differences,
    task_differences,
)
from evalkit.verbs.gate.sides import Side, first_answers
from evalkit.verbs.tune.result import Tuning, analyse_tune

_PANEL_NAME = "the panel"


def _check_pair(panel: LoadedPanel, before: Side, after: Side, rules: Rules, pairs: int) -> Pair:
    """Check the labels, validity and speed of one of the gate's `pairs` of conditions."""
    speed = None
    are_comparable = _have_comparable_rates(before, after)
    if rules.max_slowdown is not None and not (before.is_recorded or after.is_recorded):
        speed = SpeedCheck(verdict="inconclusive", ratio=None, ratio_ci=None)
        if before.rates and after.rates:
            speed = check_speed(before.rates, after.rates, rules.max_slowdown, pairs)
        if not are_comparable:
            speed.verdict = "inconclusive"
            speed.comparable = False
    paths = [new.field.path for _, new in before.table.matched_with(after.table)]
    # Fields that each change few rows can together change many.
    is_joint = len(paths) > 1 and not rules.exact
    checks = pairs * len(paths)
    if is_joint:
        checks += pairs
    sample = FixedSample.of(panel, rules.tolerance)

    def check(fields: list[str]) -> Comparison:
        found = check_labels(before.table, after.table, sample, fields, checks, exact=rules.exact)
        if not before.passes:  # an item without a reference label was not invalid
            return replace(found, mended=0, reference_failed=0)
        if not before.second_answers or rules.exact or found.lost_labels:
            return found
        # A tune's second answers come from another setup, so they may only turn a check to a pass.
        extended = before.with_second_answers(found.differing)
        beyond_noise = check_labels(extended, after.table, sample, fields, checks)
        return beyond_noise if beyond_noise.verdict == "pass" else found

    pair = Pair(
        baseline=before.condition,
        candidate=after.condition,
        fields={path: check([path]) for path in paths},
        validity=check_validity(before.validity_rows(), after.validity_rows(), pairs),
        speed=speed,
        accuracy=dict(_accuracy_changes(before, after)),
        passes=(before.table.repeats, after.table.repeats),
    )
    if is_joint:
        pair.any_field = check(paths)
    if are_comparable and not after.condition.load.rate:
        pair.pass_rates = before.rates, after.rates
    return pair


def _accuracy_changes(before: Side, after: Side) -> Iterator[tuple[str, AccuracyChange]]:
    """Yield both sides' accuracy on the panel's items, for each field with reference labels."""
    if not before.passes:  # the baseline is the reference labels themselves
        return
    for old, new in before.table.matched_with(after.table):
        path = new.field.path
        loss = compare(before.table, after.table, FixedSample(tolerance=1), "accuracy", [path])
        if loss.rows:
            was, now = (_accuracy(side, old.truth) for side in (old, new))
            is_shown = (loss.at_least or 0) > 0 or (loss.at_most or 0) < 0
            yield path, AccuracyChange(baseline=was, candidate=now, beyond_chance=is_shown)


def _accuracy(column: Column, truth: Mapping[str, str]) -> float:
    """Return the share of a column's answers, over all passes, that match `truth`."""
    rows = ((truth[row], labels) for row, labels in column.rows.items() if row in truth)
    return fmean(label == right for right, labels in rows for label in labels)


def _have_comparable_rates(before: Side, after: Side) -> bool:
    """Return whether both sides have rates, and measured them in the same way."""
    bases = {(scored.padded, scored.steady) for scored in (*before.passes, *after.passes)}
    is_alone = before.condition.concurrency == after.condition.concurrency == 1
    return bool(before.rates and after.rates) and (is_alone or len(bases) == 1)


def _changed_items(
    run: StoredRun, before: Side, after: Side, pair: Pair, *, exact: bool
) -> Iterator[ChangedRow]:
    """Yield the items whose most frequent label changed or, if `exact`, whose labels differ."""
    for old, new in before.table.matched_with(after.table):
        for row in changed_rows(run, (old, new), pair.fields[new.field.path].differing):
            was, now = row.usual_labels
            if exact or was != now:
                yield row


def _lost_label_findings(pairs: Sequence[Pair]) -> Iterator[Finding]:
    """Yield a finding for each pair in which the candidate loses a label."""
    for pair in pairs:
        lost = "; ".join(
            f"{label.label} lost {label.lost} of {counted(label.items, 'item')}"
            for check in pair.fields.values()
            for label in check.lost_labels
        )
        if lost:
            yield Finding.at([pair.candidate], "label_lost", one_line(lost, 600))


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
    after = _select_backends(score([candidate]), only)
    sides = [
        (Side.of_references(panel, condition.on(_PANEL_NAME)), Side.of(backend, condition))
        for backend in after
        for condition in backend.ways_to_label
    ]
    unmeasured = [
        condition
        for backend in after
        for condition in backend.planned
        if is_unfinished(backend, condition)
    ]
    doubts = [doubt for backend in after for doubt in doubts_on_backend(backend)]
    if not (sides or unmeasured or doubts):
        raise InputError(f"{candidate.folder} has no finished pass")
    result = build_gate(candidate, panel, sides, rules, unmeasured, doubts)
    result.baseline_name = _PANEL_NAME
    result.simulated = any(backend.simulated for backend in after)
    result.against = "panel"
    return result


def _answered_by(sides: Iterable[Side], panel: LoadedPanel) -> LoadedPanel:
    """Return a panel with only the items that every recorded pass of these sides has."""
    passes = (scored for side in sides if side.is_recorded for scored in side.passes)
    answered = [{result.id for result in scored.results} for scored in passes]
    items = [item for item in panel.items if all(item.id in ids for ids in answered)]
    if not items:
        raise InputError("no item has a recorded answer in every run, so none can be compared")
    return replace(panel, items=items)


def _without_shared_recordings(
    before: list[ScoredBackend], after: list[ScoredBackend]
) -> tuple[list[ScoredBackend], list[ScoredBackend]]:
    """Leave out of each run the recorded answers that both have, unless it has nothing else."""
    digests = [{one.recording.digest for one in run if one.recording} for run in (before, after)]
    shared = digests[0] & digests[1]

    def others(run: list[ScoredBackend]) -> list[ScoredBackend]:
        return [one for one in run if not (one.recording and one.recording.digest in shared)] or run

    return others(before), others(after)


def build_gate(
    run: StoredRun,
    panel: LoadedPanel,
    sides: list[tuple[Side, Side]],
    rules: Rules,
    unmeasured: list[Condition],
    doubts: list[Doubt],
) -> Gate:
    """Check every pair, and give the verdict. Missing fields are added to `doubts`.

    A pair with an item that reached no model is unmeasured, as that item is no changed label.
    """
    unasked = [
        new.condition for old, new in sides if old.has_unasked_items or new.has_unasked_items
    ]
    sides = [(old, new) for old, new in sides if new.condition not in unasked]
    unmeasured = list(dict.fromkeys([*unmeasured, *unasked]))
    panels = [_answered_by(both, panel) for both in sides]
    sides = [(old.on(own), new.on(own)) for (old, new), own in zip(sides, panels, strict=True)]
    pairs = [
        _check_pair(own, *both, rules, len(sides)) for both, own in zip(sides, panels, strict=True)
    ]
    changes = [
        change
        for both, pair in zip(sides, pairs, strict=True)
        for change in _changed_items(run, *both, pair, exact=rules.exact)
    ]
    for old, new in sides:
        if gone := old.table.missing_from(new.table):
            clause = f"its answers have no {', '.join(gone)}"
            missing = Finding.at([new.condition], "missing_field", clause)
            doubts.append(Doubt("candidate", missing))
    verdict = worst_verdict([check.verdict for pair in pairs for check in pair.checks])
    if verdict == "pass" and (unmeasured or doubts):
        verdict = "inconclusive"
    return Gate(
        verdict=verdict,
        candidate_name=run.name,
        items=max(len(own.items) for own in panels or [panel]),
        candidate_items=len(run.panel.items) if run.panel else 0,
        changed=sorted({change.id for change in changes}),
        changes=changes,
        recorded=sorted({side.condition.backend for side in chain(*sides) if side.is_recorded}),
        pairs=pairs,
        unmeasured=unmeasured,
        doubts=doubts,
        noise_known=all(max(pair.passes) > 1 for pair in pairs),
        findings=[*(doubt.finding for doubt in doubts), *_lost_label_findings(pairs)],
        rules=rules,
        settings=run.manifest.settings,
    )


def _select_backends(backends: list[ScoredBackend], only: Collection[str]) -> list[ScoredBackend]:
    """Select the backends named in `only`, or all. A name selects all of its settings."""
    names = {backend.name: {backend.name} for backend in backends}
    for backend in backends:
        if backend.setting:
            names[backend.name].add(backend.setting.backend)
    for name in set(only).difference(*names.values()):
        raise InputError(f"there is no backend {name!r} to compare; {suggest(name, names)}")
    return [backend for backend in backends if not only or names[backend.name].intersection(only)]


def is_unfinished(backend: ScoredBackend, condition: Condition) -> bool:
    """Return whether a backend was due to measure a condition and lacks some of its passes."""
    planned = condition in backend.planned or not backend.facts.ready
    return planned and backend.finished(condition) < backend.repeats


@dataclass(frozen=True)
class Baseline:
    """A race or a tune that other runs are gated against. It is scored only once."""

    run: StoredRun
    only: Collection[str] = ()  # the backends to compare, where not all are wanted

    @cached_property
    def backends(self) -> list[ScoredBackend]:
        """The run's backends that are to be compared."""
        return _select_backends(score([self.run]), self.only)

    @cached_property
    def _tuning(self) -> Tuning:
        return analyse_tune(self.run)

    @cached_property
    def tuned(self) -> Condition | None:
        """The condition that a tune chose, or None for a race."""
        if not self.run.manifest.tune:
            return None
        if (decision := self._tuning.decision) is None:
            raise InputError(f"the tune {self.run.folder} measured nothing to compare with")
        return decision.condition

    def gate(self, candidate: StoredRun, rules: Rules, rerun_as: Condition | None = None) -> Gate:
        """Compare a candidate run with this one, condition by condition.

        `rerun_as` is the candidate's condition for a tune's choice, where its name does not tell.
        """
        panel = self._shared_items(candidate)
        after = score([candidate])
        if rerun_as:
            after = _select_backends(after, [rerun_as.backend])
        if rules.max_slowdown is not None and candidate.manifest.race.rate:
            raise InputError(
                "these runs have a fixed arrival rate, so --max-slowdown has no speed to compare"
            )
        chosen = self._chosen_for(candidate)
        before = [old for old in self.backends if not chosen or old.name == chosen.backend]
        before, after = _without_shared_recordings(before, after)
        backends = [
            (a, b)
            for a in before
            for b in after
            if a.name == b.name or len(before) == len(after) == 1
        ]
        has_speeds = [not (a.recording or b.recording) for a, b in backends] or [True]
        if rules.max_slowdown is not None and not any(has_speeds):
            raise InputError("recorded answers have no speed to compare: leave out --max-slowdown")
        matches = [
            (a, b, *both) for a, b in backends for both in self._pair_conditions(a, b, chosen)
        ]
        matches = [match for match in matches if rerun_as in (None, match[-1])]
        sides = [
            self._sides(a, old, b, new, panel) for a, b, old, new in matches if new in b.conditions
        ]
        unmeasured = [new for _, b, _, new in matches if is_unfinished(b, new)]
        if not sides and not unmeasured:
            raise InputError(
                "the runs share no backend and concurrency: the baseline has "
                f"{_describe_loads(before, chosen)}; the candidate has {_describe_loads(after)}"
            )
        doubts = list(doubts_on_pairs(before, backends, chosen))
        result = build_gate(candidate, panel, sides, rules, unmeasured, doubts)
        if not chosen:
            compared = {pair.baseline for pair in result.pairs}
            result.not_compared = [c for old in before for c in old.conditions if c not in compared]
        result.findings += [
            finding
            for old, _ in backends
            for finding in id_findings(old)
            if finding.code == "missing_answers"
        ]
        self._add_run_details(result, candidate, backends)
        return result

    def _shared_items(self, candidate: StoredRun) -> LoadedPanel:
        """Return the items to compare on: all, or those that a tune's choice answered too."""
        if self.run.panel is None or candidate.panel is None:
            raise InputError("the gate compares labels, and a decode run has none")
        if candidate.manifest.tune:
            raise InputError(
                f"{candidate.folder} is a tune, which can only be the baseline: race its setup "
                "with `evalkit run --use`"
            )
        if not self.tuned:
            require_same_items([self.run, candidate])
            return candidate.panel
        backend = next((old for old in self.backends if old.name == self.tuned.backend), None)
        if backend is None:
            raise InputError(f"the tune chose {self.tuned.backend}: leave out --backend")
        answered = first_answers(backend, self.tuned)
        fields = fields_by_id(self.run.panel.items)
        items = [
            item
            for item in candidate.panel.items
            if item.id in answered and item.fields == fields[item.id]
        ]
        if not items:
            raise InputError(
                f"{candidate.folder} has none of the rows that the tune's setup answered. Race "
                "those with `evalkit run --use` and no --panel, or gate it against an earlier run "
                "on the same panel"
            )
        return replace(candidate.panel, items=items)

    def _chosen_for(self, candidate: StoredRun) -> Condition | None:
        """Return the only condition to compare: a tune's, or the one that `run --use` took."""
        if self.tuned:
            return self.tuned
        used = candidate.manifest.used
        if used and any(used.condition in old.conditions for old in self.backends):
            return used.condition
        return None

    def _pair_conditions(
        self, old: ScoredBackend, new: ScoredBackend, chosen: Condition | None
    ) -> list[tuple[Condition, Condition]]:
        """Return the (baseline, candidate) pairs of two backends' conditions.

        With a `chosen` condition, only its setup is paired. It stands in for any load at which
        the baseline was not raced.
        """
        if old.recording or new.recording:
            own = [c for c in new.planned if c.variant == DEFAULT_VARIANT or new.run.manifest.used]
            return list(product([chosen] if chosen else old.ways_to_label[:1], own))
        if not chosen:
            return [(condition, condition.on(new.name)) for condition in old.ways_to_label]
        same = chosen.on(new.name)
        rerun = [condition for condition in new.planned if condition.setup == same.setup]
        if not new.run.manifest.used and same in rerun:
            rerun = [same]
        pairs = []
        for condition in rerun or [same]:
            baseline = condition.on(old.name)
            if self.tuned or baseline not in old.conditions:
                baseline = chosen
            pairs.append((baseline, condition))
        return pairs

    def _sides(
        self,
        old: ScoredBackend,
        before: Condition,
        new: ScoredBackend,
        after: Condition,
        panel: LoadedPanel,
    ) -> tuple[Side, Side]:
        """Return the baseline's side, and the candidate's as it can be compared with that."""
        if not (tune := self.run.manifest.tune):
            return Side.of(old, before), Side.of(new, after)
        second_answers = self._tuning.evidence.other_answers(before)
        # A tune times its long rows apart.
        candidate = Side.of(new, after, tune.long_rows).on(panel)
        return Side.of_tune(old, before, panel, second_answers), candidate

    def _add_run_details(
        self,
        result: Gate,
        candidate: StoredRun,
        backends: list[tuple[ScoredBackend, ScoredBackend]],
    ) -> None:
        """Add the runs' names, and what differs between their servers and tasks."""
        task_changes = list(task_differences(self.run, candidate))
        result.baseline_name = self.run.name
        result.against = "tune" if self.tuned else "race"
        if self.run.name == candidate.name:
            result.baseline_name = str(self.run.folder)
            result.candidate_name = str(candidate.folder)
        result.simulated = any(backend.simulated for pair in backends for backend in pair)
        result.differences = [
            *(difference for pair in backends for difference in server_differences(*pair)),
            *(found for p in result.pairs for found in load_differences(p.baseline, p.candidate)),
            *task_changes,
        ]
        result.backends = [(old.name, new.name) for old, new in backends]
        result.without_long_rows = bool(self.run.manifest.tune and self.run.manifest.tune.long_rows)
        result.servers_restarted = all(
            backend.config.managed and not backend.setting for pair in backends for backend in pair
        )
        if details := "; ".join(str(found) for found in task_changes if found.kind == "task"):
            message = f"The runs did not send the same requests ({details})."
            result.findings.append(Finding("not_like_for_like", message))


def _describe_loads(backends: list[ScoredBackend], chosen: Condition | None = None) -> str:
    """Name the `chosen` condition, or else each backend with its loads."""
    if chosen:
        return str(chosen)
    levels = {
        backend.name: sorted({condition.load for condition in backend.conditions})
        for backend in backends
    }
    return " and ".join(
        f"{name} at {', '.join(load.short for load in loads) or 'no load'}"
        for name, loads in levels.items()
    )
