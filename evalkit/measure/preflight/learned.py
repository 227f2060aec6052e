"""What a preflight returns."""

from dataclasses import dataclass, field

from evalkit.record.manifest import Dialect, Problem, SetupFacts


@dataclass(frozen=True)
class Learned:
    setups: dict[str, SetupFacts]  # by variant; one that the backend cannot take is left out
    dialect: Dialect
    problems: list[Problem] = field(default_factory=list)
