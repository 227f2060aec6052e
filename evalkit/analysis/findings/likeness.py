"""Whether the backends were given the same work on the same terms."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from evalkit.analysis.findings.finding import finding
from evalkit.analysis.model import BackendSummary, Finding, RunSummary
from evalkit.record.manifest import Identity
from evalkit.text import percent

_SHORTER = 0.10


def describe_weights(backend: BackendSummary) -> str:
    identity = backend.identity
    if identity is None:
        return "unknown"
    size = identity.parameters and f"{identity.parameters / 1e6:,.0f}M parameters"
    known = [identity.weight_format, identity.quantization]
    facts = [backend.weights or " ".join(filter(None, known)), size]
    inside = ", ".join(fact for fact in facts if fact)
    return f"{identity.model} ({inside})" if inside else identity.model


def _same_weights(first: BackendSummary, second: BackendSummary) -> bool:
    """True only where what the servers or the user said shows it."""
    a, b = first.identity, second.identity
    assert a and b
    if first.weights and second.weights:
        return first.weights == second.weights
    if a.engine == b.engine and a.digest and b.digest:
        return a.digest == b.digest
    if (
        _differ(a, b, "quantization", "parameters", "revision")
        or a.weight_format != b.weight_format
    ):
        return False
    if (a.engine, a.version) == (b.engine, b.version) and a.quantization != b.quantization:
        return False  # this build reports quantisation, so one side has none
    fully_described = all((a.quantization, b.quantization, a.parameters, b.parameters))
    if fully_described and a.engine != b.engine:  # engines name one model differently
        return True
    return (a.source or a.model) == (b.source or b.model)


def _differ(a: Identity, b: Identity, *fields: str) -> bool:
    pairs = ((getattr(a, name), getattr(b, name)) for name in fields)
    return any(x and y and str(x).lower() != str(y).lower() for x, y in pairs)


def likeness_findings(
    backends: Sequence[BackendSummary], runs: Sequence[RunSummary]
) -> Iterator[Finding]:
    known = [backend for backend in backends if backend.identity]
    if not all(_same_weights(a, b) for a, b in combinations(known, 2)):
        message = f"The weights are not shown to be the same: {_grouped(known, describe_weights)}."
        yield finding("not_like_for_like", None, message)
    aspects: dict[str, Callable[[RunSummary], str]] = {
        "task (rubric, template, schema or decoding)": lambda run: (run.requests_digest or "")[:12],
        "property that is the label": lambda run: run.label_path,
        "method": lambda run: run.method,
        "cache mode": lambda run: run.cache,
        "client machine": lambda run: ", ".join([run.host.system, *run.host.gpus]),
    }
    for aspect, describe in aspects.items():
        if len(set(map(describe, runs))) > 1:
            values = "; ".join(f"{run.name}: {describe(run)}" for run in runs)
            yield finding("not_like_for_like", None, f"The {aspect} differs ({values}).")


def _grouped(backends: Sequence[BackendSummary], describe: Callable[[BackendSummary], str]) -> str:
    groups = defaultdict(list)
    for backend in backends:
        groups[describe(backend)].append(backend.name)
    return "; ".join(f"{', '.join(names)}: {value}" for value, names in groups.items())


def shorter_answer_findings(backends: Sequence[BackendSummary]) -> Iterator[Finding]:
    lengths = {one.name: one.mean_output_tokens for one in backends if one.mean_output_tokens}
    for name, length in lengths.items():
        longest = max(lengths, key=lengths.__getitem__)
        if (shortfall := 1 - length / lengths[longest]) > _SHORTER:
            yield finding(
                "shorter_answers",
                name,
                f"Its answers average {length:.0f} tokens, {percent(shortfall)} fewer than the "
                f"{lengths[longest]:.0f} of {longest}.",
            )
