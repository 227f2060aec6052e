"""The backends that a tune may try, and which lie one change apart."""

from collections.abc import Mapping
from dataclasses import dataclass

from evalkit.record.race import Setting


@dataclass(frozen=True)
class Space:
    levels: Mapping[str, list[int]]  # by backend, rising; the first backend is the baseline's
    settings: Mapping[str, Setting]

    def families(self) -> list[list[str]]:
        """For each backend that the user named, the names of its settings."""
        families: dict[str, list[str]] = {}
        for name in self.levels:
            setting = self.settings.get(name)
            families.setdefault(setting.backend if setting else name, []).append(name)
        return list(families.values())

    def keys_of(self, backend: str) -> list[str]:
        return list(self.settings[backend].values) if backend in self.settings else []

    def neighbours(self, backend: str, key: str) -> list[str]:
        """Its settings that differ from it in that key alone."""
        own = self.settings[backend]
        return [
            name
            for name, other in self.settings.items()
            if name != backend and other.backend == own.backend
            if other.values | {key: own.values[key]} == own.values
        ]
