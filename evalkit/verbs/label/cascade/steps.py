"""The steps of a cascade: plan it, rank the rows, certify the ranking, and label the rest."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from typing import Any

import numpy as np

from evalkit.analysis.compare import Comparison
from evalkit.errors import InputError, suggest
from evalkit.store.journal import Entry, JobHeader
from evalkit.store.race import Setup
from evalkit.task.answers import field_of
from evalkit.task.schema import properties_of
from evalkit.task.variant import DECISION, TaskVariant
from evalkit.verbs.label.backlog import Row
from evalkit.verbs.label.cascade.certification import Certifier, RareLabelGuard, SampledRow
from evalkit.verbs.label.cascade.first_stage import (
    CheaperBackend,
    FirstStage,
    StageContext,
    Student,
)
from evalkit.verbs.label.cascade.stage import (
    FAILED,
    UNASKED,
    WRITTEN,
    CascadeState,
    Classes,
    FirstStageRows,
    Label,
    ModelStage,
    Numbers,
    Prompts,
    Ranking,
    Showing,
    WrittenRows,
    in_batches,
    load_cascade,
    save_cascade,
)
from evalkit.verbs.label.file_check import first_block
from evalkit.verbs.label.labeller import ModelLabeller
from evalkit.verbs.label.opening import Opener
from evalkit.verbs.label.output import Output
from evalkit.verbs.label.result import STUDENT, CascadeResult
from evalkit.verbs.label.setup import JobSetup, setup_on
from evalkit.verbs.race.plan import plan_like
from evalkit.verbs.race.race_file import RaceInput


@dataclass(frozen=True)
class CascadePlan:
    """A job's first stage, and the share of labels that may change in all."""

    backend: JobSetup | None  # None for a student
    tolerance: float

    async def open(self, opener: Opener, model: ModelLabeller, output: Output) -> "CascadeJob":
        """Check the first stage's server, if it has one, and index the queue's prompts."""
        if self.backend is None:
            return CascadeJob(Student(), self.tolerance, opener, model, output)
        with opener.record.waiting_for_the_first_stage():
            cheaper = await opener.open_other(self.backend, model, "first stage")
        return CascadeJob(CheaperBackend(cheaper), self.tolerance, opener, model, output)


def split_backends(given: RaceInput, first_stage: str) -> tuple[RaceInput, RaceInput | None]:
    """Return the race without the first stage's backend, and one of that backend alone, if any."""
    backends = given.race.backends
    variants: dict[str, dict[str, Any]] = {}
    if first_stage not in backends and first_stage.endswith(f":{DECISION}"):
        first_stage = first_stage.removesuffix(f":{DECISION}")
        variants[DECISION] = {}
    if STUDENT in backends:
        raise InputError(f"with --cascade, no backend can be named {STUDENT}: rename it")
    if first_stage not in backends and first_stage.lower() == STUDENT:
        return given, None
    if first_stage not in backends:
        raise InputError(
            "--cascade takes student, or the name of a cheaper backend, as in --backend cheap=URL "
            f"--cascade cheap; {suggest(first_stage, [STUDENT, *backends])}"
        )
    if not (others := {name: backends[name] for name in backends if name != first_stage}):
        raise InputError(f"{first_stage} is the first stage, so give the model as another backend")
    first = {first_stage: backends[first_stage]}
    return given.with_race(backends=others), given.with_race(backends=first, variants=variants)


def plan_cascade(choice: JobSetup, first: RaceInput | None, tolerance: float) -> CascadePlan:
    """Plan a cascade before a setup. Raises InputError if the task cannot take one."""
    require_single_labels(choice.variant)
    if not 0 < tolerance < 1:
        raise InputError("a cascade changes some labels, so it needs a tolerance between 0 and 1")
    if first is None:
        return CascadePlan(None, tolerance)
    (name,) = first.race.backends
    variant = choice.plan.task_variant(choice.condition.variant)
    if first.race.variants:
        variant = replace(variant.shaped(DECISION), name=DECISION)
    setup = setup_on(plan_like(first, choice.plan, variant), Setup(name, variant.name))
    return CascadePlan(setup.with_confidence(), tolerance)


def require_single_labels(variant: TaskVariant) -> None:
    """Raise InputError if a field is a set, or the label is free text."""
    for field in variant.fields:
        if field.is_set:
            raise InputError(f"a cascade takes one label for each field, and {field.path} is a set")
    schema = variant.schema
    label = variant.task.label
    own = (found for found in properties_of(schema, label) if found.path == label)
    if not any(field_of(schema, found)[1] for found in own):
        raise InputError(f"a cascade takes labels from a list, and {label} is not one")


class CascadeJob:
    """A cascade as a job uses it: `label` every row, `commit` before writing, then the `result`."""

    def __init__(
        self,
        first: FirstStage,
        tolerance: float,
        opener: Opener,
        model: ModelLabeller,
        output: Output,
    ) -> None:
        self.is_simulated = first.is_simulated
        self._tolerance = tolerance
        self._record = opener.record
        self._display = opener.display
        to_render, own = tee(opener.queue.texts())
        rows = zip(output.noting_keys(model.rows(to_render)), own, strict=True)
        self._prompts = Prompts((row, texts) for row, (_, texts) in rows)
        digest = self._record.header.first_model_digest or model.server.model_digest
        as_begun = replace(model.server, model_digest=digest)
        key = self._record.written_key
        answers = opener.answers_of(as_begun, f"{first.name}, {key}", more_values=1)
        written = WrittenRows(answers, key, self._prompts, tolerance)
        self.cascade = Cascade(first, model, self._prompts, written, as_begun.scope())

    async def label(self, check: Comparison | None, risk: float) -> None:
        """Label every row, with the tolerance that the setup's `check` has left."""
        tolerance = self._tolerance
        if check:
            tolerance = max(tolerance - (check.at_most or 0), 0)
        await self.cascade.label(
            tolerance,
            risk,
            self._display.say,
            partial(self._display.showing, is_step=True),
            self._record.waiting_for_the_first_stage,
            has_written=bool(self._record.header.output_digests),
        )

    def commit(self) -> "Cascade":
        """Store the first stage's labels as final, and return the source of every row's answer."""
        self.cascade.commit()
        return self.cascade

    def result(self, check: Comparison | None, is_as_tuned: bool) -> CascadeResult:
        """Sum up the cascade, and warn if rows that were written earlier break its tolerance."""
        header = self._record.header
        extra_checking_s = 0.0  # that a job without a cascade might not have taken
        if check and check.rows:
            rows_anyway = 0 if is_as_tuned else first_block(check.tolerance)
            extra_checking_s = header.checking_s * max(1 - rows_anyway / check.rows, 0)
        result = self.cascade.result(header, extra_checking_s)
        if result.changed_at_most > result.tolerance + 1e-9:
            self._display.warnings.append(
                "the rows that were written earlier keep their labels, but the file has changed so "
                "that they no longer show the tolerance to be kept. To have the model label them, "
                "resume without --cascade"
            )
        return result

    def close(self) -> None:
        """Delete the temporary file of prompts."""
        self._prompts.close()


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
        self._pack_random = prompts.random("packs")
        self._first_stage_classes = np.full(
            len(prompts), UNASKED
        )  # the class of each prompt that it newly labels
        self._new_rows = FirstStageRows(scope=scope, tolerance=0)  # of those prompts
        self._model_label_counts = Counter[Label]()
        self._tolerance = 0.0

    def pack_around(self, row: Row) -> list[Row]:
        """Return a pack of this row and random others, as the cascade itself would send it."""
        size = self._labeller.variant.pack_size
        others = self._pack_random.choice(len(self._prompts), min(size - 1, len(self._prompts)))
        pack = [self._prompts.row(number) for number in others]
        pack.insert(self._pack_random.integers(size), row)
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
        if self._written.rows:
            made_of.append(self._written.rows)
        identity = hashlib.sha256(json.dumps(made_of).encode()).hexdigest()
        state = load_cascade(journal, identity, CascadeState) or CascadeState()
        # Release 3 kept no record of its written rows. Its sample alone gives the same ones again.
        is_final = has_written and state.sample is not None and not self._written.is_recorded
        save = partial(save_cascade, journal, identity, state)
        certifier = partial(Certifier, budget=budget, risk=risk)
        if state.sample is None:
            if budget and len(model.unasked(prompts.shuffled)):
                context = StageContext(model, state, save, budget, say, showing, waiting)
                state.ranking = await self._first.rank(context)
            rows = 0
            if state.ranking:
                rows = int(prompts.weights[state.ranking.prompts].sum())
            state.sample = certifier(rows).draw(prompts.random("sample"))
            save()
        guard = None
        if state.ranking and len(state.sample):
            guard, differs = await self._certify(model, state.ranking, state.sample, certifier)
        rest = prompts.shuffled[self._first_stage_classes[prompts.shuffled] == UNASKED]
        if own := int(prompts.weights[self._first_stage_classes >= 0].sum()):
            left = len(model.unasked(rest))
            say(f"The first stage keeps {own:,} rows; {left:,} more go to the model")
        await model.ask(rest, "The rows that are left")
        if guard:
            before = guard.sampled
            if not is_final:
                await guard.run()
            own = int(prompts.weights[self._first_stage_classes >= 0].sum())
            self._new_rows.changed_at_most = min(budget, own)
            self._new_rows.sample = len(state.sample) + guard.sampled - before
            if own:
                self._new_rows.changed = differs and differs * own
                self._new_rows.labels = list(guard.label_rows().items())
        self._model_label_counts = model.rows_by_label(model.given)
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
        self._first_stage_classes[ranking.prompts[is_own]] = guesses[is_own]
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
        guard = RareLabelGuard(
            model, self._first_stage_classes, order[0], order[1], self._written.labels
        )
        guard.count(len(held_out) + len(sampled))
        return guard, differs

    def first_stage_entries(self) -> Iterator[list[Entry]]:
        """Yield the first stage's new answers as the model's are laid out, with its name."""
        has_confidence = self._labeller.variant.gives_confidence
        name = json.dumps(self._first.name)
        for numbers in in_batches(np.flatnonzero(self._first_stage_classes >= 0)):
            keys = self._prompts.keys(numbers)
            contents = self._first.contents(
                [self._classes.values[n] for n in self._first_stage_classes[numbers]], keys
            )
            # Each ends in a confidence.
            if has_confidence:
                values = [text.removesuffix("]") for text in contents]
            else:
                values = [text.rpartition(",")[0] for text in contents]
            yield [
                Entry(key, "valid", f"{text}, {name}]")
                for key, text in zip(keys, values, strict=True)
            ]

    def commit(self) -> None:
        """Store the first stage's answers as final, since they are about to be written."""
        self._written.add(
            np.flatnonzero(self._first_stage_classes >= 0),
            self.first_stage_entries(),
            self._new_rows,
        )

    def get(self, keys: Sequence[bytes]) -> dict[bytes, tuple[str, str]]:
        """Return each key's outcome and content, as a journal does, with who labelled it."""
        numbers, _ = self._prompts.find(b"".join(keys))
        own = self._prompts.keys(numbers[self._written.has[numbers]])
        entries = self._labeller.answers.get(keys).items()
        return {
            key: self._with_model_name(*entry) for key, entry in entries
        } | self._written.answers.get(own)

    def distinct(self) -> Iterator[tuple[str, str]]:
        """Yield each different pair of an outcome and its content."""
        yield from (self._with_model_name(*entry) for entry in self._labeller.answers.distinct())
        yield from self._written.answers.distinct()

    def _with_model_name(self, outcome: str, content: str) -> tuple[str, str]:
        """Append the model's name to a valid entry, for the column `labelled_by`."""
        if outcome != "valid":
            return outcome, content
        name = json.dumps(self._labeller.server.condition.backend)
        return outcome, f"{content[:-1]}, {name}]"

    def result(self, header: JobHeader, checking_s: float) -> CascadeResult:
        """Sum up what was saved and what changed. The setup's check took `checking_s` longer."""
        written = self._written
        rows = self._prompts.rows
        saved = int(written.has.sum())
        saved_s = None
        if header.rows_asked:
            prompt_s = header.asking_s / header.rows_asked
            saved_s = saved * prompt_s - header.first_stage_s - checking_s
        changed_at_most = written.changed_at_most / max(rows, 1)
        if written.changed_at_most == int(self._tolerance * rows + 1e-9) < written.rows:
            changed_at_most = self._tolerance  # the budget is the tolerance in whole rows
        result = CascadeResult(
            first_stage=self._first.name,
            tolerance=self._tolerance,
            rows=rows,
            first_stage_rows=written.rows,
            model_rows=rows - written.rows,
            requests_saved=saved // self._labeller.variant.pack_size,
            first_stage_s=header.first_stage_s,
            saved_s=saved_s,
            changed_at_most=changed_at_most,
            sample=written.facts.sample,
        )
        if not written.rows:
            return result
        if written.facts.changed is not None:
            result.first_stage_differs = written.facts.changed / int(written.facts.weights.sum())
            result.changed = result.first_stage_differs * written.rows / rows
        for (field, label), own in written.labels.items():
            if kept := own.kept + self._model_label_counts[field, label]:
                lost, low, high = (n / (n + kept) for n in (own.lost, own.at_least, own.at_most))
                result.label_loss.setdefault(field, {})[label] = lost
                result.label_loss_ci.setdefault(field, {})[label] = low, high
        return result
