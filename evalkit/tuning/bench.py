"""What the search and the confirmation need of the servers."""

from collections.abc import Sequence
from typing import Protocol

from evalkit.analysis.tuning.evidence import Evidence, Trial
from evalkit.record.conditions import Condition, Setup
from evalkit.record.tuning import Stage


class Bench(Protocol):
    evidence: Evidence  # every trial so far

    @property
    def left_s(self) -> float: ...

    async def variants_of(self, backend: str) -> list[str]:
        """Those that it can take, which may mean starting it. There is none if it fails."""

    async def run(
        self, condition: Condition, stage: Stage, number: int, rows: Sequence[str]
    ) -> Trial | None:
        """None if the backend cannot be used so. A trial that is already stored costs no time."""

    def start_s(self, condition: Condition) -> float:
        """How long its server would take to start, from how things stand."""

    def items_a_request(self, setup: Setup) -> int: ...

    def forgets(self, backend: str) -> bool:
        """Return whether rows can be sent to it again without a cache flattering their rate."""


def at_once(bench: Bench, condition: Condition) -> int:
    """How many rows it has in flight."""
    return condition.concurrency * bench.items_a_request(condition.setup)
