"""Findings about a server: its cache, its delivery and the model that answered.

`health_findings` gathers these and every other finding about one backend.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from evalkit.analysis.backends import ScoredBackend
from evalkit.analysis.figures import ClassificationFigures, Figures
from evalkit.analysis.finding import Finding
from evalkit.analysis.findings.answers import failure_findings, faulty_answers, truncation_findings
from evalkit.analysis.findings.measurement import (
    id_findings,
    incomplete_run_findings,
    rate_findings,
    reported_findings,
)
from evalkit.analysis.metrics import cached_share, cached_share_or_counted, cost_findings, quantile
from evalkit.analysis.scoring import generation_s, is_item_reuse, is_other_model, reused_answers
from evalkit.analysis.words import list_loads
from evalkit.store.facts import Response
from evalkit.store.race import Condition
from evalkit.task.task import count_words
from evalkit.text import counted, duration, figure, percent

_MAX_CACHED_SHARE_WHEN_OFF = 0.05
_PREFIX_CACHE_SPEEDUP = 3
_MIN_PREFIX_GAIN_S = 0.02
_MIN_CACHEABLE_RUBRIC_WORDS = 100

# Ollama counts a little loading for every request.
_CERTAIN_RELOAD_S = 1.0
_POSSIBLE_RELOAD_S = 0.25
_RELOAD_FACTOR = 5

_REPLAY_SPEED_EVIDENCE = (
    "they came over three times as fast as copies of the same items that no cache had seen"
)
_REPLAY_SPEEDUP = 3
_MIN_REPLAY_GAIN_S = 0.01
_GENERATION_SLACK_S = 0.001


def uncached_rubric(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if vLLM's counts show that it never took a long rubric from its cache."""
    panel = backend.run.panel
    passes = backend.plain_passes
    if not panel or backend.engine != "vllm":
        return
    answers = [response for scored in passes for response in scored.answered]
    share = cached_share_or_counted(answers, passes)
    words = count_words(panel.variant.task.rubric)
    is_shared = backend.run.manifest.race.cache != "off"
    has_followed = any(len(scored.answered) > scored.condition.concurrency for scored in passes)
    if share == 0 and is_shared and has_followed and words >= _MIN_CACHEABLE_RUBRIC_WORDS:
        message = f"No token of the rubric, of {words:,} words, came from the prefix cache."
        yield Finding("rubric_not_cached", message, backend.name)


def _cache_reuse(backend: ScoredBackend) -> Finding | None:
    """Return the strongest evidence that a backend's cache served, or may have served, items."""
    panel = backend.run.panel
    if not panel:
        return None
    answers = [response for scored in backend.plain_passes for response in scored.answered]
    if not answers:
        return None
    found = partial(Finding, "cache_reuse", backend=backend.name)
    control = backend.facts.cache_control
    off = backend.run.manifest.race.cache == "off"
    share = cached_share(answers)
    if off:
        cached = cached_share_or_counted(answers, backend.plain_passes)
        if cached and cached > _MAX_CACHED_SHARE_WHEN_OFF:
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
        if before_s > max(_PREFIX_CACHE_SPEEDUP * after_s, after_s + _MIN_PREFIX_GAIN_S):
            message = (
                f"Time to first token fell from {figure(before_s)} s to {figure(after_s)} s when "
                "the same prompts were sent again."
            )
            return Finding.on([again.condition], "cache_reuse", message)
    return None


def stall_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if any of a backend's timed requests stalled."""
    stalled = [
        (scored.condition, response.latency_s)
        for scored in backend.passes
        for response in scored.responses
        if response.stalled or (scored.steady_rate and response in scored.steady_rate.stragglers)
    ]
    if stalled:
        conditions, seconds = zip(*stalled, strict=True)
        clause = f"{counted(len(stalled), 'request')} stalled, for up to {duration(max(seconds))}"
        yield Finding.at(conditions, "stalled_request", clause)


def never_accepted(backend: ScoredBackend) -> int:
    """Count the timed or scored requests that a backend's rate limit refused for good."""
    sent = (r for scored in backend.passes for r in (*scored.facts.scored, *scored.facts.copies))
    return sum(response.is_rate_limited for response in sent)


def rate_limit_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if a backend refused any request because of its rate limit."""
    refused = [
        scored.condition
        for scored in backend.passes
        for response in (*scored.facts.scored, *scored.facts.unscored)
        if response.is_rate_limited or response.role == "throttled"
    ]
    clause = f"it refused {counted(len(refused), 'request')} for its rate limit"
    if lost := never_accepted(backend):
        clause += f". Labels leave out {counted(lost, 'request')} that it never accepted"
    if refused:
        yield Finding.at(refused, "rate_limited", clause)


def delivery_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a backend's findings about rate limits, stalls, buffering and model reloads."""
    yield from rate_limit_findings(backend)
    yield from stall_findings(backend)
    if held := [scored.condition for scored in backend.passes if scored.buffered]:
        in_order = (condition for condition in backend.conditions if condition in held)
        yield Finding.at(
            in_order, "buffered_stream", "something held each stream back until its end"
        )
    yield from _reload_findings(backend)


def _reload_findings(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding if any timed request waited for the server to load its model."""
    loadings = [
        (scored.condition, response.server_load_s)
        for scored in backend.passes
        for response in scored.responses
        if response.server_load_s
    ]
    least_s = min((seconds for _, seconds in loadings), default=0)
    bar_s = min(_CERTAIN_RELOAD_S, max(_POSSIBLE_RELOAD_S, _RELOAD_FACTOR * least_s))
    if slow := [(condition, seconds) for condition, seconds in loadings if seconds > bar_s]:
        conditions, waits_s = zip(*slow, strict=True)
        waited = f"{counted(len(slow), 'request')} waited up to {figure(max(waits_s))} s"
        yield Finding.at(conditions, "model_reloaded", f"{waited} for the model to load")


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
        message = (
            f"Answers at {list_loads(dict.fromkeys(conditions))} came from a cache: {signs[0]}."
        )
        yield Finding.on(conditions, "replayed_answers", message)


def _replayed_passes(backend: ScoredBackend) -> Iterator[tuple[Condition, str]]:
    """Yield the condition of each pass that seems replayed from a cache, with the evidence."""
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
        elif _seems_replayed(answers, by_variant[scored.condition.variant]):
            yield scored.condition, _REPLAY_SPEED_EVIDENCE
        seen |= ids


def _seems_replayed(answers: list[Response], marked: list[Response]) -> bool:
    """Return whether most answers came far sooner than marked requests, which no cache has seen.

    A prefix cache shortens only the prompt's processing, so the generation must be quicker too.
    """
    items = {response.items for response in marked}
    pairs = [response for response in answers if response.items in items]
    if len(pairs) < 2:
        return False
    latency_s = min(r.latency_s for r in marked)
    writing_s = min(map(generation_s, marked))
    least_read = min(marked, key=lambda response: response.uncached_tokens or 0)
    quick = sum(
        response.latency_s < min(latency_s / _REPLAY_SPEEDUP, latency_s - _MIN_REPLAY_GAIN_S)
        and generation_s(response) < writing_s / _REPLAY_SPEEDUP + _GENERATION_SLACK_S
        and not (response.cached_tokens and response.read_less_than(least_read))
        for response in pairs
    )
    return 2 * quick > len(pairs)


def health_findings(
    backend: ScoredBackend, figures: Sequence[Figures], others: Sequence[ScoredBackend]
) -> list[Finding]:
    """Return every finding about one backend. `others` are used to compare token counts."""
    conditions = [measured for measured in figures if measured.backend == backend.name]
    if backend.recording:
        return [
            *id_findings(backend),
            *failure_findings(backend, conditions),
            *provenance_findings(backend),
            *incomplete_run_findings(backend),
        ]
    found = list(reported_findings(backend.name, backend.problems))
    already_known = {problem.code for problem in backend.problems if not problem.variant}
    if "rubric_dropped" in already_known:
        already_known.add("prompt_truncated")
    seen = [*faulty_answers(backend), *truncation_findings(backend, others), _cache_reuse(backend)]
    found += [finding for finding in seen if finding and finding.code not in already_known]
    return [
        *found,
        *failure_findings(backend, conditions),
        *_client_findings(backend, conditions),
        *_backlog_findings(conditions),
        *rate_findings(backend),
        *uncached_rubric(backend),
        *cost_findings(backend),
        *delivery_findings(backend),
        *provenance_findings(backend),
        *incomplete_run_findings(backend),
    ]


def _client_findings(backend: ScoredBackend, conditions: Sequence[Figures]) -> Iterator[Finding]:
    """Yield a finding if the client, not the server, limited any of a backend's conditions."""
    evidence = {
        figures.condition: f"{figures.level} ({percent(client.cpu_share)} of a core, events "
        f"{client.loop_lag_s * 1000:.1f} ms late)"
        for figures in conditions
        if (client := figures.client) and client.bound
    }
    if evidence:
        who = "The client"
        if backend.config.client == "openai":
            who = "The openai SDK, in one process,"
        message = f"{who} may have limited the result at {'; '.join(evidence.values())}."
        yield Finding.on(evidence, "client_bound", message)


def _backlog_findings(conditions: Sequence[Figures]) -> Iterator[Finding]:
    """Yield a finding if requests arrived faster than a backend answered, in any condition."""
    behind = {
        figures.condition: figures.requests_per_s or 0
        for figures in conditions
        if isinstance(figures, ClassificationFigures) and figures.backlog_grew
    }
    if behind:
        clause = f"the backlog grew: it answered at most {figure(max(behind.values()))} a second"
        yield Finding.at(behind, "backlog", clause)
