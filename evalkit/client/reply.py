"""One reply as it arrives, whichever client carries it: its times, its text, or its failure."""

from collections.abc import Mapping
from itertools import pairwise
from statistics import median

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.client.engines.gateways import is_cache_hit, retry_after_s
from evalkit.client.engines.logprobs import tokens_in
from evalkit.client.engines.stream import error_code, error_message
from evalkit.store.facts import Failure, Response
from evalkit.task.confidence import ConfidenceReader

# After the protocol's last line, reading the body's end keeps the connection.
LAST_BYTES_S = 0.01

_ERROR_BODY_BYTES = 65_536
_ERROR_CHARS = 1000
_NAME_CHARS = 200
_OVERSIZED_CHARS = 10_000
# OpenAI's reasoning models refuse an answer whose cap left no room for text. The error has no code.
_AT_THE_CAP = "max_tokens or model output limit was reached"
_FROM_THE_SERVER = ("text", "reasoning", "refusal", "finish_reason", "model", "reply_id")


class Reply:
    """Collects what comes back for one request into its response. Its clock starts when made."""

    def __init__(
        self, endpoint: Endpoint, response: Response, confidence: ConfidenceReader | None = None
    ) -> None:
        self.response = response
        self._confidence = confidence
        self.is_on_a_kept_connection = False
        self._endpoint = endpoint
        self._reader = endpoint.engine.reader(response)
        self._room = endpoint.max_reply_bytes
        self._error_body: bytes | None = None
        self._reason = ""
        self._ended: float | None = None
        self.sent = clock.now()

    @property
    def met_a_closed_connection(self) -> bool:
        """Whether a connection from an earlier request broke before any reply began."""
        return self.is_on_a_kept_connection and not self.response.unreachable

    def begin(self, status: int, reason: str, headers: Mapping[str, str]) -> None:
        """Take the status line and the headers, whose names must match in lower case."""
        response = self.response
        response.status = status
        response.cache_hit = is_cache_hit(headers)
        if status >= 300:
            response.failure = "server"
            response.retry_after_s = retry_after_s(headers)
            self._error_body = b""
            self._reason = reason

    def feed(self, data: bytes) -> bool:
        """Take a part of the body, and return whether more is wanted."""
        if self._error_body is not None:
            self._error_body = (self._error_body + data)[:_ERROR_BODY_BYTES]
            return len(self._error_body) < _ERROR_BODY_BYTES
        arrived = clock.now()
        self._reader.feed(data, arrived - self.sent)
        self._room -= len(data)
        if self._room < 0:
            self.response.failure = "size"
            limit = self._endpoint.max_reply_bytes
            self.response.error = f"the reply is over {limit / 2**20:.4g} MiB"
        elif not self._reader.done:
            return True
        self._ended = arrived
        return False

    def break_off(self, failure: Failure, cause: str, *, unreachable: bool = False) -> None:
        """Record that the exchange broke: as `failure`, or as a cut stream if a reply had begun."""
        response = self.response
        if not response.failure and self._ended is None:
            response.failure = "cut" if response.status else failure
            response.error = cause
            response.unreachable = unreachable

    def time_out(self) -> None:
        """Record that the client gave up waiting."""
        if self._ended is None:
            limit_s = (
                round(clock.now() - self.sent)
                if self.response.stalled
                else self._endpoint.timeout_s
            )
            self.response.failure = "timeout"
            self._error_body = None
            self.response.error = f"client timeout: no complete reply in {limit_s:g} s"

    def close(self) -> None:
        """Complete the response, with its latency, its text and any error."""
        response = self.response
        reader = self._reader
        response.latency_s = (self._ended or clock.now()) - self.sent
        if self._error_body is not None:
            cause = error_message(self._error_body).strip() or self._reason
            response.error = f"HTTP {response.status}: {cause}"
            response.error_code = error_code(self._error_body)
            if response.status == 400 and _AT_THE_CAP in cause:
                response.failure = "size"
        reader.close(response.latency_s, streamed=self._endpoint.streams)
        if response.phase == "cached" and len(reader.token_times) > 1:
            response.median_gap_s = median(b - a for a, b in pairwise(reader.token_times))
        if self._confidence and not response.failure:
            found = self._confidence.read(response.text, tokens_in(reader.logprobs))
            response.confidences, response.confidence_problem = found
        self._make_storable()

    def _make_storable(self) -> None:
        """Mask the secrets in the response, and shorten its over-long texts."""
        # Masked before they are shortened, so that no part of a key is left at the cut.
        response = self.response
        secrets = self._endpoint.secrets
        if secrets.can_be_in_answers:
            for name in _FROM_THE_SERVER:
                if text := getattr(response, name):
                    setattr(response, name, secrets.scrub_answer(text))
        if response.failure == "size":
            response.text = response.text[:_OVERSIZED_CHARS]
            response.reasoning = response.reasoning[:_OVERSIZED_CHARS]
            response.refusal = response.refusal[:_OVERSIZED_CHARS]
        response.model = response.model[:_NAME_CHARS]
        response.reply_id = response.reply_id[:_NAME_CHARS]
        if response.error:
            response.error_code = secrets.scrub(response.error_code)[:_NAME_CHARS]
            error = secrets.scrub(response.error)[:_ERROR_CHARS]
            response.error = error.encode(errors="backslashreplace").decode()
