"""The engine-independent form of a request, and its arguments for the openai SDK."""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import msgspec

from evalkit.task.answers import Answer
from evalkit.task.confidence import ConfidenceReader
from evalkit.task.task import (
    Decoding,
    count_words,
    looks_truncated,
    tokens_needed,
    was_cut_to_fit,
)
from evalkit.task.written import text_of, written_body, written_messages

Phase = Literal["fresh", "cached"]
DecisionRoute = Literal["systemone", "decisions"]
_NUMBER_OR_ADDRESS = re.compile(r"(?<![\w@.+/-])(?=[\w.+/-]{0,64}[\d@])[\w@.+/-]{5,}\w")
_QUOTE_WINDOW_CHARS = 12  # a message quotes an item if it shares a run of this length
_MIN_QUOTE_CHARS = 4
_MIN_TRUNCATED_TOKENS = 32  # a lower count is the uncached rest of a cached prompt
PROBE_MAX_TOKENS = 16  # output tokens, to test a server; some hosted models refuse fewer

_SDK_KEYWORDS = {
    "model",
    "messages",
    "temperature",
    "seed",
    "max_tokens",
    "max_completion_tokens",
    "stream",
    "stream_options",
    "response_format",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
}


def unique_mark() -> str:
    """Return a short random string that makes a prompt new to a server's cache."""
    return secrets.token_hex(4)


class EarlyEnd(NamedTuple):
    """How a request that ends its answer after the label is repeated, if it ends too soon."""

    is_enough: Callable[[Answer], bool]  # the text gives every label
    full_settings: dict[str, Any]  # of `Decoding`, for the repeat


class Question(NamedTuple):
    """One field of an answer, as a decision route is asked for it."""

    name: str
    text: str  # which tells it from the request's other questions; empty if it has none
    options: tuple[tuple[str, str], ...]  # each label, with any description
    is_yes_or_no: bool


class Questions(NamedTuple):
    """What a request asks of a decision route, in place of a chat."""

    route: DecisionRoute
    asked: tuple[Question, ...]


@dataclass(frozen=True, slots=True)
class Request:
    """A request about one or more items, before an engine turns it into an HTTP body."""

    items: tuple[str, ...]  # the ids that it asks about
    rubric: str
    prompt: str
    schema: Any  # None asks for free text
    decoding: Decoding
    phase: Phase | None = None  # in a decode run
    opening: int = 0  # how many characters of the prompt come before the item's own text
    earlier: tuple[tuple[str, str], ...] = ()  # examples: a user's message, and its answer
    prefill: str = ""  # the opening of the answer, for the model to go on from
    choices: tuple[str, ...] = ()  # the only texts that it may write, in place of a schema
    confidence: ConfidenceReader | None = None  # with one, it asks for log-probabilities
    told_schema: Any = None  # for the prompt, where `schema` depends on the size of a pack
    early_end: EarlyEnd | None = None
    questions: Questions | None = None

    def messages(self) -> list[dict[str, Any]]:
        """Return the chat messages: the rubric, the examples, the prompt and any prefill."""
        before: list[dict[str, Any]] = []
        rest: list[dict[str, Any]] = [{"role": "user", "content": self.prompt}]
        if self.is_as_written:
            messages, at = written_messages(self.decoding, self.rubric, self.prompt)
            before = messages[:at]
            rest = messages[at:]
        elif self.rubric:
            before = [{"role": "system", "content": self.rubric}]
        for question, answer in self.earlier:
            before.append({"role": "user", "content": question})
            before.append({"role": "assistant", "content": answer})
        if self.prefill:
            rest = [rest[0], {"role": "assistant", "content": self.prefill}]
        return before + rest

    @property
    def is_as_written(self) -> bool:
        """Whether its body is the user's own, and not one that evalkit builds."""
        return self.decoding.request is not msgspec.UNSET

    @property
    def has_movable_rubric(self) -> bool:
        """Whether it has a system message that evalkit wrote. A user's own stays where it is."""
        return bool(self.rubric) and not self.is_as_written

    @property
    def size(self) -> int:
        """Return the total size of the messages in bytes."""
        return sum(len(text_of(message).encode()) for message in self.messages())

    def marked(self, mark: str | None = None) -> "Request":
        """Return a copy with a mark, by default a unique one, before the item's text.

        The copy is new to every cache, as a fresh row is, and warms none for the original.
        """
        opening = self.prompt[: self.opening]
        text = self.prompt[self.opening :]
        return replace(self, prompt=f"{opening}{mark or unique_mark()} {text}")

    @property
    def schema_note(self) -> str:
        """The words that tell a model the schema. Some servers' JSON mode needs "json" in them."""
        schema = json.dumps(self.told_schema or self.schema, ensure_ascii=False)
        return (
            "Answer with one JSON object alone, as raw json without a Markdown code fence. "
            f"It must be valid under this JSON Schema:\n{schema}\n\n"
        )

    def with_schema_told(self) -> "Request":
        """Return a copy that has its schema after the rubric, or else before the prompt."""
        note = self.schema_note
        if self.rubric:
            return replace(self, schema=None, rubric=f"{self.rubric.rstrip()}\n\n{note}")
        return replace(self, schema=None, prompt=note + self.prompt)

    def with_rubric_in_prompt(self) -> "Request":
        """Return a copy that has its rubric at the top of the user's first message."""
        if not self.rubric:
            return self
        top = f"{self.rubric.rstrip()}\n\n"
        moved = replace(self, rubric="")
        if body := written_body(self.decoding):  # only in a trial: it has a system message too
            kept = [
                one for one in body["messages"] if one.get("role") not in ("system", "developer")
            ]
            written = json.dumps(body | {"messages": kept})
            moved = replace(moved, decoding=msgspec.structs.replace(self.decoding, request=written))
        if self.earlier:
            (question, answer), *others = self.earlier
            return replace(moved, earlier=((top + question, answer), *others))
        return replace(moved, prompt=top + self.prompt, opening=0)

    def fills_the_context(self, prompt_tokens: int) -> bool:
        """Return whether a prompt's token count leaves no room in the context for an answer."""
        return self.decoding.context - 1 <= prompt_tokens <= self.decoding.context

    def was_cut(self, prompt_tokens: int, *, cached_left_out: bool) -> bool:
        """Return whether the server's token count shows that it truncated the prompt.

        With `cached_left_out`, the count may omit cached tokens, as in some versions of Ollama.
        The tokens of the item's own text are never omitted.
        """
        context = self.decoding.context
        if tokens_needed(self.rubric, [self.prompt], 0) > context:
            return was_cut_to_fit(prompt_tokens, self.rubric, self.prompt, context)
        if not cached_left_out:
            return looks_truncated(prompt_tokens, count_words(self.rubric, self.prompt))
        if prompt_tokens < _MIN_TRUNCATED_TOKENS:
            return False
        return looks_truncated(prompt_tokens, count_words(self.prompt[self.opening :]))

    def masked_in(self, message: str) -> str:
        """Return a server's message with *** for each run of the item's text that it quotes."""
        text = self.prompt[self.opening :].strip()
        width = min(_QUOTE_WINDOW_CHARS, len(text))
        # As it is, and as JSON or Python would quote it.
        quoted = json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text)
        quotable = "\0".join({text, *(form[1:-1] for form in quoted)}).lower()
        is_quoted = bytearray(len(message))
        spans = [found.span() for found in _NUMBER_OR_ADDRESS.finditer(message)]
        if width >= _MIN_QUOTE_CHARS:
            spans += [(start, start + width) for start in range(len(message) - width + 1)]
        for start, end in spans:
            if message[start:end].lower() in quotable:
                is_quoted[start:end] = b"\1" * (end - start)
        masked = []
        for is_hidden, run in groupby(zip(message, is_quoted, strict=True), itemgetter(1)):
            if is_hidden:
                masked.append("***")
            else:
                masked += [char for char, _ in run]
        return "".join(masked)

    def in_full(self) -> "Request":
        """Return a copy whose answer is not ended early."""
        assert self.early_end
        decoding = msgspec.structs.replace(self.decoding, **self.early_end.full_settings)
        return replace(self, decoding=decoding, early_end=None)

    def capped(self, max_tokens: int) -> "Request":
        """Return a copy with another limit on output tokens."""
        return replace(self, decoding=msgspec.structs.replace(self.decoding, max_tokens=max_tokens))


def sdk_arguments(body: dict[str, Any]) -> dict[str, Any]:
    """Return a request body as the SDK's keywords, with unknown fields in `extra_body`."""
    arguments = {key: value for key, value in body.items() if key in _SDK_KEYWORDS}
    if extra := {key: value for key, value in body.items() if key not in _SDK_KEYWORDS}:
        arguments["extra_body"] = extra
    return arguments


def sdk_base_url(chat_url: str) -> str:
    """Return the SDK's `base_url` for the URL of a chat route."""
    return chat_url.partition("/chat/completions")[0]
