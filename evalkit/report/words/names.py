"""What conditions and weights are called."""

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.model import BackendSummary
from evalkit.record.conditions import Condition
from evalkit.task.variant import DEFAULT_VARIANT


def short_name(condition: Condition) -> str:
    return f"{condition.setup} c{condition.concurrency}"


def level(figures: Figures) -> str:
    """A condition, where its backend is already named."""
    variant = figures.condition.variant
    about = figures.workload or (variant if variant != DEFAULT_VARIANT else None)
    return f"{figures.condition.load} with {about}" if about else str(figures.condition.load)


def loads(finding: Finding) -> str:
    levels = dict.fromkeys(str(condition.concurrency) for condition in finding.conditions)
    return f"concurrency {', '.join(levels)}"


def describe_weights(backend: BackendSummary) -> str:
    identity = backend.identity
    if identity is None:
        return "unknown"
    size = identity.parameters and f"{identity.parameters / 1e6:,.0f}M parameters"
    known = [identity.weight_format, identity.quantization]
    facts = [backend.weights or " ".join(filter(None, known)), size]
    inside = ", ".join(fact for fact in facts if fact)
    return f"{identity.model} ({inside})" if inside else identity.model
