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

from evalkit.errors import EvalkitError, InputError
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

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_MIN_RANDOM_ROWS = 200  # for training, and again for the holdout set
_TRAINING_SHARE = 0.02  # of the prompts
_HOLDOUT_SHARE = 0.01  # of the prompts
_POOL_ROWS = 100_000  # the most that a student learns from, which bounds its memory
_POOL_FEATURES = 16_000_000
_STOP_AT_DOUBTFUL_SHARE = 0.15  # training ends once fewer rows are in doubt, by the training set
_ROUND_SHARE = 0.2  # of the rows in doubt. Small, since most will not be once it has learned more
# A student is given up if the model has labelled the first share of the pool, and over the second
# share of the rest is still in doubt.
_GIVE_UP_LABELLED_SHARE = 0.2
_GIVE_UP_DOUBTFUL_SHARE = 0.8
_TEXTS_A_CALL = 20_000
_FOLDS = 3
_COMMON_LABEL_SHARE = 0.1  # of the rows: the sample alone shows that such a label is kept
_MAX_PROMPTS_FOR_FOLDS = 20_000


@dataclass(frozen=True)
class StageContext:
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
    is_simulated: bool

    async def rank(self, context: StageContext) -> Ranking | None:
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
        self.is_simulated = labeller.server.is_simulated
        self.identity = f"{labeller.answers.scope} {labeller.variant.shape.decoding.max_tokens}"

    async def rank(self, context: StageContext) -> Ranking:
        """Have it label every prompt that the model has not, and rank them by confidence."""
        model = context.model
        with context.waiting():
            # Two servers that evalkit starts may share a GPU.
            await model.labeller.session.aclose()
            own = ModelStage(self._labeller, model.prompts, model.classes, context.showing)
            try:
                await own.ask(model.unasked(model.prompts.shuffled), f"First stage: {self.name}")
            except InputError:
                raise
            except EvalkitError as error:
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


class ClassifierProcess:
    """A `Classifier` whose methods are called in turn, in the background."""

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._calls = ThreadPoolExecutor(1)
        # Not multiprocessing, which would run a user's script again to start its child.
        # This child also ends with its parent, even after `kill -9`, as its input closes.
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
        # One that is left behind by a stopped job fails, which need not be logged.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future

    def close(self) -> None:
        """End the process, whatever it is doing."""
        self._process.kill()
        self._calls.shutdown(cancel_futures=True)
        with suppress(OSError), self._errors, self._process:
            pass

    def _exchange(self, method: str, arguments: tuple[object, ...]) -> Any:
        """Send one call to the process, and wait for its result."""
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


class Student:
    """A classifier that is trained during the job."""

    name = identity = STUDENT
    is_simulated = False

    async def rank(self, context: StageContext) -> Ranking | None:
        """Train, and rank the prompts that the model has not answered; or give up."""
        if len(context.model.unasked(context.model.prompts.shuffled)) <= 2 * _MIN_RANDOM_ROWS:
            context.say("There are too few rows to train a student, so the model labels them all")
            return None
        with closing(ClassifierProcess()) as classifier:
            training = _Training(context, classifier)
            if not await training.run():
                return None
            return await training.ranking()

    def has_answered(self, keys: list[bytes]) -> list[bool]:
        """Return true for each prompt, as the ranking holds its answers."""
        return [True] * len(keys)

    def contents(self, values: list[list[Any]], keys: list[bytes]) -> list[str]:
        """Return its answers to some prompts: labels alone, and no confidence."""
        return [json.dumps([*labels, None]) for labels in values]


class _Training:
    """The rounds of one student. It learns from a pool: all prompts, or a random part of many."""

    def __init__(self, context: StageContext, classifier: ClassifierProcess) -> None:
        self._context = context
        self._model = context.model
        self._classifier = classifier
        prompts = context.model.prompts
        texts = []
        features = 0
        for text in prompts.texts(prompts.shuffled[:_POOL_ROWS]):
            texts.append(text)
            if (features := features + feature_count(text)) > _POOL_FEATURES:
                break
        self._pool = prompts.shuffled[: len(texts)]
        self._loaded = classifier.call("load", texts)
        self._guesses = Guesses(np.zeros(len(prompts), np.int64), np.full(len(prompts), math.inf))
        self._holdout = self._pool[:0]
        self._trained_on = 0

    async def run(self) -> bool:
        """Run active learning by margin sampling. Return false if the student does not learn."""
        model = self._model
        is_judged = False
        await self._fit(await self._label_random_rows())
        while self._trained_on:
            left = model.unasked(self._pool)
            doubtful = self._doubtful_prompts(self._pool)
            if not is_judged and len(left) <= (1 - _GIVE_UP_LABELLED_SHARE) * len(self._pool):
                if len(doubtful) > _GIVE_UP_DOUBTFUL_SHARE * len(left):
                    break
                is_judged = True
            share = len(doubtful) / max(len(left), 1)
            self._context.say(
                f"The student has learned from {self._trained_on:,} rows, and is unsure of "
                f"{share:.0%} of the others"
            )
            if len(doubtful) < _STOP_AT_DOUBTFUL_SHARE * self._trained_on:
                if len(self._pool) == len(model.prompts):  # so the holdout set is of no further use
                    self._holdout = self._holdout[:0]
                    await self._fit(doubtful[: len(doubtful) // 2])
                return True
            size = min(
                math.ceil(_ROUND_SHARE * len(doubtful)),
                max(_MIN_RANDOM_ROWS, self._trained_on // 3),
            )
            self._shrink_holdout_set(await model.ask(doubtful[:size], "The least sure rows"))
            await self._fit(doubtful[size : 2 * size], is_by_margin=True)
        self._context.say("The student does not learn these labels, so the model labels every row")
        return False

    async def ranking(self) -> Ranking:
        """Guess for the prompts outside the pool too, and rank all that the model has not seen."""
        model = self._model
        classes, margins = self._guesses
        others = model.unasked(model.prompts.shuffled[len(self._pool) :])
        for start in range(0, len(others), _TEXTS_A_CALL):
            some = others[start : start + _TEXTS_A_CALL]
            guessing = self._classifier.call("guess", list(model.prompts.texts(some)))
            doubtful = self._doubtful_prompts(others[:start] if start else self._pool)
            await self._label_while_waiting(guessing, doubtful[: len(doubtful) // 2])
            classes[some], margins[some] = guessing.result()
        return ranking_of(model, classes, margins, await self._guess_out_of_fold())

    async def _guess_out_of_fold(self) -> list[int]:
        """Guess for the random rows that it learned from, each by a fit without it; return them.

        They show in which class a rare label hides. A long file's sample does that alone.
        """
        model = self._model
        given = model.given[self._pool]
        if len(model.prompts) > _MAX_PROMPTS_FOR_FOLDS or WRITTEN in given:
            return []
        places = np.flatnonzero(given >= 0)
        random = places[places < np.argmax(given == UNASKED)]
        classes = np.full(len(model.prompts), UNASKED)
        classes[self._pool[random]] = given[random]
        rows = model.rows_by_label(classes)
        if all(
            rows[label] >= _COMMON_LABEL_SHARE * len(random)
            for label in model.classes.every_label()
        ):
            return []
        for fold in (random[start::_FOLDS] for start in range(_FOLDS)):
            others = np.setdiff1d(places, fold)
            with self._context.waiting():
                guesses = await self._classifier.call(
                    "fit", others, given[others], self._class_names()
                )
            for every, guessed in zip(self._guesses, guesses, strict=True):
                every[self._pool[fold]] = guessed[fold]
        return list(map(int, self._pool[random]))

    def _class_names(self) -> list[str]:
        return [" ".join(label for _, label in labels) for labels in self._model.classes.labels]

    async def _label_random_rows(self) -> Numbers:
        """Have the model label the training set, and return what it may label during the first fit.

        That is the holdout set, and then more random rows.
        """
        model = self._model
        state = self._context.state
        pool = self._pool
        training, holdout = (
            max(_MIN_RANDOM_ROWS, round(share * min(len(model.prompts), 10 * len(pool))))
            for share in (_TRAINING_SHARE, _HOLDOUT_SHARE)
        )
        left = model.unasked(pool)
        if state.pilot is None:
            state.pilot = left[:holdout]
            self._context.save()
        self._holdout = state.pilot
        left = left[~np.isin(left, state.pilot)]
        lacking = max(training - (len(pool) - len(left) - len(self._holdout)), 0)
        await model.ask(left[:lacking], "Random rows for the student")
        return np.concatenate([self._holdout, left[lacking : lacking + training]])

    async def _fit(self, spare: Numbers, *, is_by_margin: bool = False) -> None:
        """Fit the classifier again. In the meantime the model labels `spare` rows, in order."""
        model = self._model
        pool = self._pool
        classes, margins = self._guesses
        places = np.flatnonzero((model.given[pool] >= 0) & ~np.isin(pool, self._holdout))
        self._trained_on = len(places)
        if self._trained_on:
            fitting = self._classifier.call(
                "fit", places, model.given[pool[places]], self._class_names()
            )
            asked = await self._label_while_waiting(fitting, spare)
            if is_by_margin:
                self._shrink_holdout_set(asked)
            classes[pool], margins[pool] = fitting.result()
            await model.ask(self._holdout, "Random rows for the student")

    async def _label_while_waiting(self, task: asyncio.Future[Any], spare: Numbers) -> Numbers:
        """Keep the server busy with spare rows until a task is done, and return those it got."""
        asked = await self._model.ask(spare, "While the student learns", until=task.done)
        with self._context.waiting():
            await self._loaded
            await task
        return asked

    def _shrink_holdout_set(self, asked: Numbers) -> None:
        """Move the holdout rows that are as doubtful as those just asked into the training set.

        So the holdout set stays a random sample of the rows that are left.
        """
        margins = self._guesses.margins
        if len(asked) and len(self._pool) == len(margins):
            self._holdout = self._holdout[margins[self._holdout] >= margins[asked].max()]
            self._context.state.pilot = self._holdout
            self._context.save()

    def _doubtful_prompts(self, numbers: Numbers) -> Numbers:
        """Return the prompts below the cut that the holdout set suggests, the least sure first."""
        model = self._model
        classes, margins = self._guesses
        rows_left = max(model.prompts.weights[model.given == UNASKED].sum(), 1)
        wrong = self._holdout[classes[self._holdout] != model.given[self._holdout]]
        allowed = int(len(self._holdout) * self._context.budget / rows_left)
        cut = -math.inf
        if len(wrong) > allowed:
            cut = np.sort(margins[wrong])[::-1][allowed]
        found = model.unasked(numbers[margins[numbers] <= cut])
        return found[np.argsort(margins[found], kind="stable")]
