"""What every finding has. Each kind is a subclass, beside the code that detects it."""

import msgspec

from evalkit.store.conditions import Condition


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    code: str
    backend: str | None = None
    conditions: list[Condition] = []  # empty where it is about a whole backend or run
