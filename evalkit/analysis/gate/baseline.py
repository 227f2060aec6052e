"""Pair a candidate run's conditions and items with those of a baseline race or tune."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.gate.checks import Rules
from evalkit.analysis.gate.differences import load_differences, server_differences, task_differences
from evalkit.analysis.gate.findings import doubts_on_pairs
from evalkit.analysis.gate.model import Gate
from evalkit.analysis.gate.sides import Side
from evalkit.analysis.gate.verdict import (
    build_gate,
    is_unfinished,
    select_backends,
    without_unasked_items,
)
from evalkit.analysis.scoring.backends import (
    ScoredBackend,
    require_same_items,
    score,
)
from evalkit.analysis.tuning.answers import first_answers
from evalkit.analysis.tuning.result import Tuning, tuning_of
from evalkit.data.panel import LoadedPanel, fields_by_id
from evalkit.errors import InputError
from evalkit.store.conditions import Condition
from evalkit.store.reader import StoredRun


@dataclass(frozen=True)
class Baseline:
    """A race or a tune that other runs are gated against. It is scored only once."""

    run: StoredRun
    only: Collection[str] = ()  # the backends to compare, where not all are wanted

    @cached_property
    def backends(self) -> list[ScoredBackend]:
        """The run's backends that are to be compared."""
        return select_backends(score([self.run]), self.only)

    @cached_property
    def _tuning(self) -> Tuning:
        return tuning_of(self.run)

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
        after = select_backends(score([candidate]), [rerun_as.backend] if rerun_as else ())
        if rules.max_slowdown is not None and candidate.manifest.race.rate:
            raise InputError(
                "these runs have a fixed arrival rate, so --max-slowdown has no speed to compare"
            )
        chosen = self._chosen_for(candidate)
        before = [old for old in self.backends if not chosen or old.name == chosen.backend]
        backends = [
            (a, b)
            for a in before
            for b in after
            if a.name == b.name or len(before) == len(after) == 1
        ]
        matches = [(a, b, *both) for a, b in backends for both in self._matches(a, b, chosen)]
        matches = [match for match in matches if rerun_as in (None, match[-1])]
        sides, unasked = without_unasked_items(
            [
                self._sides(a, old, b, new, panel)
                for a, b, old, new in matches
                if new in b.conditions
            ]
        )
        unmeasured = [new for _, b, _, new in matches if is_unfinished(b, new)]
        unmeasured += [condition for condition in unasked if condition not in unmeasured]
        if not sides and not unmeasured:
            raise InputError(
                "the runs share no backend and concurrency: the baseline has "
                f"{_describe_loads(before, chosen)}; the candidate has {_describe_loads(after)}"
            )
        doubts = list(doubts_on_pairs(before, backends, chosen))
        result = build_gate(candidate, panel, sides, rules, unmeasured, doubts)
        if not chosen:
            compared = {old.condition for old, _ in sides}
            result.not_compared = [c for old in before for c in old.conditions if c not in compared]
        self._describe_the_runs(result, candidate, backends)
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
        used = candidate.manifest.used
        is_of_this_run = used and any(used.condition in old.conditions for old in self.backends)
        return self.tuned or (used.condition if used and is_of_this_run else None)

    def _matches(
        self, old: ScoredBackend, new: ScoredBackend, chosen: Condition | None
    ) -> list[tuple[Condition, Condition]]:
        """Pair two backends' conditions. A chosen one is also paired with other loads."""
        if not chosen:
            return [(condition, condition.on(new.name)) for condition in old.conditions]
        same = chosen.on(new.name)
        rerun = [condition for condition in new.planned if condition.setup == same.setup]
        if not new.run.manifest.used and same in rerun:
            rerun = [same]
        return [
            (own if not self.tuned and (own := c.on(old.name)) in old.conditions else chosen, c)
            for c in rerun or [same]
        ]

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
        others = self._tuning.evidence.other_answers(before)
        # A tune times its long rows apart.
        candidate = Side.of(new, after, tune.long_rows).on(panel)
        return Side.of_a_tune(old, before, panel, others), candidate

    def _describe_the_runs(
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
        if details := "; ".join(map(str, task_changes)):
            message = f"The runs did not send the same requests ({details})."
            result.findings.append(Finding("not_like_for_like", message))


def _describe_loads(backends: list[ScoredBackend], chosen: Condition | None = None) -> str:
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
