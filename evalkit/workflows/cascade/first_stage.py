"""What a first stage is given and gives, and a cheaper backend as one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from evalkit.client.engines.probe import Unusable
from evalkit.execution.failures import WorkStopped
from evalkit.store.cascades import CascadeState, Numbers, Ranking
from evalkit.workflows.cascade.stage import ModelStage, Showing
from evalkit.workflows.label.labeller import ModelLabeller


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
