"""Plan a decode run, and find how many words give each of its prompt lengths on a backend."""

import dataclasses

from evalkit.client.probe import Unusable
from evalkit.errors import InputError
from evalkit.execution.sender import Requester
from evalkit.servers.dialect import (
    PreflightResult,
    advice_on,
    dropped_fields,
    find_accepted_dialect,
    find_cap_field,
    is_rejected,
    thinking_problems,
)
from evalkit.servers.server import Server
from evalkit.store.manifest import Dialect, SetupFacts, StoredFinding
from evalkit.task.decode import DecodeVariant, decode_variants
from evalkit.task.request import PROBE_MAX_TOKENS
from evalkit.verbs.race.plan import Plan, build_plan
from evalkit.verbs.race.race_file import RaceInput

_TARGET_LENGTH_ERROR = 0.01
_MAX_LENGTH_ERROR = 0.03
_MAX_TRIES = 6
_SAMPLE_WORDS = 50


def plan_decode(given: RaceInput) -> Plan:
    """Plan a race of token speed on seeded prompts."""
    steady = "method" in given.stated and given.race.method == "steady"
    if given.race.panel is None and (steady or given.race.cache == "off"):
        raise InputError("decode's protocol fixes the method (batch) and the cache (shared)")
    given = given.with_race(panel=None, method="batch", cache="shared")  # its protocol
    race = given.race
    if not race.prompt_tokens:
        raise InputError("no prompt lengths: give --prompt-tokens, such as 4000,16000")
    if not all(backend.stream for backend in race.backends.values()):
        raise InputError("decode times the tokens of a stream, so it takes no stream = false")
    if any(race.levels_of(name) is None for name in race.backends):
        raise InputError("decode cannot search for a concurrency: list the users, such as -c 1,4,8")
    plan = build_plan(given, None, decode_variants(race.prompt_tokens, race.seed))
    return dataclasses.replace(plan, preflight=run_decode_preflight)


async def run_decode_preflight(
    requester: Requester, variants: list[DecodeVariant], server: Server, *, check: bool
) -> PreflightResult:
    """Find a backend's dialect, and the number of words for each variant's prompt length.

    The variants are in rising length. Raises Unusable if not even the first fits.
    """
    dialect = Dialect()
    problems = list[StoredFinding]()
    setups = dict[str, SetupFacts]()
    if check:
        short = variants[0].short_request()
        dialect = await find_cap_field(requester, short)
        probe = short.capped(PROBE_MAX_TOKENS)
        reply = await requester.with_dialect(dialect).ask(probe)
        if is_rejected(reply):
            dialect = (await find_accepted_dialect(requester, [probe], dialect, server)).dialect
            reply = await requester.with_dialect(dialect).ask(probe)
        requester = requester.with_dialect(dialect)
        problems += [*dropped_fields(dialect), *thinking_problems(short, [reply])]
    overhead = await _count_tokens(requester, variants[0], 0)
    with_words = await _count_tokens(requester, variants[0], _SAMPLE_WORDS)
    per_word = (with_words - overhead) / _SAMPLE_WORDS
    for variant in variants:
        try:
            words = await _find_word_count(requester, variant, overhead, per_word)
        except Unusable as error:
            if not setups:
                raise
            problems.append(StoredFinding(code="prompt_truncated", message=str(error)))
            break  # the longer ones cannot fit either
        setups[variant.name] = SetupFacts(prompt_words=words)
    return PreflightResult(setups, dialect, problems)


async def _find_word_count(
    requester: Requester, variant: DecodeVariant, overhead: int, per_word: float
) -> int:
    """Find how many words give a variant's prompt length in tokens, or raise Unusable."""
    length = variant.prompt_tokens
    tried = {}
    for _ in range(_MAX_TRIES):
        if per_word <= 0:
            break
        words = max(1, round((length - overhead) / per_word))
        tokens = await _count_tokens(requester, variant, words)
        tried[words] = abs(tokens / length - 1)
        if tried[words] <= _TARGET_LENGTH_ERROR or (
            len(tried) > 1 and tried[words] <= _MAX_LENGTH_ERROR
        ):
            return words
        per_word = min((tokens - overhead) / words, 10)
        if tokens < 0.7 * length:  # far more than a poor guess explains
            break
    raise Unusable(
        f"no prompt counts as {length:,} tokens there: the server cuts prompts, or miscounts",
        "prompt_truncated",
    )


async def _count_tokens(requester: Requester, variant: DecodeVariant, words: int) -> int:
    """Send a prompt of this many words, and return the server's count of its tokens."""
    reply = await requester.ask(variant.request("count", words).capped(PROBE_MAX_TOKENS))
    if reply.failure:
        raise Unusable(
            f"it cannot answer a prompt of {words:,} words: {reply.error}"
            f"{advice_on(reply, requester, None)}"
        )
    if not reply.prompt_tokens:
        raise Unusable("it reports no token counts, and decode has no other measure of length")
    return reply.prompt_tokens
