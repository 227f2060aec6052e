"""What a labelling job came to. Field names are JSON keys."""

import msgspec

from evalkit.store.conditions import Condition
from evalkit.store.race import Setting


class FirstFailure(msgspec.Struct):
    """The first row with some outcome."""

    row: int  # from 1
    outcome: str
    cause: str


class JobResult(msgspec.Struct, kw_only=True):
    output: str
    journal: str
    simulated: bool
    condition: Condition
    settings: dict[str, Setting]
    rows: int
    outcomes: dict[str, int]
    labels: dict[str, dict[str, int]]  # by field, the commonest first
    added_columns: list[str]
    examples: list[FirstFailure]
    requests: int
    spent_s: float  # over all of its sittings
    forecast_s: float | None
    cost: float | None
    warnings: list[str]
    notes: list[str]

    @property
    def valid(self) -> int:
        return self.outcomes.get("valid", 0)
