"""Read the lines of a batch's results as responses."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from evalkit.client.stream import DECODE_ERRORS, text_at

_NOT_RUN_CODES = ("batch_expired", "batch_cancelled")


class _Reply(msgspec.Struct):
    status_code: int = 200
    body: msgspec.Raw = msgspec.Raw(b"null")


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
    def reply(self) -> tuple[int, bytes]:
        """The status and the body that the chat route would have given."""
        reply = self.response or _Reply(500)
        if self.error and (reply.status_code != 200 or bytes(reply.body) == b"null"):
            return reply.status_code, msgspec.json.encode({"error": self.error})
        return reply.status_code, bytes(reply.body)


def result_lines(lines: Iterable[bytes]) -> Iterator[ResultLine]:
    """Yield the lines that can be read. A request whose line cannot be has no result."""
    decode = msgspec.json.Decoder(ResultLine).decode
    for line in lines:
        with suppress(*DECODE_ERRORS):
            yield decode(line)
