"""The steps of a cascade: rank the rows, certify the ranking, and store what was written."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np

from evalkit.store.journal import Answers, Entry, JobHeader
from evalkit.verbs.label.backlog import Row
from evalkit.verbs.label.cascade.certification import Certifier, RareLabelGuard, SampledRow
from evalkit.verbs.label.cascade.first_stage import FirstStage, Work
from evalkit.verbs.label.cascade.stage import (
    FAILED,
    UNASKED,
    WRITTEN,
    CascadeState,
    Classes,
    FirstStageRows,
    Label,
    LabelRows,
    ModelStage,
    Numbers,
    Prompts,
    Ranking,
    Showing,
    in_batches,
    load_cascade,
    save_cascade,
)
from evalkit.verbs.label.labeller import ModelLabeller
from evalkit.verbs.label.result import CascadeResult


class WrittenRows:
    """The answers of a first stage that a job has written, in this call or an earlier one."""

    def __init__(self, answers: Answers, identity: str, prompts: Prompts, tolerance: float) -> None:
        """Earlier labels are dropped for another request or first stage, or a lower `tolerance`."""
        self.answers = answers
        self._identity = identity
        self._prompts = prompts
        stored = load_cascade(answers.journal, identity, FirstStageRows)
        self.is_recorded = stored is not None
        if not stored or stored.scope != answers.scope or stored.tolerance > tolerance:
            stored = FirstStageRows(scope=answers.scope, tolerance=tolerance)
        self.facts = stored
        stored.tolerance = tolerance
        numbers, is_here = prompts.find(stored.keys)
        # Each further copy of a written prompt may be one more changed row, but no changed
        # prompt has grown by more than the one that has grown most.
        weights = stored.weights.copy()
        weights[is_here] = np.maximum(weights[is_here], prompts.weights[numbers])
        growth = (weights / stored.weights).max(initial=1)
        added = int((weights - stored.weights).sum())
        stored.changed_at_most += min(added, int((growth - 1) * stored.changed_at_most))
        stored.weights = weights
        self.has = np.zeros(len(prompts), bool)  # by the prompt's number
        for some in in_batches(numbers):  # but for any entry that was damaged
            keys = prompts.keys(some)
            found = answers.get(keys)
            self.has[some] = [key in found for key in keys]

    @property
    def rows(self) -> int:
        """How many of the queue's rows have one of these answers."""
        return int(self._prompts.weights[self.has].sum())

    @property
    def changed_at_most(self) -> int:
        """The most of those rows that differ from the model's labels."""
        return min(self.facts.changed_at_most, self.rows)

    @property
    def labels(self) -> dict[Label, LabelRows]:
        """The estimates for each label."""
        return dict(self.facts.labels)

    def add(self, numbers: Numbers, entries: Iterable[list[Entry]], new: FirstStageRows) -> None:
        """Store further prompts' answers, with what is known of them."""
        for batch in entries:
            self.answers.add(batch)
        facts = self.facts
        facts.keys += b"".join(self._prompts.keys(numbers))
        facts.weights = np.concatenate([facts.weights, self._prompts.weights[numbers]])
        facts.changed_at_most += new.changed_at_most
        is_known = facts.changed is not None and new.changed is not None
        facts.changed = (facts.changed or 0) + (new.changed or 0) if is_known else None
        facts.sample += new.sample
        labels = self.labels
        for label, rows in new.labels:
            labels[label] = rows.plus(labels.get(label, LabelRows()))
        facts.labels = list(labels.items())
        self.has[numbers] = True
        save_cascade(self.answers.journal, self._identity, facts)


class Cascade:
    """A labeller made of two: a first stage, and the model for the rows that it is unsure of."""

    def __init__(
        self,
        first: FirstStage,
        model: ModelLabeller,
        prompts: Prompts,
        written: WrittenRows,
        scope: int,
    ) -> None:
        """`scope` is that of the model's answers at the address where the job began."""
        self._first = first
        self._labeller = model
        self._prompts = prompts
        self._written = written
        self._scope = scope
        self._classes = Classes(model.variant)
        self._companions = prompts.random("packs")
        self._own = np.full(len(prompts), UNASKED)  # the class of each prompt that it newly labels
        self._found = FirstStageRows(scope=scope, tolerance=0)  # of those prompts
        self._by_the_model = Counter[Label]()
        self._tolerance = 0.0

    def pack_around(self, row: Row) -> list[Row]:
        """Return a row among random others, as the cascade packs the rows that it sends."""
        size = self._labeller.variant.pack_size
        others = self._companions.choice(len(self._prompts), min(size - 1, len(self._prompts)))
        pack = [self._prompts.row(number) for number in others]
        pack.insert(self._companions.integers(size), row)
        return pack

    async def label(
        self,
        tolerance: float,
        risk: float,
        say: Callable[[str], None],
        showing: Showing,
        waiting: Callable[[], AbstractContextManager[None]],
        *,
        has_written: bool = False,
    ) -> None:
        """Label every row. `risk` is the chance that over `tolerance` differ from the model's."""
        prompts = self._prompts
        journal = self._labeller.answers.journal
        self._tolerance = tolerance
        model = ModelStage(self._labeller, prompts, self._classes, showing)
        model.given[self._written.has] = WRITTEN
        budget = max(int(tolerance * prompts.rows + 1e-9) - self._written.changed_at_most, 0)
        cap = model.labeller.variant.task.max_tokens
        made_of = [prompts.digest, self._scope, cap, self._first.identity, budget, risk]
        made_of += [self._written.rows] if self._written.rows else []
        identity = hashlib.sha256(json.dumps(made_of).encode()).hexdigest()
        state = load_cascade(journal, identity, CascadeState) or CascadeState()
        # Release 3 kept no record of its written rows. Its sample alone gives the same ones again.
        is_final = has_written and state.sample is not None and not self._written.is_recorded
        save = partial(save_cascade, journal, identity, state)
        certifier = partial(Certifier, budget=budget, risk=risk)
        if state.sample is None:
            if budget and len(model.unasked(prompts.shuffled)):
                work = Work(model, state, save, budget, say, showing, waiting)
                state.ranking = await self._first.rank(work)
            rows = int(prompts.weights[state.ranking.prompts].sum()) if state.ranking else 0
            state.sample = certifier(rows).draw(prompts.random("sample"))
            save()
        guard = None
        if state.ranking and len(state.sample):
            guard, differs = await self._certify(model, state.ranking, state.sample, certifier)
        rest = prompts.shuffled[self._own[prompts.shuffled] == UNASKED]
        if own := int(prompts.weights[self._own >= 0].sum()):
            left = len(model.unasked(rest))
            say(f"The first stage keeps {own:,} rows; {left:,} more go to the model")
        await model.ask(rest, "The rows that are left")
        if guard:
            before = guard.sampled
            if not is_final:
                await guard.run()
            own = int(prompts.weights[self._own >= 0].sum())
            self._found.changed_at_most = min(budget, own)
            self._found.changed = (differs and differs * own) if own else 0.0
            self._found.sample = len(state.sample) + guard.sampled - before
            self._found.labels = list(guard.label_rows().items()) if own else []
        self._by_the_model = model.rows_by_label(model.given)
        if prompts.unsendable:
            await self._labeller.label([prompts.unsendable.values()])

    async def _certify(
        self,
        model: ModelStage,
        ranking: Ranking,
        sample: Numbers,
        certifier: Callable[[int], Certifier],
    ) -> tuple[RareLabelGuard, float | None]:
        """Have the model label the sample, and give the first stage the rows above the cut.

        Return the guard of those rows, and the estimated share of them that differ.
        """
        weights = self._prompts.weights
        labels = self._classes.labels
        ends = np.cumsum(weights[ranking.prompts])  # the rank after each prompt's last row
        places = np.searchsorted(ends, sample, "right")
        in_turn = self._prompts.random("turns").permutation(np.unique(ranking.prompts[places]))
        await model.ask(in_turn, "A random sample, to test the first stage")
        numbers = np.array([*map(self._classes.number_of, ranking.values)])
        guesses = numbers[ranking.classes]
        rows = []
        for rank, place in zip(sample.tolist(), places, strict=True):
            given = model.given[ranking.prompts[place]]
            guess = guesses[place]
            theirs = () if given == FAILED else labels[given]
            lost = [label for label in theirs if label not in labels[guess]]
            rows.append(
                SampledRow(rank, given != guess, theirs, lost, int(weights[ranking.prompts[place]]))
            )
        unranked = model.given.copy()
        unranked[ranking.prompts] = UNASKED
        cut, differs = certifier(int(ends[-1])).certify(rows, model.rows_by_label(unranked))
        is_own = (ends <= cut) & (model.given[ranking.prompts] == UNASKED)
        is_own[is_own] = self._first.has_answered(self._prompts.keys(ranking.prompts[is_own]))
        self._own[ranking.prompts[is_own]] = guesses[is_own]
        sampled = sample[sample < cut]
        others = self._prompts.random("rare labels").permutation(np.setdiff1d(range(cut), sampled))
        places = np.searchsorted(ends, np.concatenate([sampled, others]), "right")
        held_out = [
            (prompt, numbers[guess])
            for prompt, guess, place in ranking.held_out
            if place < len(ends) and ends[place] <= cut
        ]
        known = np.array(held_out, np.int64).reshape(-1, 2).T
        order = np.hstack([known, [ranking.prompts[places], guesses[places]]])
        guard = RareLabelGuard(model, self._own, order[0], order[1], self._written.labels)
        guard.count(len(held_out) + len(sampled))
        return guard, differs

    def first_stage_entries(self) -> Iterator[list[Entry]]:
        """Yield the first stage's new answers as the model's are laid out, with its name."""
        has_confidence = self._labeller.variant.gives_confidence
        name = json.dumps(self._first.name)
        for numbers in in_batches(np.flatnonzero(self._own >= 0)):
            keys = self._prompts.keys(numbers)
            contents = self._first.contents(
                [self._classes.values[n] for n in self._own[numbers]], keys
            )
            # Each ends in a confidence.
            values = (text[:-1] if has_confidence else text.rpartition(",")[0] for text in contents)
            yield [
                Entry(key, "valid", f"{text}, {name}]")
                for key, text in zip(keys, values, strict=True)
            ]

    def commit(self) -> None:
        """Store the first stage's answers as final, since they are about to be written."""
        self._written.add(np.flatnonzero(self._own >= 0), self.first_stage_entries(), self._found)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, tuple[str, str]]:
        """Return each key's outcome and content, as a journal does, with who labelled it."""
        numbers, _ = self._prompts.find(b"".join(keys))
        own = self._prompts.keys(numbers[self._written.has[numbers]])
        entries = self._labeller.answers.get(keys).items()
        return {
            key: self._with_its_name(*entry) for key, entry in entries
        } | self._written.answers.get(own)

    def distinct(self) -> Iterator[tuple[str, str]]:
        """Yield each different pair of an outcome and its content."""
        yield from (self._with_its_name(*entry) for entry in self._labeller.answers.distinct())
        yield from self._written.answers.distinct()

    def _with_its_name(self, outcome: str, content: str) -> tuple[str, str]:
        name = json.dumps(self._labeller.server.condition.backend)
        return outcome, f"{content[:-1]}, {name}]" if outcome == "valid" else content

    def result(self, header: JobHeader, checking_s: float) -> CascadeResult:
        """Sum up what was saved and what changed. The setup's check took `checking_s` longer."""
        written = self._written
        rows = self._prompts.rows
        saved = int(written.has.sum())
        a_prompt_s = header.asking_s / header.rows_asked if header.rows_asked else None
        # The budget is the tolerance in whole rows.
        is_at_the_budget = (
            written.changed_at_most == int(self._tolerance * rows + 1e-9) < written.rows
        )
        result = CascadeResult(
            first_stage=self._first.name,
            tolerance=self._tolerance,
            rows=rows,
            first_stage_rows=written.rows,
            model_rows=rows - written.rows,
            requests_saved=saved // self._labeller.variant.pack_size,
            first_stage_s=header.first_stage_s,
            saved_s=None
            if a_prompt_s is None
            else saved * a_prompt_s - header.first_stage_s - checking_s,
            changed_at_most=self._tolerance
            if is_at_the_budget
            else written.changed_at_most / max(rows, 1),
            sample=written.facts.sample,
        )
        if written.rows and written.facts.changed is not None:
            result.first_stage_differs = written.facts.changed / int(written.facts.weights.sum())
            result.changed = result.first_stage_differs * written.rows / rows
        for (field, label), own in written.labels.items() if written.rows else ():
            if kept := own.kept + self._by_the_model[field, label]:
                lost, low, high = (n / (n + kept) for n in (own.lost, own.at_least, own.at_most))
                result.label_loss.setdefault(field, {})[label] = lost
                result.label_loss_ci.setdefault(field, {})[label] = low, high
        return result
