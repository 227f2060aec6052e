"""Check that the backends were given the same work under the same conditions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, groupby, product, starmap
from statistics import median

from evalkit.analysis.comparison.answers import by_row
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.model import BackendSummary, RunSummary, describe_weights
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.manifest import Identity
from evalkit.text import percent

_SHORTER_BY = 0.10
_ASPECTS: dict[str, Callable[[RunSummary], str]] = {
    "task (rubric, template, schema or decoding)": lambda run: (run.requests_digest or "")[:12],
    "property that is the label": lambda run: run.label_path,
    "method": lambda run: run.method,
    "cache mode": lambda run: run.cache,
    "client machine": lambda run: ", ".join([run.host.system, *run.host.gpus]),
}


def _same_weights(first: BackendSummary, second: BackendSummary) -> bool:
    """Return whether the servers' identities or the user's settings show the same weights."""
    a = first.identity
    b = second.identity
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
    if a.engine != b.engine and a.parameters and b.parameters:  # they name one model differently
        if a.quantization and b.quantization:
            return True
        stated, other = (a, b) if a.quantization else (b, a)
        if stated.quantization:  # older builds of llama.cpp name it only in the file's name
            return stated.quantization.lower() in (other.source or other.model).lower()
    return (a.source or a.model) == (b.source or b.model)


def _differ(a: Identity, b: Identity, *fields: str) -> bool:
    """Return whether any of these fields is known on both sides and differs, ignoring case."""
    pairs = ((getattr(a, name), getattr(b, name)) for name in fields)
    return any(x and y and str(x).lower() != str(y).lower() for x, y in pairs)


def comparability_findings(
    backends: Sequence[BackendSummary], runs: Sequence[RunSummary]
) -> Iterator[Finding]:
    """Yield findings on backends with different weights, and on runs measured differently."""
    known = [backend for backend in backends if backend.identity]
    # The settings of one backend differ because the user asked for that.
    families = [list(settings) for _, settings in groupby(known, lambda backend: backend.family)]
    if not all(any(starmap(_same_weights, product(*pair))) for pair in combinations(families, 2)):
        groups = by_row((describe_weights(backend), backend.name) for backend in known)
        details = "; ".join(f"{', '.join(names)}: {value}" for value, names in groups.items())
        yield Finding("not_like_for_like", f"The weights are not shown to be the same: {details}.")
    for aspect, read in _ASPECTS.items():
        if len(set(map(read, runs))) > 1:
            values = "; ".join(f"{run.name}: {read(run)}" for run in runs)
            yield Finding("not_like_for_like", f"The {aspect} differs ({values}).")


def _typical_length(summary: BackendSummary, scored: ScoredBackend | None) -> float | None:
    """Return the median length of valid answers, which resists outliers, or a study's mean."""
    if scored is None or not scored.run.panel:
        return summary.mean_output_tokens
    results = (result for scored_pass in scored.plain_passes for result in scored_pass.results)
    valid = [
        result.response.output_tokens for result in results if result.parsed.outcome == "valid"
    ]
    return median(counted) if (counted := list(filter(None, valid))) else None


def shorter_answer_findings(
    backends: Sequence[BackendSummary], scored: Mapping[str, ScoredBackend]
) -> Iterator[Finding]:
    """Yield a finding for each backend whose answers are much shorter than another's."""
    firsts = (next(settings) for _, settings in groupby(backends, lambda backend: backend.family))
    lengths = {
        backend.name: n
        for backend in firsts
        if (n := _typical_length(backend, scored.get(backend.name)))
    }
    for name, length in lengths.items():
        longest = max(lengths, key=lengths.__getitem__)
        if (fewer := 1 - length / lengths[longest]) > _SHORTER_BY:
            message = (
                f"Its typical answer has {length:.0f} tokens, {percent(fewer)} fewer than the "
                f"{lengths[longest]:.0f} of {longest}."
            )
            yield Finding("shorter_answers", message, name)
