"""The base class of findings."""

import msgspec

from evalkit.store.conditions import Condition


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """A warning in a report. Each kind is a subclass, beside the code that detects it."""

    code: str
    backend: str | None = None
    conditions: list[Condition] = []  # empty where it is about a whole backend or run
