"""Whether the backends were given the same work on the same terms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, groupby, product, starmap
from statistics import median

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.model import BackendSummary, RunSummary
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.store.manifest import Identity

_SHORTER = 0.10
_ASPECTS: dict[str, Callable[[RunSummary], str]] = {
    "task": lambda run: (run.requests_digest or "")[:12],
    "label_path": lambda run: run.label_path,
    "method": lambda run: run.method,
    "cache": lambda run: run.cache,
    "host": lambda run: ", ".join([run.host.system, *run.host.gpus]),
}


class WeightsDiffer(Finding, frozen=True, kw_only=True):
    code: str = "not_like_for_like"
    backends: list[BackendSummary]


class RunsDiffer(Finding, frozen=True, kw_only=True):
    code: str = "not_like_for_like"
    aspect: str
    values: list[tuple[str, str]]  # by run


class ShorterAnswers(Finding, frozen=True, kw_only=True):
    code: str = "shorter_answers"
    tokens: float
    longest: str
    longest_tokens: float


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
    if a.engine != b.engine and a.parameters and b.parameters:  # they name one model differently
        if a.quantization and b.quantization:
            return True
        stated, other = (a, b) if a.quantization else (b, a)
        if stated.quantization:  # older builds of llama.cpp name it only in the file's name
            return stated.quantization.lower() in (other.source or other.model).lower()
    return (a.source or a.model) == (b.source or b.model)


def _differ(a: Identity, b: Identity, *fields: str) -> bool:
    pairs = ((getattr(a, name), getattr(b, name)) for name in fields)
    return any(x and y and str(x).lower() != str(y).lower() for x, y in pairs)


def comparability_findings(
    backends: Sequence[BackendSummary], runs: Sequence[RunSummary]
) -> Iterator[Finding]:
    known = [backend for backend in backends if backend.identity]
    # The settings of one backend differ because the user asked for that.
    families = [list(own) for _, own in groupby(known, lambda one: one.family)]
    if not all(any(starmap(_same_weights, product(*pair))) for pair in combinations(families, 2)):
        yield WeightsDiffer(backends=known)
    for aspect, read in _ASPECTS.items():
        if len(set(map(read, runs))) > 1:
            yield RunsDiffer(aspect=aspect, values=[(run.name, read(run)) for run in runs])


def _typical_length(summary: BackendSummary, scored: ScoredBackend | None) -> float | None:
    """The median of valid answers, which runaway ones do not move. A study has only a mean."""
    if scored is None or not scored.run.panel:
        return summary.mean_output_tokens
    results = (result for one in scored.plain_passes for result in one.results)
    valid = [one.response.output_tokens for one in results if one.parsed.outcome == "valid"]
    return median(counted) if (counted := list(filter(None, valid))) else None


def shorter_answer_findings(
    backends: Sequence[BackendSummary], scored: Mapping[str, ScoredBackend]
) -> Iterator[Finding]:
    firsts = (next(own) for _, own in groupby(backends, lambda one: one.family))
    lengths = {one.name: n for one in firsts if (n := _typical_length(one, scored.get(one.name)))}
    for name, length in lengths.items():
        longest = max(lengths, key=lengths.__getitem__)
        if 1 - length / lengths[longest] > _SHORTER:
            yield ShorterAnswers(
                backend=name, tokens=length, longest=longest, longest_tokens=lengths[longest]
            )
