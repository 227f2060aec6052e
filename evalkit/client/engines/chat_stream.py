"""The server-sent events of /v1/chat/completions."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from evalkit.client.engines.lookup import number_at, seconds_at, text_at
from evalkit.client.engines.stream import UNREADABLE, StreamReader
from evalkit.store.facts import Response


# What is optional is `Any`, so that its type never makes a good answer unreadable.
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


_decode = msgspec.json.Decoder(_Chunk).decode
_IGNORED_LINES = (b":", b"id:", b"retry:")
# As OpenAI and OpenRouter count them, and as LiteLLM does for Anthropic's models.
_CACHE_WRITES = (("prompt_tokens_details", "cache_write_tokens"), ("cache_creation_input_tokens",))
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class ChatStream(StreamReader):
    """Reads an OpenAI-style reply, streamed or whole."""

    def __init__(self, response: Response) -> None:
        super().__init__(response)
        self._event = b""  # data that has not parsed yet: an event may span lines
        self._event_name = b""
        self._other_lines: list[bytes] = []  # a body that is not events at all

    def feed(self, data: bytes, at_s: float) -> None:
        """Read bytes, by a quick path where they are whole events of one line each, as is usual."""
        events = data.split(b"\n\n")
        if events.pop() or self._partial_line or 13 in data:
            return super().feed(data, at_s)
        for event in events:
            if self.done:
                break
            if self._event or self._event_name or 10 in event or event[:5] != b"data:":
                super().feed(event + b"\n\n", at_s)
            elif event == b"data: [DONE]":
                self.done = True
            else:
                self._read_data(event[5:], at_s)
                if self._event and not self.done:
                    self._read_line(b"\n", at_s)
        return None

    def _read_line(self, line: bytes, at_s: float) -> None:
        if line.startswith(b"data:"):
            self._read_data(self._event + line[5:], at_s)
        elif line.isspace():
            self._event_name = b""
            if self._event.strip():
                self._not_the_protocol(self._event)
        elif line.startswith(b"event:"):
            self._event_name = line[6:].strip()
        elif line.startswith(b"error:"):
            self._fail_with(line[6:])
        elif line.startswith(_BYTE_ORDER_MARK):
            self._read_line(line.removeprefix(_BYTE_ORDER_MARK), at_s)
        elif not line.startswith(_IGNORED_LINES):
            self._other_lines.append(line)

    def _read_data(self, data: bytes, at_s: float) -> None:
        """Decode an event's data and read it, or keep it in case the next line completes it."""
        if self._event_name:
            if self._event_name == b"error":
                self._fail_with(data)
            if self._event_name in (b"error", b"ping"):
                return
        try:
            chunk = _decode(data)
        except UNREADABLE:
            self.done = data.strip() == b"[DONE]"
            if not (mended := _with_odd_numbers(data)):
                self._event = b"" if self.response.finish_reason else data
                return
            chunk = mended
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
            chunk = _decode(body)
        except UNREADABLE:
            chunk = _with_odd_numbers(body) or _Chunk()
        self._read_chunk(chunk, body, None)
        if not chunk.choices and not self.response.failure:
            self._not_the_protocol(body)

    def _read_chunk(self, chunk: _Chunk, data: bytes, at_s: float | None) -> None:
        """Record a decoded chunk's text, finish reason, token counts, timings and any error."""
        response = self.response
        if chunk.choices:
            choice = chunk.choices[0]
            if delta := choice.delta:
                self._read_delta(delta, at_s)
            elif choice.message:
                with suppress(msgspec.ValidationError):
                    self._read_delta(msgspec.convert(choice.message, _Delta), at_s)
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
            self._fail_with(data)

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
            reasoning = reasoning or _joined(answer, "thinking") or _joined(answer, "reasoning")
            refusal = refusal or _joined(answer, "refusal")
            answer = _joined(answer, "text")
        self._add_text(answer, reasoning and _joined(reasoning, "text"), at_s)
        if refusal and isinstance(refusal, str):
            self.response.refusal += refusal


def _joined(content: object, kind: str) -> str:
    """Return a text, or join those parts of a list that are of one kind. Parts may nest."""
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else ():
        if isinstance(part, str) and kind == "text":
            texts.append(part)
        elif isinstance(part, dict) and (text_at(part, "type") or "text").endswith(kind):
            texts.append(_joined(part.get(kind) or part.get("text"), "text"))
    return "".join(texts)


def _read_usage(usage: object, response: Response) -> None:
    """Copy the token counts of a reply's `usage` object into the response."""
    prompt = number_at(usage, "prompt_tokens")
    output = number_at(usage, "completion_tokens")
    reasoning = number_at(usage, "completion_tokens_details", "reasoning_tokens")
    cached = number_at(usage, "prompt_tokens_details", "cached_tokens")
    written = next(filter(None, (number_at(usage, *path) for path in _CACHE_WRITES)), None)
    if prompt and output is not None:
        total = number_at(usage, "total_tokens") or 0
        in_the_cache = (cached or 0) + (written or 0)
        if in_the_cache > prompt and total == prompt + in_the_cache + output:  # it left them out
            prompt += in_the_cache
        # Some APIs leave reasoning out of the completion's tokens, and bill it all the same.
        billed = max(output, total - prompt)
        billed = output + reasoning if reasoning and reasoning > billed else billed
        reasoning = reasoning or billed - output or reasoning
        output = billed
    if prompt is not None or output is not None:
        response.prompt_tokens = prompt
        response.output_tokens = output
        response.reasoning_tokens = reasoning
    if cached is not None:
        response.cached_tokens = cached
    response.cache_write_tokens = written or response.cache_write_tokens


def _with_odd_numbers(data: bytes) -> _Chunk | None:
    """Decode a chunk with NaN or Infinity, which Python servers write and JSON does not allow."""
    if b"NaN" in data or b"Infinity" in data:
        with suppress(ValueError, *UNREADABLE):
            return _decode(msgspec.json.encode(json.loads(data)))
    return None
