"""Reading a streamed reply, however its bytes are split between reads."""

from collections.abc import Mapping

import msgspec

from evalkit.store.facts import Response

_NOT_FINISHED = {"abort", "error", "repetition", "load", "unload", "cancelled"}
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def error_message(content: bytes) -> str:
    """The message in an error body, in any of the shapes that servers use."""
    try:
        body = msgspec.json.decode(content)
    except UNREADABLE:
        return content.decode(errors="replace")
    while isinstance(body, Mapping) and (keys := body.keys() & {"error", "message", "detail"}):
        body = body[min(keys, key=["message", "error", "detail"].index)]
    return str(body)


class StreamReader:
    """Collects one reply. A protocol's subclass says what a line means."""

    def __init__(self, response: Response) -> None:
        self.response = response
        self.done = False  # the protocol says that nothing follows
        self.token_times: list[float] = []
        self._answer: list[str] = []
        self._reasoning: list[str] = []
        self._partial_line = b""

    def feed(self, data: bytes, at_s: float) -> None:
        lines = (self._partial_line + data).splitlines(keepends=True)
        # A closing "\r" may be half of "\r\n", so it waits like any unfinished line.
        self._partial_line = b"" if data[-1] == 10 else lines.pop()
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
        if not response.failure and response.finish_reason in (None, *_NOT_FINISHED):
            response.failure = "cut"
            response.error = (
                f"the server gave up: {response.finish_reason}"
                if response.finish_reason
                else "the stream ended without a finish reason"
            )

    def _read_line(self, line: bytes, at_s: float) -> None:
        raise NotImplementedError

    def _read_rest(self, line: bytes, at_s: float) -> None:
        """Read what follows the last line end. If it does not parse, it was cut off."""
        raise NotImplementedError

    def _add_text(self, answer: str | None, reasoning: str | None, at_s: float | None) -> None:
        if reasoning:
            self._reasoning.append(reasoning)
        if answer:
            if not self._answer:
                self.response.first_answer_s = at_s
            self._answer.append(answer)
        if at_s is not None and (answer or reasoning):
            self.token_times.append(at_s)

    def _fail(self, message: str) -> None:
        self.response.failure = "server"
        self.response.error = message
        self.done = True

    def _not_the_protocol(self, content: bytes) -> None:
        self._fail(f"not a chat reply: {content.decode(errors='replace')}")
