"""Phrases that name conditions, loads, weights and intervals."""

from collections.abc import Callable, Iterable, Sequence

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.model import BackendSummary
from evalkit.analysis.stats.intervals import Interval
from evalkit.store.conditions import Condition
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import figure

IN_YOUR_CURRENCY = "in the currency of your prices"


def interval(bounds: Interval | None, shown: Callable[[float], str] = figure) -> str:
    """Return " (95% interval LOW to HIGH)", or nothing if there is no interval."""
    return f" (95% interval {shown(bounds[0])} to {shown(bounds[1])})" if bounds else ""


def short_name(condition: Condition) -> str:
    """Return a condition's short name, such as "vllm c8"."""
    return f"{condition.setup} {condition.load.short}"


def level(figures: Figures) -> str:
    """Name a condition without its backend: its load, and its workload or variant."""
    variant = figures.condition.variant
    about = figures.workload or (variant if variant != DEFAULT_VARIANT else None)
    return f"{figures.condition.load} with {about}" if about else str(figures.condition.load)


def load_of(condition: Condition) -> str:
    """Name a condition's load, with its variant unless that is the default."""
    return f"{condition.load}{str(condition.setup).removeprefix(condition.backend)}"


def loads(finding: Finding) -> str:
    """List the loads of the conditions that a finding is about."""
    return join_loads(map(load_of, finding.conditions))


def join_loads(names: Iterable[str]) -> str:
    """Join the names of loads, saying "concurrency" only once: "concurrency 1, 4, 16"."""
    first, *others = names
    return ", ".join([first, *(name.removeprefix("concurrency ") for name in others)])


def from_to(low: str, high: str) -> str:
    """Return "LOW to HIGH", or a single value where both read the same."""
    return low if low == high else f"{low} to {high}"


def describe_weights(backend: BackendSummary) -> str:
    """Name a backend's model, with its weight format and size where they are known."""
    identity = backend.identity
    if identity is None:
        return "unknown"
    size = identity.parameters and f"{identity.parameters / 1e6:,.0f}M parameters"
    known = [identity.weight_format, identity.quantization]
    facts = [backend.weights or " ".join(filter(None, known)), size]
    inside = ", ".join(fact for fact in facts if fact)
    return f"{identity.model} ({inside})" if inside else identity.model


def no_longer_gives(paths: Sequence[str]) -> list[str]:
    """Return a sentence on the parts of the answer that a setup omits, if any."""
    return [f"It no longer gives: {', '.join(paths)}."] if paths else []
