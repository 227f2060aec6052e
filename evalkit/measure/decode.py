"""The token-speed workload: every user sends a fresh prompt at once, then the same one again."""

import random
from dataclasses import replace

from evalkit.engines.generic import Question
from evalkit.engines.probe import Unusable
from evalkit.measure.load.closed_loop import Job
from evalkit.measure.preflight import classification as preflight
from evalkit.measure.servers.link import Link
from evalkit.measure.wire.transport import marked, unique_mark
from evalkit.panel.panel import LoadedPanel
from evalkit.record.facts import PassStart
from evalkit.record.manifest import Problem
from evalkit.record.race import Race
from evalkit.task.task import Decoding

_OUTPUT_CAP = 256
_AIM, _TOLERANCE, _TRIES = 0.01, 0.03, 6
# Short, common words are one token each in every tokenizer, so prompts of one word count agree.
_WORDS = """time year day way house water road city hill tree river stone field light night door
table book song game ship train bird fish horse wind rain snow fire gold wood glass wall
street market garden bridge island summer winter morning window letter friend mother father
child king old new long small green blue red cold warm dark quiet"""
_VOCABULARY = _WORDS.split()
_INSTRUCTION = "\n\nWrite a very long story, in many paragraphs, that uses the words above."


def _prompt(seed: str, words: int) -> str:
    # `random()` alone is promised to give the same numbers in every version of Python.
    draw = random.Random(seed).random
    chosen = (_VOCABULARY[int(draw() * len(_VOCABULARY))] for _ in range(words))
    return " ".join(chosen) + _INSTRUCTION


class DecodeWorkload:
    panel: LoadedPanel | None = None

    def __init__(self, race: Race) -> None:
        self._lengths = sorted(set(race.prompt_tokens))
        self._seed = race.seed
        context = int(self._lengths[-1] * 1.05) + _OUTPUT_CAP + 64
        decoding = Decoding(seed=race.seed % 2**31, max_tokens=_OUTPUT_CAP, context=context)
        self.question = Question("", None, decoding, "shared")

    def unscored_prompts(self) -> list[str]:
        return [_prompt(f"{self._seed}:warm-up", 20)]

    def requests_in_pass(self, concurrency: int) -> int:
        return 2 * concurrency

    async def prepare(self, link: Link, *, check: bool) -> None:
        short = self.unscored_prompts()[0]
        if check:
            await preflight.find_cap_field(link, self.question, short)
            reply = await link.ask(preflight.with_cap(self.question, 16), marked(short))
            preflight.check_thinking(link, self.question, [reply])
        overhead = await self._count_tokens(link, 0)
        tokens_per_word = (await self._count_tokens(link, 50) - overhead) / 50
        for length in self._lengths:
            try:
                words = await self._fit(link, length, overhead, tokens_per_word)
            except Unusable as error:
                if not link.record.prompt_words:
                    raise
                link.record.problems.append(Problem(code="prompt_truncated", message=str(error)))
                return  # the longer ones cannot fit either
            link.record.prompt_words[str(length)] = words

    def loads(self, link: Link, start: PassStart) -> list[Job]:
        words = link.record.prompt_words[str(start.prompt_tokens)]
        cell = f"{self._seed}:{start.prompt_tokens}:{start.concurrency}:{start.round}"
        # The mark keeps a seeded prompt fresh for a server that has seen this run before.
        prompts = [
            (f"user-{user}", marked(_prompt(f"{cell}:{user}", words)))
            for user in range(1, start.concurrency + 1)
        ]
        fresh = Job(link.endpoint, self.question, prompts, start.concurrency, unique_mark())
        return [replace(fresh, phase="fresh"), replace(fresh, phase="cached")]

    async def _fit(self, link: Link, length: int, overhead: int, tokens_per_word: float) -> int:
        """The number of words that the server itself counts as `length` tokens."""
        tried = {}
        for _ in range(_TRIES):
            if tokens_per_word <= 0:
                break
            words = max(1, round((length - overhead) / tokens_per_word))
            tokens = await self._count_tokens(link, words)
            tried[words] = abs(tokens / length - 1)
            if tried[words] <= _AIM or (len(tried) > 1 and tried[words] <= _TOLERANCE):
                return words
            tokens_per_word = min((tokens - overhead) / words, 10)
            if tokens < 0.7 * length:  # far more than a poor guess explains
                break
        raise Unusable(
            f"no prompt counts as {length:,} tokens there: the server cuts prompts, or miscounts",
            "prompt_truncated",
        )

    async def _count_tokens(self, link: Link, words: int) -> int:
        prompt = marked(_prompt(f"{self._seed}:count", words))
        reply = await link.ask(preflight.with_cap(self.question, 1), prompt)
        if reply.failure:
            raise Unusable(f"it cannot answer a prompt of {words:,} words: {reply.error}")
        if not reply.prompt_tokens:
            raise Unusable("it reports no token counts, and decode has no other measure of length")
        return reply.prompt_tokens
