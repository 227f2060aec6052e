"""The server-sent events of /v1/chat/completions."""

from typing import Any

import msgspec

from evalkit.engines.stream import UNREADABLE, StreamReader, error_message
from evalkit.record.facts import Response


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Timings(msgspec.Struct, gc=False):
    """llama.cpp's own account of a request."""

    cache_n: int | None = None
    draft_n: int | None = None
    draft_n_accepted: int | None = None
    predicted_ms: float | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None
    object: str | None = None
    model: Any = None
    id: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode
_IGNORED_LINES = (b":", b"id:", b"retry:")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class ChatStream(StreamReader):
    def __init__(self, response: Response) -> None:
        super().__init__(response)
        self._event = b""  # data that has not parsed yet: an event may span lines
        self._event_name = b""
        self._other_lines: list[bytes] = []  # a body that is not events at all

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
            self._fail(error_message(line[6:]))
        elif line.startswith(_BYTE_ORDER_MARK):
            self._read_line(line.removeprefix(_BYTE_ORDER_MARK), at_s)
        elif not line.startswith(_IGNORED_LINES):
            self._other_lines.append(line)

    def _read_data(self, data: bytes, at_s: float) -> None:
        if self._event_name:
            if self._event_name == b"error":
                self._fail(error_message(data))
            if self._event_name in (b"error", b"ping"):
                return
        try:
            chunk = _decode(data)
        except UNREADABLE:
            self.done = data.strip() == b"[DONE]"
            self._event = data
        else:
            self._event = b""
            self._read_chunk(chunk, data, at_s)

    def _read_rest(self, line: bytes, at_s: float) -> None:
        if line:
            self._read_line(line, at_s)
        if self._other_lines and not (self.token_times or self.response.finish_reason):
            self._read_whole_reply(b"".join(self._other_lines))

    def _read_whole_reply(self, body: bytes) -> None:
        """A server that ignores `stream` has answered, but has no first-token time."""
        try:
            chunk = _decode(body)
        except UNREADABLE:
            chunk = _Chunk()
        self._read_chunk(chunk, body, None)
        if not chunk.choices and not self.response.failure:
            self._not_the_protocol(body)

    def _read_chunk(self, chunk: _Chunk, data: bytes, at_s: float | None) -> None:
        response = self.response
        if chunk.choices:
            choice = chunk.choices[0]
            if delta := choice.delta or choice.message:
                self._add_text(delta.content, delta.reasoning or delta.reasoning_content, at_s)
                if delta.refusal:
                    response.refusal += delta.refusal
            if choice.finish_reason:
                response.finish_reason = choice.finish_reason
            if chunk.model:
                response.model = str(chunk.model)
            if chunk.id:
                response.reply_id = str(chunk.id)
        if usage := chunk.usage:
            response.prompt_tokens = usage.prompt_tokens
            response.output_tokens = usage.completion_tokens
            if usage.prompt_tokens_details:
                response.cached_tokens = usage.prompt_tokens_details.cached_tokens
            if usage.completion_tokens_details:
                response.reasoning_tokens = usage.completion_tokens_details.reasoning_tokens
        if timings := chunk.timings:
            if timings.cache_n is not None:
                response.cached_tokens = timings.cache_n
            if timings.predicted_ms:
                response.server_decode_s = timings.predicted_ms / 1000
            response.drafted_tokens = timings.draft_n
            response.accepted_tokens = timings.draft_n_accepted
        if chunk.error or chunk.object == "error":
            self._fail(error_message(data))
