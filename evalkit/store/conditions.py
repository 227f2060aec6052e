"""Loads, setups and conditions. Passes and figures are grouped by condition alone."""

import msgspec

from evalkit.task.decode import DECODE_PREFIX
from evalkit.task.variant import DEFAULT_VARIANT


class Load(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    """A concurrency, or arrivals at a rate."""

    concurrency: int  # under arrivals: the slots that its server is started with, or else 0
    rate: float = 0.0  # requests a second

    @property
    def size(self) -> float:
        """The arrival rate, or else the concurrency."""
        return self.rate or self.concurrency

    @property
    def short(self) -> str:
        """A short name, such as `c4` or `2/s`."""
        return f"{self.rate:g}/s" if self.rate else f"c{self.concurrency}"

    def __str__(self) -> str:
        return f"{self.rate:g} requests/s" if self.rate else f"concurrency {self.concurrency}"


class Setup(msgspec.Struct, frozen=True):
    """A backend and the variant that it is asked."""

    backend: str
    variant: str

    def __str__(self) -> str:
        """Name the backend, and the variant unless it is the default or a prompt length."""
        plain = self.variant == DEFAULT_VARIANT or self.variant.startswith(DECODE_PREFIX)
        return self.backend if plain else f"{self.backend} with {self.variant}"

    def under(self, load: Load) -> "Condition":
        """Return the condition of this setup under a load."""
        return Condition(self.backend, self.variant, load)


class Condition(msgspec.Struct, frozen=True):
    """A setup under one load."""

    backend: str
    variant: str
    load: Load

    @property
    def concurrency(self) -> int:
        """The load's concurrency."""
        return self.load.concurrency

    @property
    def setup(self) -> Setup:
        """The backend and the variant, without the load."""
        return Setup(self.backend, self.variant)

    def on(self, backend: str) -> "Condition":
        """Return the same variant and load on another backend."""
        return msgspec.structs.replace(self, backend=backend)

    def __str__(self) -> str:
        return f"{self.setup} at {self.load}"
