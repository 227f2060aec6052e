"""Parse what a server sends back: streamed or whole chat replies, error bodies and headers.

`StreamReader` splits a body into lines and records text and timings. `ChatStream` reads OpenAI's
server-sent events with it. Servers are loose about types, so the helpers that read JSON return
nothing where a value has the wrong type.
"""

import html
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from evalkit.store.facts import Response
from evalkit.task.confidence import TOP_LOGPROBS, Token
from evalkit.task.request import Request

_ABORTED_FINISH_REASONS = {"abort", "error", "repetition", "load", "unload", "cancelled"}
# Where an error has its message, or a further error, such as that of a gateway's provider.
_ERROR_KEYS = ("message", "error", "errors", "detail", "details", "metadata", "raw", "innererror")
_UNIT_S = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION = r"(\d+(?:\.\d+)?) ?(ms|milli|s|m|h)[a-z]*,? ?"
# As in "try again in 1m30s", "retry after 6 seconds", "retryDelay": "57s" and "retry_after": 5.
_WAIT = re.compile(
    rf"(?:retry|try again)[^\d.]{{0,12}}((?:{_DURATION})+)|retry_?after(?:_seconds)?\W+([\d.]*\d)",
    re.IGNORECASE,
)
_HTML_TITLE = re.compile(r"<(title|h1)[^<>]*>\s*([^<\s][^<]*)<", re.IGNORECASE)
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_IGNORED_LINE_PREFIXES = (b":", b"id:", b"retry:")
# As OpenAI and OpenRouter count them, and as LiteLLM does for Anthropic's models.
_CACHE_WRITE_PATHS = (
    ("prompt_tokens_details", "cache_write_tokens"),
    ("cache_creation_input_tokens",),
)
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_LINE_FEED = ord("\n")
_CARRIAGE_RETURN = ord("\r")

LOGPROB_FIELDS = {"logprobs": True, "top_logprobs": TOP_LOGPROBS}

_CACHE_STATUS_HEADERS = (
    "x-cache",
    "x-cache-status",
    "cf-cache-status",
    "cf-aig-cache-status",
    "helicone-cache",
    "x-openrouter-cache-status",
    "x-portkey-cache-status",
)


def entries(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the objects in the list at `key`."""
    return [entry for entry in list_at(document, key) if isinstance(entry, dict)]


def list_at(document: object, *path: str) -> list[Any]:
    """Return the list at a path of keys, or an empty one."""
    value = _value_at(document, path)
    return value if isinstance(value, list) else []


def text_at(document: object, *path: str) -> str | None:
    """Return the non-empty string at a path of keys, or None."""
    value = _value_at(document, path)
    return value if isinstance(value, str) and value else None


def number_at(document: object, *path: str) -> int | None:
    """Return the whole number at a path of keys, or None."""
    if type(value := _value_at(document, path)) is int:
        return value
    if type(value) is float and value.is_integer():
        return int(value)
    return None


def seconds_at(document: object, key: str, unit_s: float) -> float | None:
    """Return the positive duration at `key`, converted from units of `unit_s`; or None."""
    value = _value_at(document, (key,))
    if isinstance(value, int | float) and 0 < value < 1e18:
        return value * unit_s
    return None


def _value_at(document: object, path: tuple[str, ...]) -> object:
    """Return the value at a path of keys in nested dicts, or None if there is none."""
    for key in path:
        if not isinstance(document, dict):
            return None
        document = document.get(key)
    return document


def _error_parts(value: object) -> Iterator[object]:
    """Yield each table and each message in an error, the outermost first."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(*DECODE_ERRORS):
            value = msgspec.json.decode(value)
    if isinstance(value, list):
        for inner in value:
            yield from _error_parts(inner)
    elif isinstance(value, dict):
        yield value
        yield from _error_parts([value[key] for key in _ERROR_KEYS if key in value])
    elif isinstance(value, str) and value.strip():
        yield value.strip()


def error_message(content: bytes) -> str:
    """Return every message in an error body, in any of the shapes that servers use.

    For an HTML page, that is its title.
    """
    text = content.decode(errors="replace")
    if text.lstrip().startswith("<") and (title := _HTML_TITLE.search(text)):
        return " ".join(html.unescape(title[2]).split())
    messages: list[str] = []
    with suppress(RecursionError):
        for part in _error_parts(text):
            if isinstance(part, str) and not any(part in known for known in messages):
                messages.append(part)
    return ": ".join(messages) or text


def record_error_body(response: Response, content: bytes) -> None:
    """Record an error body's codes and types, and any wait that a rate limit asks for in it."""
    text = content.decode(errors="replace")
    with suppress(RecursionError):
        tables = [part for part in _error_parts(text) if isinstance(part, dict)]
        codes = (table.get(key) for table in tables for key in ("code", "type"))
        response.error_code = " ".join(str(code) for code in codes if isinstance(code, str | int))
    if response.is_rate_limited and response.retry_after_s is None and (wait := _WAIT.search(text)):
        parts = re.findall(_DURATION, (wait[1] or f"{wait[4]}s").lower())
        response.retry_after_s = sum(float(number) * _UNIT_S[unit] for number, unit in parts)


class StreamReader:
    """Parses one reply's body into a response. Each protocol's subclass parses the lines."""

    def __init__(self, response: Response) -> None:
        self.response = response
        self.done = False  # the protocol says that nothing follows
        self.token_times: list[float] = []
        self.logprobs: list[object] = []  # as each chunk gave them
        self._answer: list[str] = []
        self._reasoning: list[str] = []
        self._partial_line = b""

    def feed(self, data: bytes, at_s: float) -> None:
        """Read the bytes that arrived `at_s` after the request was sent."""
        lines = (self._partial_line + data).splitlines(keepends=True)
        # A closing "\r" may be half of "\r\n", so it waits like any unfinished line.
        self._partial_line = b"" if data[-1] == _LINE_FEED else lines.pop()
        for line in lines:
            if self.done:
                return
            self._read_line(line, at_s)

    def close(self, at_s: float, *, streamed: bool = True) -> None:
        """Fill in the response, once the body has ended or been given up on."""
        response = self.response
        if not self.done and not response.failure:
            self._read_rest(self._partial_line, at_s)
        response.text = "".join(self._answer)
        response.reasoning = "".join(self._reasoning)
        if not streamed:
            self.token_times.clear()
            response.first_answer_s = None
        response.chunks = len(self.token_times)
        if self.token_times:
            response.first_token_s = self.token_times[0]
            response.last_token_s = self.token_times[-1]
        response.drop_impossible_counts()
        if not response.failure and response.finish_reason in (None, *_ABORTED_FINISH_REASONS):
            response.failure = "cut"
            if response.finish_reason:
                response.error = f"the server gave up: {response.finish_reason}"
            else:
                response.error = "the stream ended without a finish reason"

    def _read_line(self, line: bytes, at_s: float) -> None:
        """Read one line of the reply, which arrived at `at_s`."""
        raise NotImplementedError

    def _read_rest(self, line: bytes, at_s: float) -> None:
        """Read the bytes after the last line end. If they do not parse, they were cut off."""
        raise NotImplementedError

    def _add_text(self, answer: str | None, reasoning: str | None, at_s: float | None) -> None:
        """Append answer and reasoning text, and record when it arrived."""
        if reasoning:
            self._reasoning.append(reasoning)
        if answer:
            if not self._answer:
                self.response.first_answer_s = at_s
            self._answer.append(answer)
        if at_s is not None and (answer or reasoning):
            self.token_times.append(at_s)

    def _fail(self, message: str) -> None:
        """End the reply as a server failure with this message."""
        self.response.failure = "server"
        self.response.error = message
        self.done = True

    def _fail_with_body(self, error_body: bytes) -> None:
        """End the reply as a server failure, with the message and code in an error body."""
        self._fail(error_message(error_body))
        record_error_body(self.response, error_body)

    def _fail_as_malformed(self, content: bytes) -> None:
        """End the reply as a server failure, because its content is not a chat reply."""
        self._fail(f"not a chat reply: {content.decode(errors='replace')}")


# Optional fields are `Any`, so that an unexpected type never makes a good answer unreadable.
class _Delta(msgspec.Struct, gc=False):
    """The text that one event adds."""

    content: str | list[Any] | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None


class _Choice(msgspec.Struct, gc=False):
    """One answer of an event, or of a whole reply."""

    delta: _Delta | None = None
    message: Any = None
    finish_reason: Any = None
    logprobs: Any = None


class _Chunk(msgspec.Struct, gc=False):
    """One event of a stream, or a whole reply."""

    choices: list[_Choice] | None = None
    usage: Any = None
    timings: Any = None  # llama.cpp's own account of a request
    sglext: Any = None
    error: Any = None
    object: Any = None
    model: Any = None
    id: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class ChatStream(StreamReader):
    """Reads an OpenAI-style reply, streamed or whole."""

    def __init__(self, response: Response) -> None:
        super().__init__(response)
        self._event = b""  # data that has not parsed yet: an event may span lines
        self._event_name = b""
        self._other_lines: list[bytes] = []  # a body that is not events at all
        self._has_deltas = False  # with text of the answer

    def feed(self, data: bytes, at_s: float) -> None:
        """Read bytes, with a fast path for the usual case of whole, single-line events."""
        events = data.split(b"\n\n")
        if events.pop() or self._partial_line or _CARRIAGE_RETURN in data:
            super().feed(data, at_s)
            return
        for event in events:
            if self.done:
                break
            if self._event or self._event_name or _LINE_FEED in event or event[:5] != b"data:":
                super().feed(event + b"\n\n", at_s)
            elif event == b"data: [DONE]":
                self.done = True
            else:
                self._read_data(event[5:], at_s)
                if self._event and not self.done:
                    self._read_line(b"\n", at_s)

    def _read_line(self, line: bytes, at_s: float) -> None:
        """Read one line of server-sent events. Other lines are kept, in case it is plain JSON."""
        if line.startswith(b"data:"):
            self._read_data(self._event + line[5:], at_s)
        elif line.isspace():
            self._event_name = b""
            if self._event.strip():
                self._fail_as_malformed(self._event)
        elif line.startswith(b"event:"):
            self._event_name = line[6:].strip()
        elif line.startswith(b"error:"):
            self._fail_with_body(line[6:])
        elif line.startswith(_BYTE_ORDER_MARK):
            self._read_line(line.removeprefix(_BYTE_ORDER_MARK), at_s)
        elif not line.startswith(_IGNORED_LINE_PREFIXES):
            self._other_lines.append(line)

    def _read_data(self, data: bytes, at_s: float) -> None:
        """Decode an event's data and read it, or keep it in case the next line completes it."""
        if self._event_name:
            if self._event_name == b"error":
                self._fail_with_body(data)
            if self._event_name in (b"error", b"ping"):
                return
        try:
            chunk = _decode_chunk(data)
        except DECODE_ERRORS:
            self.done = data.strip() == b"[DONE]"
            if not (lenient := _decode_non_finite(data)):
                self._event = b"" if self.response.finish_reason else data
                return
            chunk = lenient
        self._event = b""
        self._read_chunk(chunk, data, at_s)

    def _read_rest(self, line: bytes, at_s: float) -> None:
        if line:
            self._read_line(line, at_s)
        if self._other_lines and not (self.token_times or self.response.finish_reason):
            self._read_whole_reply(b"".join(self._other_lines))

    def _read_whole_reply(self, body: bytes) -> None:
        """Read an answer that was not streamed, and so has no first-token time."""
        try:
            chunk = _decode_chunk(body)
        except DECODE_ERRORS:
            chunk = _decode_non_finite(body) or _Chunk()
        self._read_chunk(chunk, body, None)
        if not chunk.choices and not self.response.failure:
            self._fail_as_malformed(body)

    def _read_chunk(self, chunk: _Chunk, data: bytes, at_s: float | None) -> None:
        """Record a decoded chunk's text, finish reason, token counts, timings and any error."""
        response = self.response
        if chunk.choices:
            choice = chunk.choices[0]
            if delta := choice.delta:
                self._read_delta(delta, at_s)
            if delta and delta.content:
                self._has_deltas = True
            elif choice.message and (choice.finish_reason or not delta):
                with suppress(msgspec.ValidationError):
                    self._read_message(msgspec.convert(choice.message, _Delta), at_s)
                if self._has_deltas and self.logprobs:
                    choice.logprobs = None  # they are repeated too
            if choice.logprobs:
                self.logprobs.append(choice.logprobs)
            if choice.finish_reason:
                response.finish_reason = str(choice.finish_reason)
            if chunk.model:
                response.model = str(chunk.model)
            if chunk.id:
                response.reply_id = str(chunk.id)
        if chunk.usage:
            _read_usage(chunk.usage, response)
        if timings := chunk.timings:
            if (cached := number_at(timings, "cache_n")) is not None:
                response.cached_tokens = cached
            response.server_decode_s = seconds_at(timings, "predicted_ms", 0.001)
            response.drafted_tokens = number_at(timings, "draft_n")
            response.accepted_tokens = number_at(timings, "draft_n_accepted")
        if type(chunk.sglext) is dict and (drafts := chunk.sglext.get("spec_tokens_details")):
            response.drafted_tokens = number_at(drafts, "spec_num_proposed_drafts")
            response.accepted_tokens = number_at(drafts, "spec_num_correct_drafts")
        if chunk.error or chunk.object == "error":
            self._fail_with_body(data)

    def _read_message(self, message: _Delta, at_s: float | None) -> None:
        """Record what a message adds. Some servers end a stream with one that repeats it all."""
        if self._has_deltas:
            whole = _join_parts(message.content, "text")
            so_far = "".join(self._answer)
            if whole.startswith(so_far):
                self._add_text(whole.removeprefix(so_far), None, at_s)
            return
        if (message.reasoning or message.reasoning_content) == "".join(self._reasoning):
            message.reasoning = None
            message.reasoning_content = None
        if message.refusal == self.response.refusal:
            message.refusal = None
        self._read_delta(message, at_s)

    def _read_delta(self, delta: _Delta, at_s: float | None) -> None:
        """Record the answer, reasoning and refusal text that a chunk adds."""
        answer = delta.content
        reasoning = delta.reasoning or delta.reasoning_content
        refusal = delta.refusal
        if type(answer) is str and answer and self._answer and at_s and not (reasoning or refusal):
            self._answer.append(answer)  # nearly every chunk
            self.token_times.append(at_s)
            return
        if isinstance(answer, list):
            reasoning = (
                reasoning or _join_parts(answer, "thinking") or _join_parts(answer, "reasoning")
            )
            refusal = refusal or _join_parts(answer, "refusal")
            answer = _join_parts(answer, "text")
        self._add_text(answer, reasoning and _join_parts(reasoning, "text"), at_s)
        if refusal and isinstance(refusal, str):
            self.response.refusal += refusal


def _join_parts(content: object, kind: str) -> str:
    """Return a string as it is, or join a list's content parts of one kind. Parts may nest."""
    if isinstance(content, str):
        return content
    texts = []
    for part in list_at(content):
        if isinstance(part, str) and kind == "text":
            texts.append(part)
        elif isinstance(part, dict) and (text_at(part, "type") or "text").endswith(kind):
            texts.append(_join_parts(part.get(kind) or part.get("text"), "text"))
    return "".join(texts)


def _read_usage(usage: object, response: Response) -> None:
    """Copy the token counts of a reply's `usage` object into the response."""
    prompt = number_at(usage, "prompt_tokens")
    output = number_at(usage, "completion_tokens")
    reasoning = number_at(usage, "completion_tokens_details", "reasoning_tokens")
    cached = number_at(usage, "prompt_tokens_details", "cached_tokens")
    written = next(filter(None, (number_at(usage, *path) for path in _CACHE_WRITE_PATHS)), None)
    if prompt and output is not None:
        total = number_at(usage, "total_tokens") or 0
        cache_tokens = (cached or 0) + (written or 0)
        if cache_tokens > prompt and total == prompt + cache_tokens + output:  # it left them out
            prompt += cache_tokens
        # Some APIs leave reasoning out of the completion's tokens, and bill it all the same.
        billed = max(output, total - prompt)
        if reasoning and reasoning > billed:
            billed = output + reasoning
        reasoning = reasoning or billed - output or reasoning
        output = billed
    if prompt is not None or output is not None:
        response.prompt_tokens = prompt
        response.output_tokens = output
        response.reasoning_tokens = reasoning
    if cached is not None:
        response.cached_tokens = cached
    response.cache_write_tokens = written or response.cache_write_tokens


def _decode_non_finite(data: bytes) -> _Chunk | None:
    """Decode a chunk with NaN or Infinity, which Python servers write and JSON does not allow."""
    if b"NaN" in data or b"Infinity" in data:
        with suppress(ValueError, *DECODE_ERRORS):
            return _decode_chunk(msgspec.json.encode(json.loads(data)))
    return None


class _Logprob(msgspec.Struct, gc=False):
    """A token and its log-probability, with any alternatives."""

    token: str = ""
    logprob: float | None = None  # JSON has no number for minus infinity
    raw: list[int] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: list["_Logprob"] | None = None

    def pair(self) -> tuple[bytes, float]:
        """Return its bytes, which may be part of a character, and its probability."""
        text = bytes(self.raw) if self.raw else self.token.encode(errors="replace")
        if self.logprob is None:
            return text, 0.0
        return text, math.exp(self.logprob)


def logprob_fields(request: Request) -> dict[str, Any]:
    """Return the fields that ask for log-probabilities, if the request needs them."""
    return LOGPROB_FIELDS if request.confidence else {}


def parse_logprobs(parts: Iterable[Any]) -> list[Token]:
    """Return the tokens in the `logprobs` of a reply's chunks, or none if any is malformed."""
    lists = (part.get("content") if isinstance(part, dict) else part for part in parts)
    try:
        return [
            Token(*entry.pair(), [other.pair() for other in entry.top_logprobs or ()])
            for entries in lists
            for entry in msgspec.convert(entries or [], list[_Logprob])
        ]
    except (msgspec.ValidationError, ValueError, OverflowError):
        return []


def is_cache_hit(headers: Mapping[str, str]) -> bool:
    """Return whether a gateway answered from its cache. `headers` must be case-insensitive."""
    if "x-litellm-cache-key" in headers:
        return True
    for name in _CACHE_STATUS_HEADERS:  # noqa: SIM110 (a generator costs more than all the look-ups)
        if name in headers and "hit" in headers[name].lower():
            return True
    return False


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait, from a header in seconds, in milliseconds or as a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (wait := float(headers.get(name, ""))) < math.inf:
                return wait * unit
    with suppress(ValueError, TypeError, OverflowError):
        until = parsedate_to_datetime(headers.get("retry-after", ""))
        until = until.replace(tzinfo=until.tzinfo or UTC)  # the asctime form has no zone
        return max((until - datetime.now(UTC)).total_seconds(), 0.0)
    return None
