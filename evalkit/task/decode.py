"""The token-speed variant: every user sends a fresh prompt at once, then the same one again."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from evalkit.task.answers import Answer, ParsedAnswer, failure_or_refusal
from evalkit.task.request import Request
from evalkit.task.task import Decoding

DECODE_PREFIX = "decode-"
_MAX_OUTPUT_TOKENS = 256
_WARM_UP_WORDS = 20
# Short, common words are one token each in every tokenizer, so prompts of one word count agree.
_WORDS = """time year day way house water road city hill tree river stone field light night door
table book song game ship train bird fish horse wind rain snow fire gold wood glass wall
street market garden bridge island summer winter morning window letter friend mother father
child king old new long small green blue red cold warm dark quiet"""
_VOCABULARY = _WORDS.split()
_INSTRUCTION = "\n\nWrite a very long story, in many paragraphs, that uses the words above."


def decode_name(prompt_tokens: int) -> str:
    """Return the name of the decode variant with this prompt length."""
    return f"{DECODE_PREFIX}{prompt_tokens}"


@dataclass(frozen=True)
class DecodeVariant:
    """A variant that measures token speed with seeded random prompts of one length."""

    prompt_tokens: int
    seed: int
    context: int
    thinks: bool = False
    items_per_request = 1

    @property
    def name(self) -> str:
        """Return the variant's name, such as "decode-500"."""
        return decode_name(self.prompt_tokens)

    def request(self, purpose: str, words: int, items: tuple[str, ...] = ()) -> Request:
        """Return a request of `words` random words, determined by the seed and `purpose`."""
        # `random()` alone is promised to give the same numbers in every version of Python.
        draw = random.Random(f"{self.seed}:{purpose}").random
        chosen = (_VOCABULARY[int(draw() * len(_VOCABULARY))] for _ in range(words))
        decoding = Decoding(
            seed=self.seed % 2**31, max_tokens=_MAX_OUTPUT_TOKENS, context=self.context
        )
        return Request(items, "", " ".join(chosen) + _INSTRUCTION, None, decoding)

    def constrained(self, form: object) -> "DecodeVariant":
        """Return this variant unchanged, since free text takes no output constraint."""
        return self

    def short_request(self) -> Request:
        """Return a short request for warming up a server."""
        return self.request("warm-up", _WARM_UP_WORDS)

    def items_in_pass(self, concurrency: int) -> int:
        """Return how many requests a pass scores: two for each user."""
        return 2 * concurrency

    def unscored_requests(self, seed: int, first_items: int | None) -> list[Request]:
        """Return the one short request to warm up and check a server with."""
        return [self.short_request()]

    def waves(self, words: int, users: int, round_number: int) -> list[list[Request]]:
        """Return two waves of one request per user: fresh prompts, then the same ones again.

        `words` is the number of words that gives this variant's prompt length on the backend.
        """
        cell = f"{self.prompt_tokens}:{users}:{round_number}"
        # The mark keeps a seeded prompt fresh for a server that has seen this run before.
        requests = [
            self.request(f"{cell}:{user}", words, (f"user-{user}",)).marked()
            for user in range(1, users + 1)
        ]
        fresh = [replace(request, phase="fresh") for request in requests]
        return [fresh, [replace(request, phase="cached") for request in requests]]

    def read(self, answer: Answer) -> Sequence[ParsedAnswer]:
        """Return the response's outcome: a failure, "answered" or "empty"."""
        if answer.failure and (parsed := failure_or_refusal(answer)):
            return (parsed,)
        outcome = "answered" if answer.chunks or answer.text else "empty"
        return (ParsedAnswer(outcome),)

    def cause(self, answer: Answer, outcome: str) -> str:
        """Return the error message of a failed request."""
        return answer.error


def decode_variants(prompt_tokens: Iterable[int], seed: int) -> list[DecodeVariant]:
    """Return a decode variant for each distinct prompt length, shortest first.

    They share the longest one's context, because changing it makes Ollama reload its model.
    """
    lengths = sorted(set(prompt_tokens))
    context = int(max(lengths, default=0) * 1.05) + _MAX_OUTPUT_TOKENS + 64
    return [DecodeVariant(length, seed, context) for length in lengths]
