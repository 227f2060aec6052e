"""Detect answers that came from another model, or from a cache of whole responses."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.models import is_other_model
from evalkit.analysis.words import loads
from evalkit.store.conditions import Condition
from evalkit.store.facts import Response
from evalkit.text import counted

_TOO_QUICK = "they came over three times as fast as copies of the same items that no cache had seen"
_QUICKER = 3
_SMALLEST_GAIN_S = 0.01
_AT_ONCE_S = 0.001


def provenance_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield findings on answers from another model, and on replayed answers."""
    foreign = [
        (scored.condition, response.model)
        for scored in backend.passes
        for response in scored.facts.scored
        if is_other_model(response, backend.model)
    ]
    if foreign:
        conditions, models = zip(*foreign, strict=True)
        others = [f"{name} gave {counted(n, 'answer')}" for name, n in Counter(models).items()]
        clause = f"{' and '.join(others[:3])} in place of {backend.model}. Those count as errors"
        yield Finding.at(conditions, "other_model", clause)
    if backend.run.panel and (replays := list(_replayed_passes(backend))):
        conditions, signs = zip(*replays, strict=True)
        message = f"Answers at {loads(dict.fromkeys(conditions))} came from a cache: {signs[0]}."
        yield Finding.on(conditions, "replayed_answers", message)


def _replayed_passes(backend: ScoredBackend) -> Iterator[tuple[Condition, str]]:
    """Yield the condition of each pass that seems replayed, with the sign of that."""
    by_variant: defaultdict[str, list[Response]] = defaultdict(list)
    for scored in backend.passes:
        by_variant[scored.condition.variant] += [r for r in scored.facts.unscored if not r.failure]
    marked = [response for responses in by_variant.values() for response in responses]
    header_is_informative = not (marked and all(response.cache_hit for response in marked))
    # A server that starts afresh may count its ids from 1 again.
    restarts = backend.config.managed or backend.run.manifest.resumed
    seen: set[tuple[tuple[str, ...], str]] = set()
    for scored in backend.passes:
        answers = [response for response in scored.scored if not response.failure]
        uses = Counter(response.reply_id for response in answers)
        # An id that is the same for every item tells nothing.
        ids = {(r.items, r.reply_id) for r in answers if r.reply_id and uses[r.reply_id] == 1}
        if header_is_informative and any(response.cache_hit for response in answers):
            yield scored.condition, "their headers say so"
        elif len(ids & seen) > 1 and not restarts:
            yield scored.condition, "they have the ids of earlier replies"
        elif _too_quick(answers, by_variant[scored.condition.variant]):
            yield scored.condition, _TOO_QUICK
        seen |= ids


def _first_to_last_token_s(response: Response) -> float:
    return (response.last_token_s or 0) - (response.first_token_s or 0)


def _too_quick(answers: list[Response], marked: list[Response]) -> bool:
    """Return whether most answers came far sooner than marked requests, which no cache has seen.

    A prefix cache shortens only the prompt's processing, so the generation must be quicker too.
    """
    items = {response.items for response in marked}
    pairs = [response for response in answers if response.items in items]
    if len(pairs) < 2:
        return False
    latency_s = min(r.latency_s for r in marked)
    writing_s = min(map(_first_to_last_token_s, marked))
    least_read = min(marked, key=lambda response: response.uncached_tokens or 0)
    quick = sum(
        response.latency_s < min(latency_s / _QUICKER, latency_s - _SMALLEST_GAIN_S)
        and _first_to_last_token_s(response) < writing_s / _QUICKER + _AT_ONCE_S
        and not (response.cached_tokens and response.read_less_than(least_read))
        for response in pairs
    )
    return 2 * quick > len(pairs)
