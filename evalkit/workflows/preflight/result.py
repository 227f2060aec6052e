"""What a preflight returns."""

from dataclasses import dataclass, field

from evalkit.store.manifest import Dialect, SetupFacts, StoredFinding


@dataclass(frozen=True)
class PreflightResult:
    """A backend's usable setups, its dialect, and the problems that were found."""

    setups: dict[str, SetupFacts]  # by variant; one that the backend cannot take is left out
    dialect: Dialect
    problems: list[StoredFinding] = field(default_factory=list)
