"""How a task asks and is answered. Each shape is one file, listed here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from evalkit.task.answers import Answer, Reading
from evalkit.task.request import Request
from evalkit.task.schema import Schema
from evalkit.task.shapes.default import Default
from evalkit.task.task import Task


class Shape(Protocol):
    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        """The requests that ask about these items, in their order. All share an opening."""

    def read(self, answer: Answer) -> Sequence[Reading]:
        """One reading for each item of a request that was answered."""

    def cause(self, answer: Answer, outcome: str) -> str:
        """Why an item of it is not valid, in a few words."""


SHAPES: dict[str, Callable[[Task, Schema], Shape]] = {"default": Default}
