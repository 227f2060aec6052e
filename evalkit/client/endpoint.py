"""A backend's endpoint: its URLs, headers and limits, and the body that a request is sent as."""

import secrets
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec
from yarl import URL

from evalkit.client.engines.decisions import decision_body
from evalkit.client.engines.generic import Engine
from evalkit.store.facts import TransportName
from evalkit.store.manifest import CacheControl, Dialect, ExampleRequest
from evalkit.store.secrets import Secrets, without_query_values
from evalkit.task.request import Questions, Request


def _deep_merge(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """Return `body` with `extra` merged into it recursively. `extra` wins any conflict."""
    merged = body | extra
    for key, value in extra.items():
        if isinstance(value, dict) and isinstance(body.get(key), dict):
            merged[key] = _deep_merge(body[key], value)
    return merged


@dataclass(frozen=True)
class Endpoint:
    """The settings needed to send requests to one backend. It can be pickled for a worker."""

    engine: Engine
    urls: list[URL]  # one for each replica
    headers: dict[str, str]
    proxy: str | None
    extra_body: dict[str, Any]
    omit: list[str]
    timeout_s: float
    max_reply_bytes: int
    secrets: Secrets
    context: int | None = None  # in tokens, where the server says
    through_sdk: bool = False
    started_here: bool = False  # evalkit started the server, so it has no other users
    dialect: Dialect = field(default_factory=Dialect)
    reply_model: str | None = None  # the model name that replies must carry, if known

    @cached_property
    def streams(self) -> bool:
        """Whether answers are asked for as streams."""
        return self._writer.streams and self.extra_body.get("stream") is not False

    @cached_property
    def _writer(self) -> Engine:
        """The engine that writes bodies. `engine` keeps the user's choice for another dialect."""
        return replace(self.engine, streams=self.engine.streams and not self.dialect.avoids_streams)

    @property
    def transport(self) -> TransportName:
        """The HTTP client that its requests need."""
        if self.through_sdk:
            return "openai"
        asks_for_compression = any(name.lower() == "accept-encoding" for name in self.headers)
        if self.proxy or asks_for_compression:
            return "aiohttp"
        return "lean"

    @property
    def salts_each_request(self) -> bool:
        """Whether each request gets a cache salt of its own, to turn the cache off."""
        return self.cache_control == "salt" and not self.engine.shared_cache

    @property
    def cache_control(self) -> CacheControl:
        """How evalkit can control this server's prefix cache, if at all."""
        is_field_dropped = "cache_salt" in self.omit or {"cache_salt", "cache_prompt"} & {
            *self.dialect.dropped
        }
        would_disturb_others = self.engine.cache_control == "unload" and not self.started_here
        if is_field_dropped or would_disturb_others:
            return "none"
        return self.engine.cache_control

    @property
    def may_reuse_items(self) -> bool:
        """Whether the server may cache an item's own text, since evalkit cannot prevent it."""
        control = self.cache_control
        return control == "none" or (control == "switch" and self.engine.shared_cache)

    @property
    def salts_decisions(self) -> bool:
        """Whether evalkit can keep a decision out of the server's cache, as only vLLM lets it."""
        return self.cache_control == "salt" and self.engine.name == "vllm"

    def url_of(self, replica: int, questions: Questions | None) -> URL:
        """Return the URL of a replica's chat route, or of the decision route for the questions."""
        url = self.urls[replica]
        if not questions:
            return url
        base = url.path.removesuffix(self.engine.chat_route)
        if self.engine.api == "ollama":
            base += "/v1/"
        return url.with_path(base + questions.route, keep_query=True)

    def with_dialect(self, dialect: Dialect) -> "Endpoint":
        """Return the endpoint with the field names and omissions that its server needs."""
        engine = replace(
            self.engine,
            cap_field=dialect.cap_field,
            asks_for_no_reasoning=dialect.asks_for_no_reasoning,
            cache_marker=dialect.cache_marker,
        )
        return replace(self, engine=engine, dialect=dialect)

    def without_streams(self) -> "Endpoint":
        """Return the endpoint that asks for whole replies."""
        return replace(self, dialect=self.dialect._replace(avoids_streams=True))

    def tells_schema(self, request: Request) -> bool:
        """Return whether a request's schema goes into its messages. A user's own never does."""
        return bool(self.dialect.schema_fallback and request.schema) and not request.is_as_written

    def _moves_rubric_of(self, request: Request) -> bool:
        """Return whether a request's rubric goes into the user's message."""
        return self.dialect.moves_rubric and request.has_movable_rubric and not request.questions

    def body(self, request: Request) -> dict[str, Any]:
        """Return a request's JSON body, without a cache salt."""
        if request.questions:
            body = decision_body(request, self.engine.model, is_vllm=self.engine.name == "vllm")
            return _deep_merge(body, self.extra_body)
        tells_schema = self.tells_schema(request)
        if tells_schema:
            request = request.with_schema_told()
        if self._moves_rubric_of(request):
            request = request.with_rubric_in_prompt()
        body = self._writer.body(request)
        if tells_schema and self.dialect.schema_fallback == "json_object":
            body |= self.engine.json_mode
        if request.confidence and self.dialect.max_top_logprobs:
            body["top_logprobs"] = min(body["top_logprobs"], self.dialect.max_top_logprobs)
        for key in (*self.omit, *self.dialect.dropped):
            body.pop(key, None)
        if self.extra_body:
            return _deep_merge(body, self.extra_body)
        return body

    def encode(self, request: Request, pass_salt: str) -> bytes:
        """Encode a request's body, with a cache salt where the engine takes one."""
        body = self.body(request)
        if self.cache_control == "salt" and (not request.questions or self.salts_decisions):
            body["cache_salt"] = secrets.token_hex(8) if self.salts_each_request else pass_salt
        return msgspec.json.encode(body)

    def example(self, request: Request) -> ExampleRequest:
        """Return a request with its secrets masked, so that it may be published."""
        body = self.body(request)
        scrub = self.secrets.scrub_settings
        extra = {key: body[key] for key in self.extra_body}
        url, extra = without_query_values(scrub([str(self.url_of(0, request.questions)), extra]))
        return ExampleRequest(
            api="decision" if request.questions else self.engine.api,
            url=url,
            body=body | extra,
            tells_schema=self.tells_schema(request),
            moves_rubric=self._moves_rubric_of(request),
        )
