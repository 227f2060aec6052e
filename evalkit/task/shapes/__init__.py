"""How a task asks and is answered. Each shape is one file, listed here."""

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
    decoding: Decoding
    needs_a_constraint: bool  # it is asked otherwise on each engine

    def requests(self, prompts: Mapping[str, str], opening: int) -> list[Request]:
        """The requests that ask about these items, in their order. All share an opening."""

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        """One reading for each item of a request that was answered."""

    def values(self, answer: Answer) -> Sequence[Any]:
        """Each item's answer, laid out as in the task's schema. Some item must be valid."""

    def cause(self, answer: Answer, outcome: str) -> str:
        """Why an item of it is not valid, in a few words."""

    def code(self) -> ShapeCode:
        """What an exported program needs to ask and read alike."""


SHAPES: dict[str, Callable[[ShapeConfig], Shape]] = {
    "default": Default,
    "label-only": label_only,
    "prefilled": Prefilled,
    "letter": Letter,
}


def shape_named(name: str) -> Callable[[ShapeConfig], Shape]:
    if packed := re.fullmatch(r"packed-([0-9]{1,9})", name):
        if not 2 <= (size := int(packed[1])) <= MAX_PACK_SIZE:
            raise InputError(f"a pack holds from 2 to {MAX_PACK_SIZE} items, not {size}")
        return partial(Packed, size=size)
    if name not in SHAPES:
        raise InputError(f"unknown shape {name!r}; {suggest(name, [*SHAPES, 'packed-4'])}")
    return SHAPES[name]
