"""Read the lines of a batch's results as responses."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from evalkit.client.endpoint import Endpoint
from evalkit.client.http import Reply
from evalkit.client.stream import DECODE_ERRORS, text_at
from evalkit.store.facts import Response
from evalkit.task.request import Request

_NOT_RUN_CODES = ("batch_expired", "batch_cancelled")


class _Reply(msgspec.Struct):
    status_code: int = 200
    body: msgspec.Raw = msgspec.Raw(b"null")

    @property
    def content(self) -> bytes:
        """The body's JSON, which OGX writes inside a string."""
        body = bytes(self.body)
        return msgspec.json.decode(body, type=str).encode() if body.startswith(b'"') else body


class ResultLine(msgspec.Struct):
    """One request's line in a batch's file of results, or in its file of errors."""

    custom_id: str
    response: _Reply | None = None
    error: Any = None

    @property
    def was_run(self) -> bool:
        """False if the batch ended before it came to this request."""
        return text_at(self.error, "code") not in _NOT_RUN_CODES

    @property
    def is_understood(self) -> bool:
        """Whether it is an error or a chat reply. Anything else may have been paid for."""
        if self.error or not self.response or self.response.status_code != 200:
            return True
        content = self.response.content
        return b'"choices"' in content or b'"error"' in content

    def response_to(self, request: Request, endpoint: Endpoint) -> Response:
        """Read the line as the chat route's reply to that request is read."""
        given = self.response or _Reply(500)
        body = given.content
        if self.error and (given.status_code != 200 or body == b"null"):
            body = msgspec.json.encode({"error": self.error})
        response = Response(role="scored", items=request.items)
        reply = Reply(endpoint, response, request)
        reply.begin(given.status_code, "", {})
        reply.feed(body)
        reply.close()
        response.latency_s = 0.0  # it was not timed
        return response


def result_lines(lines: Iterable[bytes]) -> Iterator[ResultLine]:
    """Yield the lines that can be read. A request whose line cannot be has no result."""
    decode = msgspec.json.Decoder(ResultLine).decode
    for line in lines:
        with suppress(*DECODE_ERRORS):
            if (result := decode(line)).is_understood:
                yield result
