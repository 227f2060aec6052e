"""What is measured. A condition is the only key that passes and figures are grouped by."""

import msgspec

from evalkit.task.decode import DECODE_PREFIX
from evalkit.task.variant import DEFAULT_VARIANT


class Load(msgspec.Struct, frozen=True, order=True):
    concurrency: int

    def __str__(self) -> str:
        return f"concurrency {self.concurrency}"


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
