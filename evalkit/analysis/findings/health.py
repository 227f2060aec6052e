"""All the findings about one backend's own behaviour."""

from collections.abc import Iterator, Sequence

from evalkit.analysis.figures.costs import cost_findings
from evalkit.analysis.figures.model import ClassificationFigures, Figures
from evalkit.analysis.findings.answers import failures, faulty_answers
from evalkit.analysis.findings.cache import cache_reuse
from evalkit.analysis.findings.delivery import delivery_findings
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.provenance import provenance_findings
from evalkit.analysis.findings.rates import rate_findings
from evalkit.analysis.findings.run import reported, unfinished
from evalkit.analysis.findings.truncation import truncation
from evalkit.analysis.scoring.backends import ScoredBackend


class ClientBound(Finding, frozen=True, kw_only=True):
    code: str = "client_bound"
    figures: list[Figures]
    through_sdk: bool


class Backlog(Finding, frozen=True, kw_only=True):
    code: str = "backlog"
    kept_up_with: float  # answers a second, at the most


def health_findings(
    backend: ScoredBackend, figures: Sequence[Figures], others: Sequence[ScoredBackend]
) -> list[Finding]:
    found = reported(backend.name, backend.facts.problems)
    already_known = {one.code for one in backend.facts.problems if not one.variant}
    seen = [*faulty_answers(backend), *truncation(backend, others), *cache_reuse(backend)]
    found += [one for one in seen if one.code not in already_known]
    own = [one for one in figures if one.backend == backend.name]
    return [
        *found,
        *failures(backend, own),
        *_client(backend, own),
        *_backlog(backend, own),
        *rate_findings(backend),
        *cost_findings(backend),
        *delivery_findings(backend),
        *provenance_findings(backend),
        *unfinished(backend),
    ]


def _client(backend: ScoredBackend, own: Sequence[Figures]) -> Iterator[Finding]:
    if bound := [one for one in own if one.client and one.client.bound]:
        yield ClientBound(
            backend=backend.name,
            conditions=[one.condition for one in bound],
            figures=bound,
            through_sdk=backend.config.client == "openai",
        )


def _backlog(backend: ScoredBackend, own: Sequence[Figures]) -> Iterator[Finding]:
    if behind := [
        one for one in own if isinstance(one, ClassificationFigures) and one.backlog_grew
    ]:
        yield Backlog(
            backend=backend.name,
            conditions=[one.condition for one in behind],
            kept_up_with=max(one.requests_per_s for one in behind),
        )
