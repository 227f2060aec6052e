"""Detect prompts that a server truncated silently."""

from collections.abc import Iterator, Sequence
from statistics import median

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.text import counted


def truncation(backend: ScoredBackend, others: Sequence[ScoredBackend]) -> Iterator[Finding]:
    """Yield a finding if token counts are too low for the prompts, or far below other backends'."""
    panel = backend.run.panel
    if panel is None or not (counts := backend.prompt_counts):
        return
    partial = backend.counts_only_fresh_tokens
    is_ollama = backend.facts.identity and backend.facts.identity.engine == "ollama"
    cut = {
        request.items[0]
        for request in panel.variant.shaped("default").requests(counts)
        if request.was_cut(counts[request.items[0]], cached_left_out=partial)
        or (is_ollama and request.fills_the_context(counts[request.items[0]]))
    }
    for other in () if partial else others:
        same_prompts = other.run.manifest.requests_digest == backend.run.manifest.requests_digest
        if other is not backend and same_prompts:
            cut |= _far_below(counts, other.prompt_counts)
    if cut:
        message = (
            f"For {counted(len(cut), 'item')} the server counted far fewer tokens than the prompt "
            f"has words, or than another backend counted (item {min(cut)}: {counts[min(cut)]:,})."
        )
        yield Finding("prompt_truncated", message, backend.name)


def _far_below(counts: dict[str, int], other_counts: dict[str, int]) -> set[str]:
    """Return the items whose token count is far below another backend's.

    Tokenizers and templates differ, so each ratio is compared with the median ratio.
    """
    ratios = {key: counts[key] / other_counts[key] for key in counts.keys() & other_counts.keys()}
    usual = median(ratios.values()) if ratios else 1.0
    return {key for key, ratio in ratios.items() if ratio < 0.7 * min(usual, 1.0) or ratio < 0.4}
