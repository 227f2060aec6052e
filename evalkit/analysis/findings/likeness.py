"""Whether the backends were given the same work on the same terms."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, groupby, product, starmap

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.model import BackendSummary, RunSummary
from evalkit.record.manifest import Identity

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
    # The settings of one backend differ because the user asked for that.
    families = [list(own) for _, own in groupby(known, lambda one: one.family)]
    if not all(any(starmap(_same_weights, product(*pair))) for pair in combinations(families, 2)):
        yield WeightsDiffer(backends=known)
    for aspect, read in _ASPECTS.items():
        if len(set(map(read, runs))) > 1:
            yield RunsDiffer(aspect=aspect, values=[(run.name, read(run)) for run in runs])


def shorter_answer_findings(backends: Sequence[BackendSummary]) -> Iterator[Finding]:
    firsts = (next(own) for _, own in groupby(backends, lambda one: one.family))
    lengths = {one.name: one.mean_output_tokens for one in firsts if one.mean_output_tokens}
    for name, length in lengths.items():
        longest = max(lengths, key=lengths.__getitem__)
        if 1 - length / lengths[longest] > _SHORTER:
            yield ShorterAnswers(
                backend=name, tokens=length, longest=longest, longest_tokens=lengths[longest]
            )
