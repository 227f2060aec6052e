"""Check with a few unscored requests that a backend does what the task asks.

`run_preflight` finds the backend's dialect, and checks each variant: its constraint, confidence,
context and answers. `reuses_items` tests whether the server caches whole prompts.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, cycle, islice, starmap
from statistics import fmean
from typing import NamedTuple, get_args

import msgspec

from evalkit.client.engines.generic import Engine
from evalkit.client.probe import Unusable
from evalkit.execution.sender import Requester
from evalkit.servers.dialect import (
    Accepted,
    PreflightResult,
    RefusesChat,
    adaptation_findings,
    advice_on,
    avoid_garbled_streams,
    can_disable_reasoning,
    dropped_fields,
    empty_answer_problems,
    fallback_finding,
    find_accepted_dialect,
    find_cap_field,
    is_rejected,
    listing_problems,
    schema_enforcement_problems,
    send_schema_canaries,
    spread,
    thinking_problems,
    unchecked_finding,
)
from evalkit.servers.server import Server
from evalkit.servers.shape_checks import NoDecisionRoute, constrain_variant
from evalkit.store.facts import Response
from evalkit.store.manifest import (
    CacheMarker,
    Counted,
    Dialect,
    Identity,
    SetupFacts,
    StoredFinding,
)
from evalkit.task.confidence import SPECULATION_PROBLEMS
from evalkit.task.request import PROBE_MAX_TOKENS, Request, unique_mark
from evalkit.task.shapes.config import OutputConstraint, UnsupportedShape
from evalkit.task.task import count_words
from evalkit.task.variant import TaskVariant
from evalkit.text import one_line

_MIN_CACHEABLE_TOKENS = 512  # no hosted API caches less
_MAX_BYTES_PER_TOKEN = 6

_MAX_CONFIDENCE_REQUESTS = 8
_DECISIVE_ANSWERS = 3  # with a confidence, or without one
_MAX_TYPICAL_TRIES = 3
_SPECULATION_HINT = ", as happens in llama.cpp and Ollama under speculative decoding"
_ABOUT_LENGTH = re.compile(r"HTTP 413|context|length|too (long|large)", re.IGNORECASE)

# The settings of `reuses_items`.
_PAIRS_PER_ROUND = 4
_MAX_ROUNDS = 3
_SMALL_GAIN_SHARE = 0.05  # of a request's time
_LARGE_GAIN_SHARE = 0.25  # of a request's time
_ASSUMED_HIDDEN_REPLICAS = 4


class TaskRefused(UnsupportedShape):
    """The server answers none of a variant's requests."""

    def __init__(self, reply: Response, advice: str) -> None:
        super().__init__(f"it cannot answer the task: {reply.error}{advice}")
        self.is_rejection = is_rejected(reply)


def _min_tokens(text: str) -> float:
    """Return a lower bound on a text's tokens."""
    return max(count_words(text), len(text.encode()) / _MAX_BYTES_PER_TOKEN)


async def _dropped_rubric_problems(
    requester: Requester, request: Request, reply: Response
) -> list[StoredFinding]:
    """Report a chat template that drops the system message, if `reply` counted few tokens.

    The test compares the prompt's tokens with the rubric as the system message, and with the
    rubric moved into the user's message.
    """
    expected = _min_tokens(f"{request.rubric} {request.prompt}")
    if not request.rubric or not 0 < (reply.prompt_tokens or 0) < 1.1 * expected:
        return []
    mark = unique_mark()
    rubric = f"{unique_mark()} {request.rubric}"  # which no cache has seen
    as_usual = replace(request.capped(PROBE_MAX_TOKENS), rubric=rubric)
    moved = as_usual.with_rubric_in_prompt()
    few, many = [(await requester.ask(one, mark=mark)).prompt_tokens for one in (as_usual, moved)]
    if not few or not many or many - few < 0.8 * _min_tokens(rubric):
        return []
    message = (
        f"its chat template drops the system message, so the model never sees the rubric: a prompt "
        f"has {few:,} tokens with the rubric there, and {many:,} with it in the user's message"
    )
    return [StoredFinding(code="rubric_dropped", message=message)]


async def _find_cache_marker(
    requester: Requester, request: Request, dialect: Dialect, reply: Response
) -> Dialect:
    """Return the dialect with a cache marker, if a hosted API needs one to cache the rubric."""
    endpoint = requester.endpoint
    is_long = (reply.prompt_tokens or 0) >= _MIN_CACHEABLE_TOKENS or reply.cache_write_tokens
    is_ours = not request.is_as_written and "prompt_cache_options" not in endpoint.extra_body
    is_hosted = endpoint.engine.is_generic and endpoint.engine.shared_cache
    if not (is_long and is_ours and is_hosted and (request.rubric or request.earlier)):
        return dialect

    async def is_cached(tried: Dialect) -> bool:
        """Send two requests. The second must read from the cache, and write nothing to it."""
        for _ in range(2):
            if (last := await requester.with_dialect(tried).ask(request)).failure:
                return False
        return bool(last.cached_tokens) and not last.cache_write_tokens

    for marker in (None, *get_args(CacheMarker)):
        if await is_cached(marked := dialect._replace(cache_marker=marker)):
            return marked
    return dialect


async def dialect_for_confidence(
    requester: Requester, variant: TaskVariant, dialect: Dialect
) -> Dialect:
    """Return the dialect, with any limit that the server has on a token's alternatives.

    Raises UnsupportedShape unless most of a few answers have a confidence.
    """
    waiting = deque(spread(variant.requests(variant.prompts)))
    if variant.pack_size > 1:  # one refused row spoils its pack
        waiting += spread([variant.requests([item])[0] for item in variant.prompts])
    answers = list[Response]()
    failure = "none of its answers is valid"
    asked = 0
    while asked < _MAX_CONFIDENCE_REQUESTS:
        request = waiting.popleft()
        ask = requester.with_dialect(dialect).ask
        reply = await ask(request)
        if is_rejected(reply):
            if is_rejected(plain := await ask(replace(request, confidence=None))):
                if waiting:
                    continue
                raise TaskRefused(plain, "")
            if limited := await _find_logprob_limit(requester, request, dialect):
                dialect = limited
                reply = await requester.with_dialect(dialect).ask(request)
        asked += 1
        waiting.append(request)
        if reply.failure:
            failure = f"a request for log-probabilities fails ({reply.error})"
        elif all(parsed.outcome == "valid" for parsed in variant.read(reply)):
            answers.append(reply)
        lacking = [answer for answer in answers if answer.confidence_problem]
        is_decided = max(len(lacking), len(answers) - len(lacking)) == _DECISIVE_ANSWERS
        if is_decided or (is_rejected(reply) and not answers and asked == _DECISIVE_ANSWERS):
            break
    if len(answers) > 2 * len(lacking):
        return dialect
    causes = [_confidence_cause(answer, requester.endpoint.engine) for answer in lacking]
    cause = max(causes, key=causes.count, default=failure)
    raise UnsupportedShape(f"it cannot give a confidence: {cause}")


async def _find_logprob_limit(
    requester: Requester, request: Request, dialect: Dialect
) -> Dialect | None:
    """Find by bisection the most alternatives that a server accepts. None if it accepts none."""
    usual = requester.endpoint.engine.body(request)["top_logprobs"]
    accepted = 0
    rejected = usual + 1
    while rejected - accepted > 1:
        middle = (accepted + rejected) // 2
        trying = requester.with_dialect(dialect._replace(max_top_logprobs=middle))
        if is_rejected(await trying.ask(request)):
            rejected = middle
        else:
            accepted = middle
    if accepted == usual:
        return dialect
    return dialect._replace(max_top_logprobs=accepted) if accepted else None


def _confidence_cause(reply: Response, engine: Engine) -> str:
    """Say why an answer has no confidence, and name speculation where that can be the cause."""
    may_be_drafted = engine.drafts_lack_logprobs or (engine.is_generic and reply.drafted_tokens)
    if may_be_drafted and reply.confidence_problem in SPECULATION_PROBLEMS:
        return reply.confidence_problem + _SPECULATION_HINT
    return reply.confidence_problem


def require_a_variant_with_confidence(
    variants: list[TaskVariant], learned: PreflightResult
) -> None:
    """Raise Unusable if the preflight left out every variant that asks for a confidence."""
    asking = {variant.name for variant in variants if variant.gives_confidence}
    if not asking & learned.setups.keys():
        raise Unusable(next(found.message for found in learned.problems if found.variant in asking))


async def run_preflight(
    requester: Requester, variants: list[TaskVariant], server: Server, *, check: bool
) -> PreflightResult:
    """Find a backend's dialect and each variant's constraint, and check them if `check` is set.

    Raises Unusable if the backend cannot answer the first variant. Any other such is skipped.
    """
    try:
        try:
            return await _check_backend(requester, variants, server, check=check)
        except TaskRefused as error:
            if not error.is_rejection or variants[0].decides:
                raise
        # It took the canary, so the task's own schema may be what it refuses.
        return await _check_backend(requester, variants, server, check=check, is_refused=True)
    except UnsupportedShape as error:
        raise Unusable(str(error)) from None
    except RefusesChat as refusal:
        return await _check_for_decisions_only(requester, variants, server, refusal)


async def _check_for_decisions_only(
    requester: Requester, variants: list[TaskVariant], server: Server, refusal: RefusesChat
) -> PreflightResult:
    """Check a backend that refuses to chat by its decision route. Without one, raise `refusal`."""
    problems = []
    deciding = []
    for variant in variants:
        try:
            if not (variant.gives_whole_answers or variant.decides):
                raise UnsupportedShape("it only decides, and writes no answer")
            deciding.append(variant.constrained(OutputConstraint(route="systemone")))
        except UnsupportedShape as error:
            if not deciding:
                raise Unusable(f"{refusal}. If it only decides: {error}") from None
            problems.append(
                StoredFinding(code="variant_skipped", message=str(error), variant=variant.name)
            )
    try:
        learned = await _check_backend(requester, deciding, server, check=True)
    except NoDecisionRoute:
        raise refusal from None
    except UnsupportedShape as error:
        raise Unusable(f"{error}. As for chat, {refusal}") from None
    message = "it takes no chat request, so it is asked for decisions"
    learned.problems.extend([*problems, StoredFinding(code="only_decides", message=message)])
    return learned


async def _check_backend(
    requester: Requester,
    variants: list[TaskVariant],
    server: Server,
    *,
    check: bool,
    is_refused: bool = False,
) -> PreflightResult:
    """Run the preflight once. Raises UnsupportedShape for the first variant."""
    dialect = Dialect()
    canaries = list[Response]()
    problems = list[StoredFinding]()
    setups = {}
    item = next(iter(variants[0].prompts))
    probe = None
    if check and not variants[0].decides:
        accepted, canaries = await _find_dialect(
            requester, variants[0].for_probes(), server, is_refused=is_refused
        )
        probe = accepted.request
        (item,) = probe.items
        dialect = await _find_cache_marker(requester, probe, accepted.dialect, canaries[0])
        requester = requester.with_dialect(dialect)
        problems += await _dropped_rubric_problems(requester, probe, canaries[0])
        problems += [*dropped_fields(dialect), *adaptation_findings(accepted)]
        problems += thinking_problems(probe, canaries)
        if dialect.schema_fallback:
            problems.append(fallback_finding(accepted))
        else:
            problems += schema_enforcement_problems(canaries)
        problems += await listing_problems(server, canaries[0])
    drops_rubric = any(problem.code == "rubric_dropped" for problem in problems)
    canary_failed = bool(canaries and canaries[0].failure)
    for variant in variants:
        try:
            _require_sendable(requester, variant)
            plain = await constrain_variant(
                requester, variant.with_confidence(False), server, item, check=check
            )
            constrained = variant.constrained(plain.form)
            if check and variant.gives_confidence:
                dialect = await dialect_for_confidence(requester, constrained, dialect)
                requester = requester.with_dialect(dialect)
            seen = SetupFacts()
            found: list[StoredFinding] = []
            if check:
                seen, found = await _check_variant(
                    requester, constrained, server, item, canary_failed, drops_rubric
                )
        except UnsupportedShape as error:
            if probe and (control := await requester.ask(probe)).status in range(400, 429):
                # So the variant is not to blame.
                raise TaskRefused(control, advice_on(control, requester, server.unlisted)) from None
            if variant is variants[0]:
                raise
            problems.append(
                StoredFinding(code="variant_skipped", message=str(error), variant=variant.name)
            )
            continue
        named = None if variant is variants[0] else variant.name
        problems += [
            msgspec.structs.replace(problem, variant=named)
            for problem in found
            if problem not in problems
        ]
        example = requester.endpoint.example(constrained.first_request)
        setups[variant.name] = msgspec.structs.replace(seen, request=example, form=constrained.form)
    return PreflightResult(setups, dialect, problems)


def _require_sendable(requester: Requester, variant: TaskVariant) -> None:
    """Raise UnsupportedShape if the engine has no way to send a variant's settings."""
    try:
        requester.endpoint.body(variant.first_request)
    except Unusable as error:
        raise UnsupportedShape(str(error)) from None


async def _find_dialect(
    requester: Requester, variant: TaskVariant, server: Server, *, is_refused: bool
) -> tuple[Accepted, list[Response]]:
    """Find a dialect and a row that the server accepts, and return the schema checks' replies."""
    shortest = _requests_shortest_first(variant)[0]
    accepted = Accepted(await find_cap_field(requester, shortest), shortest)
    canaries = await send_schema_canaries(requester, accepted)
    if is_refused or any(map(is_rejected, canaries)):
        others = spread(variant.requests(variant.prompts))
        requests = [shortest, *(other for other in others if other.items != shortest.items)]
        found = await find_accepted_dialect(requester, requests, accepted.dialect, server)
        if found != accepted:
            accepted = found
            canaries = await send_schema_canaries(requester, accepted)
    readable = await avoid_garbled_streams(requester, accepted, canaries)
    if readable != accepted:
        accepted = readable
        canaries = await send_schema_canaries(requester, accepted)
    dialect = accepted.dialect
    request = accepted.request
    thinks = any(reply.thought or reply.failure == "size" for reply in canaries)
    if thinks and not dialect.asks_for_no_reasoning and can_disable_reasoning(requester, request):
        switched = accepted._replace(dialect=dialect._replace(asks_for_no_reasoning=True))
        quiet = await send_schema_canaries(requester, switched)
        if not any(reply.failure or reply.thought for reply in quiet):
            return switched, quiet
    return accepted, canaries


def _requests_shortest_first(variant: TaskVariant) -> list[Request]:
    return sorted(
        variant.requests(variant.prompts), key=lambda request: len(request.prompt.encode())
    )


async def _check_variant(
    requester: Requester,
    variant: TaskVariant,
    server: Server,
    item: str,
    canary_failed: bool,
    drops_rubric: bool,
) -> tuple[SetupFacts, list[StoredFinding]]:
    """Send a typical request and the longest. Return their latency and tokens, and any problems.

    `item` is one that the server answers. It stands in for others that are refused.
    """
    by_length = _requests_shortest_first(variant)
    sizes = {request.items: request.size for request in by_length[len(by_length) // 2 :]}
    long_reply = await requester.ask(longest := by_length[-1])
    typical = await _typical_reply(requester, by_length)
    copies = dict.fromkeys([item, *longest.items], variant.prompts[item])
    stand_in = variant.shape.requests(copies, 0)[0]
    are_packs_too_long = variant.pack_size > 1 and _ABOUT_LENGTH.search(typical.error)
    if is_rejected(typical) and not are_packs_too_long:
        typical = await requester.ask(stand_in)
        sizes[stand_in.items] = stand_in.size
    if (
        _failed_before_output(typical)
        and _failed_before_output(long_reply)
        and (canary_failed or typical.status not in (429, 503))  # or it is only busy
    ):
        raise TaskRefused(typical, advice_on(typical, requester, server.unlisted))
    replies = [typical, long_reply]
    # A rubric that never reaches the model is not counted, which is no sign of a cut prompt.
    counted_request = replace(longest, rubric="") if drops_rubric else longest
    problems = [
        *thinking_problems(longest, replies),
    ]
    if await _is_refused_for_its_text(requester, longest, long_reply, stand_in):
        problems.append(unchecked_finding("the longest item", long_reply))
    else:
        problems += _length_problems(counted_request, long_reply, server.identity)
    if typical.failure:
        problems.append(unchecked_finding("an item of median length", typical))
    problems += islice(chain(empty_answer_problems(replies), _invalid_answers(variant, replies)), 1)
    counted = [
        Counted(
            sizes[reply.items] + len(f"{unique_mark()} "),
            reply.prompt_tokens,
            reply.output_tokens,
            reply.cached_tokens or 0,
        )
        for reply in replies
        if reply.prompt_tokens and reply.output_tokens is not None
    ]
    facts = SetupFacts(counted=counted)
    if timed := next((reply for reply in replies if not _failed_before_output(reply)), None):
        facts = SetupFacts(
            latency_s=timed.latency_s, first_token_s=timed.first_token_s, counted=counted
        )
    return facts, problems


def _invalid_answers(variant: TaskVariant, replies: list[Response]) -> Iterator[StoredFinding]:
    """Yield a finding for each invalid answer, unless another check reports its cause."""
    for reply in replies:
        if reply.failure or (reply.thought and not variant.thinks):
            continue  # each has a problem of its own
        for item, parsed in zip(reply.items, variant.read(reply), strict=True):
            if parsed.outcome != "valid":
                cause = one_line(variant.cause(reply, parsed.outcome), 200)
                message = f"when checked, its answer to item {item} was {parsed.outcome}: {cause}"
                yield StoredFinding(code="failures", message=message)


async def _typical_reply(requester: Requester, by_length: list[Request]) -> Response:
    """Send a request of median length, and try its neighbours if it fails."""
    for request in islice(cycle(by_length[len(by_length) // 2 :]), _MAX_TYPICAL_TRIES):
        reply = await requester.ask(request)
        if reply.failure not in ("cut", "server"):
            break
    return reply


def _failed_before_output(reply: Response) -> bool:
    """Return whether a request failed before any output, and so was never accepted."""
    return bool(reply.failure) and not reply.chunks


async def _is_refused_for_its_text(
    requester: Requester, longest: Request, reply: Response, stand_in: Request
) -> bool:
    """Return whether the longest request was rejected, although other text of its size is not."""
    if not is_rejected(reply) or _ABOUT_LENGTH.search(reply.error):
        return False
    text = f"{stand_in.prompt} ".encode()
    size = max(len(longest.prompt.encode()), len(text))
    padded = (text * (size // len(text) + 1))[:size].decode(errors="ignore")
    return not is_rejected(await requester.ask(replace(stand_in, prompt=padded)))


def _length_problems(
    longest: Request, reply: Response, identity: Identity
) -> Iterator[StoredFinding]:
    """Yield a finding if the longest item does not fit the context, or could not be checked."""
    if cause := _why_too_long(longest, reply, identity):
        message = f"the longest item ({', '.join(longest.items)}) does not fit: {cause}"
        yield StoredFinding(code="prompt_truncated", message=message)
    elif reply.failure:
        yield unchecked_finding("the longest item", reply)


def _why_too_long(request: Request, reply: Response, identity: Identity) -> str | None:
    """Return the reason why a request did not fit the context, or None if there is none."""
    if reply.is_bad_request and reply.failure != "size":
        return reply.error
    if reply.failure or not reply.prompt_tokens:
        return None
    if request.questions:  # whose tokens are counted once for each question, or not at all
        return None
    cap = request.decoding.max_tokens
    is_ollama = identity.engine == "ollama"
    context = request.decoding.context if is_ollama else identity.context
    if context and reply.prompt_tokens + cap > context:
        return f"{reply.prompt_tokens} tokens and a cap of {cap} exceed the context of {context}"
    if request.was_cut(reply.prompt_tokens, cached_left_out=is_ollama):
        words = count_words(request.rubric, request.prompt)
        return f"the server counted {reply.prompt_tokens} tokens for {words} words, so it was cut"
    return None


async def reuses_items(requester: Requester, variant: TaskVariant) -> bool | None:
    """Return whether the server answers a repeated item from its cache, or None if unknown.

    It sends a few marked items, and then the same again. Others come between an item and its
    repeat, as in a pass, so that a server which keeps only its last prompt does not count. Noisy
    timings get further rounds.
    """
    by_length = sorted(variant.requests(variant.prompts), key=lambda request: request.size)
    longer = cycle(by_length[len(by_length) * 2 // 3 :])  # a cache saves more on these
    pairs: list[_Pair] = []
    for _ in range(_MAX_ROUNDS):
        pairs += await _send_twice(requester, islice(longer, _PAIRS_PER_ROUND))
        if pairs and not 1 / 4 < _share_reused(pairs, _SMALL_GAIN_SHARE) < 1:
            break
    if not pairs:
        return None
    if _share_reused(pairs, _SMALL_GAIN_SHARE) >= 2 / 3:
        return True
    if not requester.endpoint.engine.is_generic or any(pair.again.cached_tokens for pair in pairs):
        return False
    # The address may be a load balancer, whose replicas each cache without reporting it.
    for _ in range(2):
        pairs = await _send_twice(requester, islice(longer, 2), _ASSUMED_HIDDEN_REPLICAS)
        if _share_reused(pairs, _LARGE_GAIN_SHARE) < 1:
            return False
    return True


class _Pair(NamedTuple):
    """The responses to a marked request and to its repeat."""

    first: Response
    again: Response


async def _send_twice(
    requester: Requester, requests: Iterable[Request], copies: int = 1
) -> list[_Pair]:
    """Send each request `copies` times in a row, and then each once more."""
    firsts = []
    for request in requests:
        mark = unique_mark()
        first, *_ = [await requester.ask(request, mark=mark) for _ in range(copies)]
        if not first.failure:
            firsts.append((first, request, mark))
    pairs = [
        _Pair(first, await requester.ask(request, mark=mark)) for first, request, mark in firsts
    ]
    return [pair for pair in pairs if not pair.again.failure]


def _share_reused(pairs: list[_Pair], gain: float) -> float:
    """Return the share of repeats that were cached, or faster by `gain` of a request's time."""

    def came_from_cache(first: Response, again: Response) -> bool:
        if again.read_less_than(first):
            return True
        # A gateway may fill in zeros, so only counts that show a working cache are taken on trust.
        before_s, after_s = (reply.first_token_s or reply.latency_s for reply in (first, again))
        return not again.cached_tokens and before_s - after_s > gain * first.latency_s

    if not pairs:
        return 0.0
    return fmean(starmap(came_from_cache, pairs))
