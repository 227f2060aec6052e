"""The token-speed variant: every user sends a fresh prompt at once, then the same one again."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from evalkit.task.answers import Answer, ParsedAnswer, without_text
from evalkit.task.request import Request
from evalkit.task.task import Decoding

DECODE_PREFIX = "decode-"
_OUTPUT_CAP = 256
_WARM_UP_WORDS = 20
# Short, common words are one token each in every tokenizer, so prompts of one word count agree.
_WORDS = """time year day way house water road city hill tree river stone field light night door
table book song game ship train bird fish horse wind rain snow fire gold wood glass wall
street market garden bridge island summer winter morning window letter friend mother father
child king old new long small green blue red cold warm dark quiet"""
_VOCABULARY = _WORDS.split()
_INSTRUCTION = "\n\nWrite a very long story, in many paragraphs, that uses the words above."


def decode_name(prompt_tokens: int) -> str:
    return f"{DECODE_PREFIX}{prompt_tokens}"


@dataclass(frozen=True)
class DecodeVariant:
    prompt_tokens: int
    seed: int
    context: int
    thinks: bool = False

    @property
    def name(self) -> str:
        return decode_name(self.prompt_tokens)

    def request(self, purpose: str, words: int, items: tuple[str, ...] = ()) -> Request:
        # `random()` alone is promised to give the same numbers in every version of Python.
        draw = random.Random(f"{self.seed}:{purpose}").random
        chosen = (_VOCABULARY[int(draw() * len(_VOCABULARY))] for _ in range(words))
        decoding = Decoding(seed=self.seed % 2**31, max_tokens=_OUTPUT_CAP, context=self.context)
        return Request(items, "", " ".join(chosen) + _INSTRUCTION, None, decoding)

    def constrained(self, form: object) -> "DecodeVariant":
        return self

    def short_request(self) -> Request:
        return self.request("warm-up", _WARM_UP_WORDS)

    def waves(self, words: int, users: int, round_number: int) -> list[list[Request]]:
        """`words` is what the backend counts as this variant's length."""
        cell = f"{self.prompt_tokens}:{users}:{round_number}"
        # The mark keeps a seeded prompt fresh for a server that has seen this run before.
        requests = [
            self.request(f"{cell}:{user}", words, (f"user-{user}",)).marked()
            for user in range(1, users + 1)
        ]
        fresh = [replace(request, phase="fresh") for request in requests]
        return [fresh, [replace(request, phase="cached") for request in requests]]

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        if answer.failure and (parsed := without_text(answer)):
            return (parsed,)
        return (ParsedAnswer("answered" if answer.chunks or answer.text else "empty"),)

    def cause(self, answer: Answer, outcome: str) -> str:
        return answer.error


def decode_variants(prompt_tokens: Iterable[int], seed: int) -> list[DecodeVariant]:
    """They share the longest one's context, as a change of it makes Ollama load its model again."""
    lengths = sorted(set(prompt_tokens))
    context = int(max(lengths, default=0) * 1.05) + _OUTPUT_CAP + 64
    return [DecodeVariant(length, seed, context) for length in lengths]
