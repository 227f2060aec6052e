"""A provider's routes for files and batches, through the openai SDK, and its lines of results."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import httpx2
import msgspec
import openai

from evalkit.client.endpoint import Endpoint
from evalkit.client.probe import describe_error
from evalkit.client.sdk import EndpointTransport, sdk_for
from evalkit.client.stream import entries, error_message, number_at, text_at

_CHAT_ROUTE = "/v1/chat/completions"
_TIMEOUT_S = 600  # without a byte in either direction
_PAGE_SIZE = 100
_MAX_ERROR_CHARS = 1000
_FINAL_STATES = ("completed", "failed", "expired", "cancelled")


class ProviderError(Exception):
    """A call to the provider failed. Its `status` is None if there was no reply."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_passing(self) -> bool:
        """Whether the same call may succeed later. It may also have taken effect already."""
        return self.status in (None, 408, 409, 429) or (
            self.status != 501 and (self.status or 0) >= 500
        )


class BatchStatus(NamedTuple):
    """What the provider says of a batch."""

    id: str
    state: str
    result_files: list[str]
    finished: int  # lines
    error: str  # of the batch as a whole

    @classmethod
    def of(cls, batch: dict[str, Any]) -> "BatchStatus":
        """Read a batch object."""
        files = (text_at(batch, key) for key in ("output_file_id", "error_file_id"))
        counts = (number_at(batch, "request_counts", key) or 0 for key in ("completed", "failed"))
        errors = (
            f"{error.get('message')} ({error.get('code')})"
            for error in entries(batch.get("errors") or {}, "data")
        )
        return cls(
            batch["id"],
            str(batch["status"]).lower(),
            [name for name in files if name],
            sum(counts),
            next(errors, ""),
        )

    @property
    def has_ended(self) -> bool:
        """Whether it will get no more results."""
        return self.state in _FINAL_STATES


def request_line(custom_id: str, body: bytes) -> bytes:
    """Return the line of a batch's file that holds one request."""
    line = {"custom_id": custom_id, "method": "POST", "url": _CHAT_ROUTE, "body": msgspec.Raw(body)}
    return msgspec.json.encode(line) + b"\n"


class BatchApi:
    """The batch routes of one endpoint. Every method may raise ProviderError."""

    def __init__(self, endpoint: Endpoint) -> None:
        transport = EndpointTransport(endpoint)
        http = httpx2.AsyncClient(transport=transport, trust_env=False, timeout=_TIMEOUT_S)
        self._sdk = sdk_for(endpoint.urls[0], http)
        self._scrub = endpoint.secrets.scrub

    async def aclose(self) -> None:
        """Close every connection."""
        await self._sdk.close()

    async def require_routes(self) -> None:
        """Raise ProviderError unless the provider lists batches."""
        with self._errors():
            reply = await self._sdk.batches.with_raw_response.list(limit=1)
            list(msgspec.json.decode(reply.content)["data"])

    async def upload(self, name: str, lines: IO[bytes]) -> str:
        """Upload a file of requests, and return its id."""
        lines.seek(0)
        with self._errors():
            return (await self._sdk.files.create(file=(name, lines), purpose="batch")).id

    async def create(self, file_id: str) -> BatchStatus:
        """Begin a batch of an uploaded file."""
        with self._errors():
            batch = await self._sdk.batches.create(
                input_file_id=file_id, endpoint="/v1/chat/completions", completion_window="24h"
            )
            return self._status(batch)

    async def status(self, batch_id: str) -> BatchStatus:
        """Ask how far a batch is."""
        with self._errors():
            return self._status(await self._sdk.batches.retrieve(batch_id))

    async def cancel(self, batch_id: str) -> None:
        """Ask for a batch to end. Its finished lines are still given, and billed."""
        with self._errors():
            await self._sdk.batches.cancel(batch_id)

    async def batch_of(self, file_id: str) -> BatchStatus | None:
        """Return the batch that was made of a file, if one was."""
        with self._errors():
            async for batch in self._sdk.batches.list(limit=_PAGE_SIZE):
                if batch.input_file_id == file_id:
                    return self._status(batch)
        return None

    async def files_named(self, name: str) -> list[str]:
        """Return the ids of the uploaded files that have a name."""
        with self._errors():
            listed = self._sdk.files.list(purpose="batch")
            return [file.id async for file in listed if file.filename == name]

    async def download(self, file_id: str, target: IO[bytes]) -> None:
        """Write a file's content over that of `target`."""
        target.seek(0)
        target.truncate()
        with self._errors():
            async with self._sdk.files.with_streaming_response.content(file_id) as reply:
                async for data in reply.iter_bytes():
                    target.write(data)
        target.seek(0)

    async def delete(self, file_id: str) -> None:
        """Delete a file, unless it is gone already."""
        with self._errors(), suppress(openai.NotFoundError):
            await self._sdk.files.with_raw_response.delete(file_id)

    def _status(self, batch: openai.types.Batch) -> BatchStatus:
        status = BatchStatus.of(batch.to_dict(warnings=False))
        return status._replace(error=self._scrub(status.error)[:_MAX_ERROR_CHARS])

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Turn the SDK's errors into ProviderError, with any secret masked."""
        try:
            yield
        except openai.APIStatusError as error:
            cause = error_message(msgspec.json.encode(error.body))
            message = f"HTTP {error.status_code}: {cause}" + f" ({error.code})" * bool(error.code)
            raise ProviderError(
                self._scrub(message)[:_MAX_ERROR_CHARS], error.status_code
            ) from None
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            raise ProviderError(
                self._scrub(describe_error(error.__cause__ or error)), None
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ProviderError("its reply is not that of a batch route", 200) from None
