"""Findings about one backend's own behaviour, and an example of each kind of invalid answer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.cache import cache_findings
from evalkit.analysis.findings.finding import finding
from evalkit.analysis.model import Example, Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.record.manifest import Problem
from evalkit.task.prompts import count_words, looks_cut
from evalkit.text import counted, one_line, percent, sentence

_GOOD_OUTCOMES = ("valid", "answered")
_TOLERATED_SHARE = 0.01
_EXAMPLE_CHARS = 300


def problem_finding(backend: str, problem: Problem) -> Finding:
    level = f"at {problem.load}, " if problem.load else ""
    return finding(
        problem.code, backend, sentence(level + problem.message), problem.log_tail or None
    )


def health_findings(
    backend: ScoredBackend, conditions: Sequence[Figures], others: Sequence[ScoredBackend]
) -> list[Finding]:
    found = [problem_finding(backend.name, problem) for problem in backend.facts.problems]
    already_known = {one.code for one in found}
    seen = [*_from_answers(backend), *_truncation(backend, others), *cache_findings(backend)]
    found += [one for one in seen if one.code not in already_known]
    own = [one for one in conditions if one.backend == backend.name]
    return [*found, *_failures(backend, own), *_client(backend.name, own), *_unfinished(backend)]


def examples(backend: ScoredBackend) -> Iterator[Example]:
    shown = set(_GOOD_OUTCOMES)
    for one in backend.passes:
        for outcome in sorted(set(one.outcomes) - shown):
            shown.add(outcome)
            result = next(result for result in one.results if result.reading.outcome == outcome)
            response = result.response
            yield Example(
                condition=one.condition,
                id=result.id,
                outcome=outcome,
                cause=one_line(one.variant.cause(response, outcome), _EXAMPLE_CHARS),
                text=(response.text or response.reasoning)[:_EXAMPLE_CHARS],
            )


def _failures(backend: ScoredBackend, conditions: Sequence[Figures]) -> Iterator[Finding]:
    parts = []
    for one in conditions:
        bad = Counter({k: n for k, n in (one.outcomes or {}).items() if k not in _GOOD_OUTCOMES})
        if bad.total() > _TOLERATED_SHARE * (one.attempted or 0):
            kinds = ", ".join(f"{count:,} {outcome}" for outcome, count in bad.most_common())
            parts.append(f"{bad.total():,} of {one.attempted:,} at {_level(one)} ({kinds})")
    message = f"No valid answer to {'; '.join(parts)}." if parts else ""
    if failing := sum(one.failing and one.padded for one in backend.passes):
        message += (
            f" In {counted(failing, 'pass')} over 5% of requests, unscored ones included, got no "
            "answer, so the rate there is valid items over wall time."
        )
    if message:
        yield finding("failures", backend.name, message.strip())


def _level(condition: Figures) -> str:
    workload = f" with {condition.workload}" if condition.workload else ""
    return f"{condition.condition.load}{workload}"


def _client(name: str, conditions: Sequence[Figures]) -> Iterator[Finding]:
    evidence = [
        f"{_level(one)} ({percent(one.client.cpu_share)} of a core, events "
        f"{one.client.loop_lag_s * 1000:.1f} ms late)"
        for one in conditions
        if one.client and one.client.bound
    ]
    if evidence:
        message = f"The client may have limited the result at {'; '.join(evidence)}."
        yield finding("client_bound", name, message)


def _unfinished(backend: ScoredBackend) -> Iterator[Finding]:
    server, race = backend.facts, backend.run.manifest.race
    planned = len(backend.planned) * race.repeats
    if server.ready and len(backend.passes) < planned:
        message = f"{len(backend.passes)} of its {counted(planned, 'pass')} finished."
        yield finding("incomplete_run", backend.name, message)
    elif not server.ready and not server.problems:
        yield finding("incomplete_run", backend.name, "The run stopped before it was checked.")


def _from_answers(backend: ScoredBackend) -> Iterator[Finding]:
    panel, name = backend.run.panel, backend.name
    thought = sum(response.thought for response in backend.answers())
    if thought and not (panel and panel.variant.task.thinking):
        message = f"The model thought in {counted(thought, 'answer')}; thinking is meant to be off."
        yield finding("thinking_on", name, message)
    judged = Counter(
        (result.reading.outcome, result.reading.label is None)
        for one in backend.passes
        for result in one.results
    )
    if broken := judged["invalid_json", True] + judged["schema_violation", True]:
        message = f"{counted(broken, 'answer')} ended normally but broke the schema."
        yield finding("schema_not_enforced", name, message)
    if unlabelled := judged["valid", True]:
        yield finding("no_label", name, f"No label in {counted(unlabelled, 'valid answer')}.")


def prompt_counts(backend: ScoredBackend) -> dict[str, int]:
    return {one.items[0]: one.prompt_tokens for one in backend.answers() if one.prompt_tokens}


def _truncation(backend: ScoredBackend, others: Sequence[ScoredBackend]) -> Iterator[Finding]:
    panel = backend.run.panel
    if panel is None or not (counts := prompt_counts(backend)):
        return
    rubric_words = count_words(panel.variant.task.rubric)
    cut = {
        item_id
        for item_id, prompt in panel.variant.prompts.items()
        if item_id in counts and looks_cut(counts[item_id], rubric_words + count_words(prompt))
    }
    for other in others:
        same_prompts = other.run.manifest.requests_digest == backend.run.manifest.requests_digest
        if other is not backend and same_prompts:
            cut |= _far_below(counts, prompt_counts(other))
    if cut:
        example = min(cut)
        yield finding(
            "prompt_truncated",
            backend.name,
            f"For {counted(len(cut), 'item')} the server counted far fewer tokens than the prompt "
            f"has words, or than another backend counted (item {example}: {counts[example]:,}).",
        )


def _far_below(counts: dict[str, int], theirs: dict[str, int]) -> set[str]:
    """Tokenizers and templates differ, so a ratio is judged against the usual one."""
    ratios = {key: counts[key] / theirs[key] for key in counts.keys() & theirs.keys()}
    usual = median(ratios.values()) if ratios else 1.0
    return {key for key, ratio in ratios.items() if ratio < 0.7 * min(usual, 1.0) or ratio < 0.4}
