"""Detect a backend that served items from its prefix cache, which it could not do for new rows."""

from collections.abc import Iterator
from functools import partial

from evalkit.analysis.figures.shared import cached_share, cached_share_or_counted, quantile
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.item_reuse import is_item_reuse, reused_answers
from evalkit.data.panel import LoadedPanel
from evalkit.task.prompts import count_words
from evalkit.text import figure, percent

_TOLERATED_SHARE = 0.05
_SUSPICIOUS_SPEEDUP = 3
_SMALLEST_GAIN_S = 0.02
_WORTH_CACHING = 100  # words


def uncached_rubric(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if vLLM's counts show that it never took a long rubric from its cache."""
    panel = backend.run.panel
    identity = backend.facts.identity
    passes = backend.plain_passes
    if not panel or not identity or identity.engine != "vllm":
        return
    answers = [response for scored in passes for response in scored.answered]
    share = cached_share_or_counted(answers, passes)
    words = count_words(panel.variant.task.rubric)
    is_shared = backend.run.manifest.race.cache != "off"
    has_followed = any(len(scored.answered) > scored.condition.concurrency for scored in passes)
    if share == 0 and is_shared and has_followed and words >= _WORTH_CACHING:
        message = f"No token of the rubric, of {words:,} words, came from the prefix cache."
        yield Finding("rubric_not_cached", message, backend.name)


def cache_reuse(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield the strongest evidence, if any, that a backend's cache served the panel's items."""
    if backend.run.panel and (found := _cache_finding(backend, backend.run.panel)):
        yield found


def _cache_finding(backend: ScoredBackend, panel: LoadedPanel) -> Finding | None:
    """Return a finding if a backend reused cached items, or if that cannot be ruled out."""
    answers = [response for scored in backend.plain_passes for response in scored.answered]
    if not answers:
        return None
    found = partial(Finding, "cache_reuse", backend=backend.name)
    control = backend.facts.cache_control
    off = backend.run.manifest.race.cache == "off"
    share = cached_share(answers)
    if off:
        cached = cached_share_or_counted(answers, backend.plain_passes)
        if cached and cached > _TOLERATED_SHARE:
            return found(
                f"{percent(cached)} of prompt tokens came from cache, which is meant to be off."
            )
        if cached is None and control in ("none", "unload"):
            return found("The cache is meant to be off, but this engine has no switch for it.")
    reused = reused_answers(panel.variant.requests(panel.variant.prompts), answers)
    if is_item_reuse(reused, len(answers)):
        return found(
            f"The item's own text came from cache in {reused:,} of {len(answers):,} answers."
        )
    if all(scored.facts.copies for scored in backend.plain_passes):
        return None
    # A gateway may fill in zeros, so only counts that show a working cache are taken on trust.
    if not share and (quicker := _first_tokens_got_quicker(backend)):
        return quicker
    if share is not None or backend.facts.reuses_items is not None:
        return None
    fresh_each_pass = len(backend.facts.startups_s) > len(backend.passes)
    if control == "none" and len(backend.passes) > 1 and not fresh_each_pass:
        return found(
            "Prompts were sent more than once to a server that neither reports nor lets evalkit "
            "control its cache, so reuse cannot be ruled out."
        )
    return None


def _first_tokens_got_quicker(backend: ScoredBackend) -> Finding | None:
    """Return a finding if a later pass got its first tokens much sooner than the first pass."""
    first, *later = backend.plain_passes
    before_s = quantile((response.first_token_s for response in first.answered), 0.5) or 0.0
    for again in later:
        after_s = quantile((response.first_token_s for response in again.answered), 0.5)
        if after_s is None or again.condition.load < first.condition.load:
            continue
        if before_s > max(_SUSPICIOUS_SPEEDUP * after_s, after_s + _SMALLEST_GAIN_S):
            message = (
                f"Time to first token fell from {figure(before_s)} s to {figure(after_s)} s when "
                "the same prompts were sent again."
            )
            return Finding.on([again.condition], "cache_reuse", message)
    return None
