"""A cascade's first stage: a cheaper backend, or a student that learns from the job's answers.

Nothing here bears on the bound, which rests on a fresh sample. It only decides how much is saved.
"""

import asyncio
import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from evalkit.client.probe import Unusable
from evalkit.execution.failures import WorkStopped
from evalkit.text import one_line
from evalkit.verbs.label.cascade import classifier
from evalkit.verbs.label.cascade.classifier import Guesses, feature_count
from evalkit.verbs.label.cascade.stage import (
    UNASKED,
    WRITTEN,
    CascadeState,
    ModelStage,
    Numbers,
    Ranking,
    Showing,
)
from evalkit.verbs.label.labeller import ModelLabeller
from evalkit.verbs.label.result import STUDENT


@dataclass(frozen=True)
class Work:
    """What a first stage works with."""

    model: ModelStage
    state: CascadeState
    save: Callable[[], None]  # the state
    budget: int  # the rows that may change
    say: Callable[[str], None]
    showing: Showing
    waiting: Callable[[], AbstractContextManager[None]]  # times what keeps the model waiting


class FirstStage(Protocol):
    """A cheap labeller that says how sure it is of each row."""

    name: str
    identity: str  # changes with anything that would change its labels

    async def rank(self, work: Work) -> Ranking | None:
        """Label and rank the prompts that the model has not answered, or return None to give up."""

    def has_answered(self, keys: list[bytes]) -> list[bool]:
        """Return whether it still has its answer to each ranked prompt, despite any damage."""

    def contents(self, values: list[list[Any]], keys: list[bytes]) -> list[str]:
        """Return its answers, whose labels are `values`, as entries with a confidence."""


def ranking_of(
    model: ModelStage, classes: Numbers, scores: NDArray[np.float64], held_out: Sequence[int] = ()
) -> Ranking:
    """Rank the prompts that have a class and no answer from the model. Ties are in random order.

    The `held_out` prompts get the rank that their score would have.
    """
    left = model.unasked(model.prompts.shuffled)
    left = left[classes[left] >= 0]
    ranked = left[np.argsort(-scores[left], kind="stable")]
    ranks = np.searchsorted(-scores[ranked], -scores[list(held_out)]).tolist()
    placed = list(zip(held_out, classes[list(held_out)].tolist(), ranks, strict=True))
    return Ranking(ranked, classes[ranked], model.classes.values, placed)


class CheaperBackend:
    """Another model as the first stage. Its confidence ranks the rows."""

    def __init__(self, labeller: ModelLabeller) -> None:
        self._labeller = labeller
        self.name = labeller.server.condition.backend
        self.identity = f"{labeller.answers.scope} {labeller.variant.shape.decoding.max_tokens}"

    async def rank(self, work: Work) -> Ranking:
        """Have it label every prompt that the model has not, and rank them by confidence."""
        model = work.model
        with work.waiting():
            # Two servers that evalkit starts may share a GPU.
            await model.labeller.session.aclose()
            own = ModelStage(self._labeller, model.prompts, model.classes, work.showing)
            try:
                await own.ask(model.unasked(model.prompts.shuffled), f"First stage: {self.name}")
            except (WorkStopped, Unusable) as error:
                cause = self._labeller.session.settings.secrets.scrub(str(error))
                raise WorkStopped(f"{self.name}: {cause}") from None
            await self._labeller.session.aclose()
            await model.labeller.session.server_for(model.labeller.server.condition.load)
        assert own.confidences is not None
        return ranking_of(model, own.given, own.confidences)

    def has_answered(self, keys: list[bytes]) -> list[bool]:
        """Return whether the journal has its answer to each prompt."""
        return [bool(self._labeller.answers.get([key])) for key in keys]

    def contents(self, values: list[list[Any]], keys: list[bytes]) -> list[str]:
        """Return its answers to some prompts, from the journal."""
        found = self._labeller.answers.get(keys)
        return [found[key][1] for key in keys]


_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class ClassifierProcess:
    """A `Classifier` whose methods are called in turn, in the background."""

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._calls = ThreadPoolExecutor(1)
        # Not multiprocessing, which would run a user's script again to start its child.
        self._process = subprocess.Popen(
            [sys.executable, "-P", classifier.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | _ONE_THREAD,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )

    def call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        """Start a method, and return the future of its result as a plain tuple."""
        future = asyncio.get_running_loop().run_in_executor(
            self._calls, self._exchange, method, arguments
        )
        # One that is left behind by a stopped job fails, and that is no news.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future

    def close(self) -> None:
        """End the process, whatever it is doing."""
        self._process.kill()
        self._calls.shutdown(cancel_futures=True)
        with suppress(OSError), self._errors, self._process:
            pass

    def _exchange(self, method: str, arguments: tuple[object, ...]) -> Any:
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump((method, arguments), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = process.wait()
            self._errors.seek(0)
            last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = one_line(last, 200) or "it may have run out of memory"
            raise WorkStopped(f"the student's process ended with code {code}: {cause}") from None


_FEWEST = 200  # random rows
_TRAINING = 0.02  # share of the prompts
_PILOT = 0.01  # share of the prompts
_POOL_ROWS = 100_000  # that it learns from, which bounds its memory
_POOL_FEATURES = 16_000_000
_ENOUGH = 0.15  # of the training set: with fewer rows than this in doubt, it has learned enough
_A_ROUND = 0.2  # of the rows in doubt. Small, since most will not be once it has learned more
_JUDGED_AT = 0.2  # of the prompts labelled
_USELESS = 0.8  # of the other prompts in doubt
_TEXTS_A_CALL = 20_000
_FOLDS = 3
_COMMON = 0.1  # of the rows: the sample alone shows that such a label is kept
_MOST_FOR_FOLDS = 20_000  # prompts


class Student:
    """A classifier that is trained during the job."""

    name = identity = STUDENT

    async def rank(self, work: Work) -> Ranking | None:
        """Train, and rank the prompts that the model has not answered; or give up."""
        if len(work.model.unasked(work.model.prompts.shuffled)) <= 2 * _FEWEST:
            work.say("There are too few rows to train a student, so the model labels them all")
            return None
        with closing(ClassifierProcess()) as classifier:
            training = _Training(work, classifier)
            return await training.ranking() if await training.run() else None

    def has_answered(self, keys: list[bytes]) -> list[bool]:
        """Return true for each prompt, as the ranking holds its answers."""
        return [True] * len(keys)

    def contents(self, values: list[list[Any]], keys: list[bytes]) -> list[str]:
        """Return its answers to some prompts: labels alone, and no confidence."""
        return [json.dumps([*labels, None]) for labels in values]


class _Training:
    """The rounds of one student. It learns from a pool: all prompts, or a random part of many."""

    def __init__(self, work: Work, classifier: ClassifierProcess) -> None:
        self._work = work
        self._model = work.model
        self._classifier = classifier
        prompts = work.model.prompts
        texts = []
        features = 0
        for text in prompts.texts(prompts.shuffled[:_POOL_ROWS]):
            texts.append(text)
            if (features := features + feature_count(text)) > _POOL_FEATURES:
                break
        self._pool = prompts.shuffled[: len(texts)]
        self._loaded = classifier.call("load", texts)
        self._guesses = Guesses(np.zeros(len(prompts), np.int64), np.full(len(prompts), math.inf))
        self._pilot = self._pool[:0]
        self._trained_on = 0

    async def run(self) -> bool:
        """Have the model label what teaches most, until few rows are in doubt or it is no use."""
        model = self._model
        is_judged = False
        await self._fit(await self._label_random_rows())
        while self._trained_on:
            left = model.unasked(self._pool)
            doubtful = self._doubtful(self._pool)
            if not is_judged and len(left) <= (1 - _JUDGED_AT) * len(self._pool):
                if len(doubtful) > _USELESS * len(left):
                    break
                is_judged = True
            share = len(doubtful) / max(len(left), 1)
            self._work.say(
                f"The student has learned from {self._trained_on:,} rows, and is unsure of "
                f"{share:.0%} of the others"
            )
            if len(doubtful) < _ENOUGH * self._trained_on:
                if len(self._pool) == len(model.prompts):  # so the pilot is of no further use
                    self._pilot = self._pilot[:0]
                    await self._fit(doubtful[: len(doubtful) // 2])
                return True
            size = min(math.ceil(_A_ROUND * len(doubtful)), max(_FEWEST, self._trained_on // 3))
            self._move_the_pilot_past(await model.ask(doubtful[:size], "The least sure rows"))
            await self._fit(doubtful[size : 2 * size], is_by_margin=True)
        self._work.say("The student does not learn these labels, so the model labels every row")
        return False

    async def ranking(self) -> Ranking:
        """Guess for the prompts outside the pool too, and rank all that the model has not seen."""
        model = self._model
        (classes, margins) = self._guesses
        others = model.unasked(model.prompts.shuffled[len(self._pool) :])
        for start in range(0, len(others), _TEXTS_A_CALL):
            some = others[start : start + _TEXTS_A_CALL]
            guessing = self._classifier.call("guess", list(model.prompts.texts(some)))
            doubtful = self._doubtful(others[:start]) if start else self._doubtful(self._pool)
            await self._meanwhile(guessing, doubtful[: len(doubtful) // 2])
            classes[some], margins[some] = guessing.result()
        return ranking_of(model, classes, margins, await self._guess_out_of_fold())

    async def _guess_out_of_fold(self) -> list[int]:
        """Guess for the random rows that it learned from, each by a fit without it; return them.

        They show in which class a rare label hides. A long file's sample does that alone.
        """
        model = self._model
        given = model.given[self._pool]
        if len(model.prompts) > _MOST_FOR_FOLDS or WRITTEN in given:
            return []
        places = np.flatnonzero(given >= 0)
        random = places[places < np.argmax(given == UNASKED)]
        classes = np.full(len(model.prompts), UNASKED)
        classes[self._pool[random]] = given[random]
        rows = model.rows_by_label(classes)
        if all(rows[label] >= _COMMON * len(random) for label in model.classes.every_label()):
            return []
        for fold in (random[start::_FOLDS] for start in range(_FOLDS)):
            others = np.setdiff1d(places, fold)
            with self._work.waiting():
                guesses = await self._classifier.call("fit", others, given[others], self._names())
            for every, guessed in zip(self._guesses, guesses, strict=True):
                every[self._pool[fold]] = guessed[fold]
        return list(map(int, self._pool[random]))

    def _names(self) -> list[str]:
        return [" ".join(label for _, label in labels) for labels in self._model.classes.labels]

    async def _label_random_rows(self) -> Numbers:
        """Have the model label the training set, and return what it may label during the first fit.

        That is the pilot, and then more random rows.
        """
        model = self._model
        state = self._work.state
        pool = self._pool
        training, pilot = (
            max(_FEWEST, round(share * min(len(model.prompts), 10 * len(pool))))
            for share in (_TRAINING, _PILOT)
        )
        left = model.unasked(pool)
        if state.pilot is None:
            state.pilot = left[:pilot]
            self._work.save()
        self._pilot = state.pilot
        left = left[~np.isin(left, state.pilot)]
        lacking = max(training - (len(pool) - len(left) - len(self._pilot)), 0)
        await model.ask(left[:lacking], "Random rows for the student")
        return np.concatenate([self._pilot, left[lacking : lacking + training]])

    async def _fit(self, spare: Numbers, *, is_by_margin: bool = False) -> None:
        """Fit the classifier again. In the meantime the model labels `spare` rows, in order."""
        model = self._model
        pool = self._pool
        (classes, margins) = self._guesses
        places = np.flatnonzero((model.given[pool] >= 0) & ~np.isin(pool, self._pilot))
        self._trained_on = len(places)
        if self._trained_on:
            fitting = self._classifier.call("fit", places, model.given[pool[places]], self._names())
            asked = await self._meanwhile(fitting, spare)
            self._move_the_pilot_past(asked if is_by_margin else asked[:0])
            classes[pool], margins[pool] = fitting.result()
            await model.ask(self._pilot, "Random rows for the student")

    async def _meanwhile(self, task: asyncio.Future[Any], spare: Numbers) -> Numbers:
        """Keep the server busy with spare rows until a task is done, and return those it got."""
        asked = await self._model.ask(spare, "While the student learns", until=task.done)
        with self._work.waiting():
            await self._loaded
            await task
        return asked

    def _move_the_pilot_past(self, asked: Numbers) -> None:
        """Give the training set the pilot's rows that were as doubtful as those just asked.

        So the pilot stays a random sample of the rows that are left.
        """
        margins = self._guesses.margins
        if len(asked) and len(self._pool) == len(margins):
            self._pilot = self._pilot[margins[self._pilot] >= margins[asked].max()]
            self._work.state.pilot = self._pilot
            self._work.save()

    def _doubtful(self, numbers: Numbers) -> Numbers:
        """Return those that would go to the model now, as the pilot shows; least sure first."""
        model = self._model
        (classes, margins) = self._guesses
        rows_left = max(model.prompts.weights[model.given == UNASKED].sum(), 1)
        wrong = self._pilot[classes[self._pilot] != model.given[self._pilot]]
        allowed = int(len(self._pilot) * self._work.budget / rows_left)
        cut = np.sort(margins[wrong])[::-1][allowed] if len(wrong) > allowed else -math.inf
        found = model.unasked(numbers[margins[numbers] <= cut])
        return found[np.argsort(margins[found], kind="stable")]
