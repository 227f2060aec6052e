"""All the findings about one backend's own behaviour."""

from collections.abc import Iterator, Sequence

from evalkit.analysis.figures.costs import cost_findings
from evalkit.analysis.figures.model import ClassificationFigures, Figures
from evalkit.analysis.findings.answers import failures, faulty_answers
from evalkit.analysis.findings.cache import cache_reuse, uncached_rubric
from evalkit.analysis.findings.delivery import delivery_findings
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.provenance import provenance_findings
from evalkit.analysis.findings.rates import rate_findings
from evalkit.analysis.findings.run import reported, unfinished
from evalkit.analysis.findings.truncation import truncation
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.text import figure, percent


def health_findings(
    backend: ScoredBackend, figures: Sequence[Figures], others: Sequence[ScoredBackend]
) -> list[Finding]:
    """Return every finding about one backend. `others` are used to compare token counts."""
    found = list(reported(backend.name, backend.problems))
    already_known = {problem.code for problem in backend.problems if not problem.variant}
    already_known |= {"prompt_truncated"} if "rubric_dropped" in already_known else set()
    seen = [*faulty_answers(backend), *truncation(backend, others), *cache_reuse(backend)]
    found += [finding for finding in seen if finding.code not in already_known]
    conditions = [measured for measured in figures if measured.backend == backend.name]
    return [
        *found,
        *failures(backend, conditions),
        *_client(backend, conditions),
        *_backlog(conditions),
        *rate_findings(backend),
        *uncached_rubric(backend),
        *cost_findings(backend),
        *delivery_findings(backend),
        *provenance_findings(backend),
        *unfinished(backend),
    ]


def _client(backend: ScoredBackend, conditions: Sequence[Figures]) -> Iterator[Finding]:
    """Yield a finding if the client, not the server, limited any of a backend's conditions."""
    evidence = {
        figures.condition: f"{figures.level} ({percent(client.cpu_share)} of a core, events "
        f"{client.loop_lag_s * 1000:.1f} ms late)"
        for figures in conditions
        if (client := figures.client) and client.bound
    }
    if evidence:
        who = (
            "The openai SDK, in one process," if backend.config.client == "openai" else "The client"
        )
        message = f"{who} may have limited the result at {'; '.join(evidence.values())}."
        yield Finding.on(evidence, "client_bound", message)


def _backlog(conditions: Sequence[Figures]) -> Iterator[Finding]:
    """Yield a finding if requests arrived faster than a backend answered, in any condition."""
    behind = {
        figures.condition: figures.requests_per_s
        for figures in conditions
        if isinstance(figures, ClassificationFigures) and figures.backlog_grew
    }
    if behind:
        clause = f"the backlog grew: it answered at most {figure(max(behind.values()))} a second"
        yield Finding.at(behind, "backlog", clause)
