"""What is measured. A condition is the only key that passes and figures are grouped by."""

import msgspec

from evalkit.task.decode import DECODE_PREFIX
from evalkit.task.variant import DEFAULT_VARIANT


class Load(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    """A concurrency, or arrivals at a rate."""

    concurrency: int  # under arrivals: the slots that its server is started with, or else 0
    rate: float = 0.0  # requests a second

    @property
    def size(self) -> float:
        return self.rate or self.concurrency

    @property
    def short(self) -> str:
        return f"{self.rate:g}/s" if self.rate else f"c{self.concurrency}"

    def __str__(self) -> str:
        return f"{self.rate:g} requests/s" if self.rate else f"concurrency {self.concurrency}"


class Setup(msgspec.Struct, frozen=True):
    backend: str
    variant: str

    def __str__(self) -> str:
        """A decode run's prompt length is said apart."""
        plain = self.variant == DEFAULT_VARIANT or self.variant.startswith(DECODE_PREFIX)
        return self.backend if plain else f"{self.backend} with {self.variant}"

    def under(self, load: Load) -> "Condition":
        return Condition(self.backend, self.variant, load)


class Condition(msgspec.Struct, frozen=True):
    """A setup under one load."""

    backend: str
    variant: str
    load: Load

    @property
    def concurrency(self) -> int:
        return self.load.concurrency

    @property
    def setup(self) -> Setup:
        return Setup(self.backend, self.variant)

    def on(self, backend: str) -> "Condition":
        """The same work, given to another backend."""
        return msgspec.structs.replace(self, backend=backend)

    def __str__(self) -> str:
        return f"{self.setup} at {self.load}"
