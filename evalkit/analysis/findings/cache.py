"""Evidence that a backend served items from its prefix cache, as it could not on fresh work."""

from collections.abc import Iterator
from os.path import commonprefix

from evalkit.analysis.figures.shared import cached_share, counter_share, quantile
from evalkit.analysis.findings.finding import finding
from evalkit.analysis.model import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.panel.panel import LoadedPanel
from evalkit.text import figure, percent

_TOLERATED_SHARE = 0.05
_SUSPICIOUS_SPEEDUP = 3
_SMALLEST_GAIN_S = 0.02


def cache_findings(backend: ScoredBackend) -> Iterator[Finding]:
    if backend.run.panel and (message := _evidence(backend, backend.run.panel)):
        yield finding("cache_reuse", backend.name, message)


def _evidence(backend: ScoredBackend, panel: LoadedPanel) -> str | None:
    answers = list(backend.answers())
    if not answers:
        return None
    control, off = backend.facts.cache_control, backend.run.manifest.race.cache == "off"
    share = cached_share(answers)
    if off:
        counted = share if share is not None else counter_share(backend.passes, "cached", "prompt")
        if counted and counted > _TOLERATED_SHARE:
            return f"{percent(counted)} of prompt tokens came from cache, which is meant to be off."
        if counted is None and control in ("none", "unload"):
            return "The cache is meant to be off, but this engine has no switch for it."
    if any(response.cached_tokens for response in answers):
        own_shares = _own_shares(panel)
        reused = sum(
            one.prompt_tokens - one.cached_tokens < own_shares[one.items[0]] * one.prompt_tokens / 2
            for one in answers
            if one.prompt_tokens and one.cached_tokens
        )
        if reused > _TOLERATED_SHARE * len(answers):
            return f"The item's own text came from cache in {reused:,} of {len(answers):,} answers."
    # A gateway may fill in zeros, so only counts that show a working cache are taken on trust.
    if not share and (quicker := _first_tokens_got_quicker(backend)):
        return quicker
    if share is not None:
        return None
    fresh_each_pass = len(backend.facts.startups_s) > len(backend.passes)
    if control == "none" and len(backend.passes) > 1 and not fresh_each_pass:
        return (
            "Prompts were sent more than once to a server that neither reports nor lets evalkit "
            "control its cache, so reuse cannot be ruled out."
        )
    return None


def _own_shares(panel: LoadedPanel) -> dict[str, float]:
    """For each item, the share of its prompt that no other item's prompt begins with."""
    ordered = sorted((prompt, item_id) for item_id, prompt in panel.variant.prompts.items())
    shares = {}
    for index, (prompt, item_id) in enumerate(ordered):
        neighbours = ordered[max(index - 1, 0) : index] + ordered[index + 1 : index + 2]
        prefixes = (commonprefix([prompt, other]) for other, _ in neighbours)  # noqa: RUF071
        shared = max(map(len, prefixes), default=0)
        shares[item_id] = (len(prompt) - shared) / max(
            len(panel.variant.task.rubric) + len(prompt), 1
        )
    return shares


def _first_tokens_got_quicker(backend: ScoredBackend) -> str | None:
    first, *later = backend.passes
    before_s = quantile((one.first_token_s for one in first.answered), 0.5) or 0.0
    for again in later:
        after_s = quantile((one.first_token_s for one in again.answered), 0.5)
        if after_s is None or again.condition.load < first.condition.load:
            continue
        if before_s > max(_SUSPICIOUS_SPEEDUP * after_s, after_s + _SMALLEST_GAIN_S):
            return (
                f"Time to first token fell from {figure(before_s)} s to {figure(after_s)} s when "
                "the same prompts were sent again."
            )
    return None
