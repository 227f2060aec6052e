"""Shapes: the ways to turn a task into requests and parse the answers, registered by name."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from evalkit.errors import InputError, suggest
from evalkit.task.answers import Answer, ParsedAnswer
from evalkit.task.request import Request
from evalkit.task.shapes.config import ShapeCode, ShapeConfig
from evalkit.task.shapes.default import Default, label_only
from evalkit.task.shapes.letter import Letter
from evalkit.task.shapes.packed import Packed
from evalkit.task.shapes.prefilled import Prefilled
from evalkit.task.task import Decoding

MAX_PACK_SIZE = 100


class Shape(Protocol):
    """A way to build the requests for a task and to parse their answers."""

    decoding: Decoding
    needs_a_constraint: bool  # its requests depend on the backend's OutputConstraint

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        """Return the requests for these items, in order.

        `opening` is the length of the prefix that all the prompts share.
        """

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        """Parse an answered request into one result for each of its items."""

    def values(self, answer: Answer) -> Sequence[Any]:
        """Return each item's answer, laid out as in the task's schema. Some item must be valid."""

    def cause(self, answer: Answer, outcome: str) -> str:
        """Say in a few words why an item of the answer is not valid."""

    def code(self) -> ShapeCode:
        """Return the code that an exported program needs to ask and parse in the same way."""


SHAPES: dict[str, Callable[[ShapeConfig], Shape]] = {
    "default": Default,
    "label-only": label_only,
    "prefilled": Prefilled,
    "letter": Letter,
}


def shape_named(name: str) -> Callable[[ShapeConfig], Shape]:
    """Return the factory for a shape's name, such as "letter" or "packed-4"."""
    if packed := re.fullmatch(r"packed-([0-9]{1,9})", name):
        if not 2 <= (size := int(packed[1])) <= MAX_PACK_SIZE:
            raise InputError(f"a pack holds from 2 to {MAX_PACK_SIZE} items, not {size}")
        return partial(Packed, size=size)
    if name not in SHAPES:
        raise InputError(f"unknown shape {name!r}; {suggest(name, [*SHAPES, 'packed-4'])}")
    return SHAPES[name]
