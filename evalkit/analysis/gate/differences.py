"""What differs between two runs' servers, tasks and races."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import UNSET

from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.conditions import Condition
from evalkit.store.reader import StoredRun
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant
from evalkit.text import figure

_TOO_LONG_TO_SHOW = ("rubric", "template", "examples", "request")


class Difference(NamedTuple):
    """One property that differs between the baseline and the candidate."""

    of: str  # a backend's name, "task" or "race"
    key: str
    values: tuple[object, object] | None = None  # before and after, where they are short

    def __str__(self) -> str:
        """Describe one difference between the runs, with both values where they are known."""
        if self.values is None:
            return f"{self.of}: {self.key} changed"
        if self.key == "weight_bytes":
            sizes = (
                f"{figure(size / 1e6)} MB" if isinstance(size, int) else "unknown"
                for size in self.values
            )
            return f"{self.of}: weights of {' → '.join(sizes)}"
        was, now = ("none" if value is None else value for value in self.values)
        return f"{self.of}: {self.key} {was} → {now}"


def _differing(of: str, old: object, new: object, keys: Iterable[str]) -> Iterator[Difference]:
    """Yield a difference for each attribute in `keys` that changed from `old` to `new`."""
    for key in keys:
        if (was := getattr(old, key)) != (now := getattr(new, key)):
            was, now = (None if value is UNSET else value for value in (was, now))
            yield Difference(of, key, None if key in _TOO_LONG_TO_SHOW else (was, now))


def server_differences(a: ScoredBackend, b: ScoredBackend) -> Iterator[Difference]:
    """Yield the differences in two backends' identity and configuration."""
    old = a.facts.identity
    new = b.facts.identity
    if old and new:
        yield from (
            Difference(b.name, key, (was, now)) for key, was, now in new.differences_from(old)
        )
    keys = ("start", "env", "extra_body", "omit", "stream", "client", "weights")
    yield from _differing(b.name, a.config, b.config, keys)
    if a.model and b.model and a.model != b.model and old and new and old.model == new.model:
        yield Difference(b.name, "model in replies", (a.model, b.model))
    runs = a.run.manifest, b.run.manifest
    masked = [
        run.withheld_digests.get(backend.name) for run, backend in zip(runs, (a, b), strict=True)
    ]
    if masked[0] != masked[1] and not any(run.race_fingerprint for run in runs):
        yield Difference(b.name, "a masked header or variable")


def load_differences(before: Condition, after: Condition) -> Iterator[Difference]:
    """Yield a difference if a setup was sent at another concurrency or arrival rate."""
    if before.load.size != after.load.size or bool(before.load.rate) != bool(after.load.rate):
        yield Difference(after.backend, "sent at", (str(before.load), str(after.load)))


def task_differences(baseline: StoredRun, candidate: StoredRun) -> Iterator[Difference]:
    """Yield the differences in two runs' tasks, schemas, prompts, method and cache mode."""
    for name, old in baseline.variants.items():
        new = candidate.variants.get(name)
        of = "task" if name == DEFAULT_VARIANT else name
        if isinstance(old, TaskVariant) and isinstance(new, TaskVariant):
            yield from _differing(of, old.task, new.task, old.task.__struct_fields__)
            if not old.schema.is_same(new.schema):
                yield Difference(of, "schema")
            shared = old.prompts.keys() & new.prompts.keys()
            is_rendered_alike = all(old.prompts[key] == new.prompts[key] for key in shared)
            if old.task.template == new.task.template and not is_rendered_alike:
                yield Difference(of, "prompts")
    races = baseline.manifest.race, candidate.manifest.race
    yield from _differing("race", *races, ("method", "cache"))
