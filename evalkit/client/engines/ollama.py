"""Ollama, through its native API: its /v1 routes cannot set the context or refuse to truncate."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from evalkit.client.engines.generic import Engine, neutral_sampling, task_sampling
from evalkit.client.probe import Probe, Unusable
from evalkit.client.stream import (
    DECODE_ERRORS,
    StreamReader,
    entries,
    list_at,
    logprob_fields,
    number_at,
    seconds_at,
    text_at,
)
from evalkit.store.manifest import CacheControl, Identity
from evalkit.task.request import Request
from evalkit.task.task import SAMPLER_FIELDS, Decoding, count_words, looks_truncated
from evalkit.task.written import (
    CAP_FIELDS,
    fill_written_body,
    leaves_thinking_to_the_model,
    text_of,
    written_body,
)

_MAX_UNLOAD_POLLS = 50
_ANY_SEED = -1
# The fields of a user's own request that have a counterpart here, and those that change no answer.
_TRANSLATED_FIELDS = {
    "model",
    "messages",
    "response_format",
    "temperature",
    "seed",
    "reasoning_effort",
}
_TRANSLATED_FIELDS |= {*CAP_FIELDS, *SAMPLER_FIELDS}
_IGNORED_FIELDS = {"n", "user", "metadata", "store", "service_tier", "logprobs", "top_logprobs"}


class _Message(msgspec.Struct, gc=False):
    """The text that one line adds."""

    content: str | None = None
    thinking: Any = None


class _Line(msgspec.Struct, gc=False):
    """One line of a stream."""

    message: _Message | None = None
    model: Any = None
    done: bool | None = None
    done_reason: Any = None
    error: Any = None
    logprobs: Any = None


_decode_line = msgspec.json.Decoder(_Line).decode
_decode_any = msgspec.json.Decoder(float_hook=float).decode


class _OllamaStream(StreamReader):
    """Reads the JSON lines of /api/chat."""

    def _read_line(self, line: bytes, at_s: float) -> None:
        if line.isspace():
            return
        try:
            event = _decode_line(line)
        except DECODE_ERRORS:
            event = _Line()
        if event.error:
            self._fail_with_body(line)
        elif event.message is None and event.done is None:
            self._fail_as_malformed(line)
        elif event.message:
            thinking = event.message.thinking
            if type(thinking) is not str:
                thinking = ""
            self._add_text(event.message.content, thinking, at_s)
        if event.logprobs:
            self.logprobs.append(event.logprobs)
        if event.done:
            self.done = True
            response = self.response
            counts = _decode_any(line)
            response.model = str(event.model or "")
            response.finish_reason = str(event.done_reason or "stop")
            response.prompt_tokens = number_at(counts, "prompt_eval_count")
            response.cached_tokens = number_at(counts, "prompt_eval_cached_count")
            response.output_tokens = number_at(counts, "eval_count")
            response.server_decode_s = seconds_at(counts, "eval_duration", 1e-9)
            response.server_load_s = seconds_at(counts, "load_duration", 1e-9)

    def close(self, at_s: float, *, streamed: bool = True) -> None:
        """Fill in the response, and drop token counts that count the thinking as prompt.

        Before 0.34, Ollama reports such counts when an answer has both thinking and a format.
        """
        super().close(at_s, streamed=streamed)
        response = self.response
        if response.reasoning and response.output_tokens is not None:
            least = max(response.chunks, count_words(response.reasoning, response.text))
            if looks_truncated(response.output_tokens, least):
                response.prompt_tokens = response.cached_tokens = response.output_tokens = None
                response.server_decode_s = None

    def _read_rest(self, line: bytes, at_s: float) -> None:
        try:
            _decode_line(line)
        except DECODE_ERRORS:
            if not line or line.startswith(b"{"):
                return
        self._read_line(line, at_s)


def _request_options(decoding: Decoding) -> dict[str, Any]:
    """Return a request's `options`. A user's own request gets those that /v1 would give it."""
    is_written = bool(written_body(decoding))
    if is_written:
        options = task_sampling(decoding, "repeat_penalty")
    else:
        options = neutral_sampling(decoding, "repeat_penalty", 0)
    options |= {
        "temperature": decoding.temperature,
        "seed": decoding.seed,
        "num_predict": decoding.max_tokens,
        "num_ctx": decoding.context,
    }
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if is_written:
        sent = fill_written_body(decoding, {}, "max_tokens")
        if sent.keys().isdisjoint(CAP_FIELDS):
            del options["num_predict"]
        if decoding.temperature:  # at 0, neither of these changes a token
            options.setdefault("top_p", 1.0)
            options["seed"] = sent.get("seed", _ANY_SEED)
    return options


@dataclass(frozen=True)
class Ollama(Engine):
    """A local Ollama."""

    name = "ollama"
    api = "ollama"
    chat_route = "/api/chat"
    reader = _OllamaStream
    cache_control: ClassVar[CacheControl] = "unload"
    constraint = "value"
    json_mode: ClassVar = {"format": "json"}
    drafts_lack_logprobs = True
    cap_fields = ("num_predict",)
    no_models_hint = (
        ": pull one, or set OLLAMA_MODELS to the folder that holds them (Ollama's Linux service "
        "keeps its own in /usr/share/ollama/.ollama/models)"
    )

    thinking_levels: tuple[object, ...] = ()  # those the model accepts, if the server lists them

    @classmethod
    async def serving(cls, probe: Probe, model: str) -> Engine:
        listing = await cls(model)._model_entry(probe)
        shown = await probe.json("/api/show", {"model": model})
        is_remote = listing.get("remote_host") or shown.get("remote_host")
        levels = tuple(list_at(shown, "thinking", "values"))
        may_think = "thinking" in str(shown.get("capabilities", "thinking"))
        kind = _CloudOllama if is_remote else cls
        architecture = text_at(shown, "model_info", "general.architecture")
        max_context = number_at(shown, "model_info", f"{architecture}.context_length") or 0
        return kind(model, thinking_levels=levels, may_think=may_think, max_context=max_context)

    @classmethod
    async def recognises(cls, probe: Probe) -> bool:
        return "version" in await probe.json("/api/version") and (
            "models" in await probe.json("/api/tags")
        )

    @classmethod
    async def models(cls, probe: Probe) -> list[str]:
        listed = entries(await probe.json("/api/tags"), "models")
        return [name for entry in listed if (name := text_at(entry, "name"))]

    async def is_served(self, probe: Probe) -> bool:
        return bool(await self._model_entry(probe))

    async def identity(self, probe: Probe) -> Identity:
        listing = await self._model_entry(probe)
        shown = await probe.json("/api/show", {"model": self.model})
        return Identity(
            engine=self.name,
            model=self.model,
            version=text_at(await probe.json("/api/version"), "version"),
            digest=text_at(listing, "digest"),
            weight_format=text_at(listing, "details", "format"),
            quantization=text_at(listing, "details", "quantization_level"),
            parameters=number_at(shown, "model_info", "general.parameter_count"),
        )

    def body(self, request: Request) -> dict[str, Any]:
        """Return the body for /api/chat. Raise Unusable for a setting that it cannot express."""
        decoding = request.decoding
        written = written_body(decoding)
        if untranslated := written.keys() - _TRANSLATED_FIELDS - _IGNORED_FIELDS:
            raise Unusable(
                f"Ollama's own API has no {', '.join(sorted(untranslated))}: to send the request "
                'as it is, set client = "openai" for the backend'
            )
        levels = [level for level in self.thinking_levels if isinstance(level, str)]
        if isinstance(decoding.thinking, str) and levels and decoding.thinking not in levels:
            # It would use its default without saying so.
            raise Unusable(
                f"its model takes thinking = {', '.join(levels)}, not {decoding.thinking}"
            )
        options = _request_options(decoding)
        body = {
            "model": self.model,
            "messages": [
                {
                    "role": message["role"].replace("developer", "system"),
                    "content": text_of(message),
                }
                for message in request.messages()
            ],
            "stream": self.streams,
            "think": decoding.thinking,
            "truncate": False,
            "shift": False,
            "options": options,
            **logprob_fields(request),
        }
        if leaves_thinking_to_the_model(decoding):
            del body["think"]
        if request.schema is not None:
            body["format"] = request.schema
        elif "response_format" in written:
            body |= self.json_mode
        return body

    async def rendered_prompt(self, probe: Probe, request: Request) -> str | None:
        body = self.body(request.capped(1)) | {"stream": False, "_debug_render_only": True}
        with suppress(Unusable, *DECODE_ERRORS):
            _, content = await probe.fetch(self.chat_route, body)
            return text_at(msgspec.json.decode(content), "_debug_info", "rendered_template")
        return None

    async def unload(self, probe: Probe) -> None:
        """Unload the model, and wait until Ollama no longer lists it as loaded."""
        with suppress(Unusable):
            await probe.fetch("/api/chat", {"model": self.model, "messages": [], "keep_alive": 0})
            # The reply comes before the memory is free.
            for _ in range(_MAX_UNLOAD_POLLS):
                loaded = await probe.fresh().json("/api/ps")
                if not self._entry_in(loaded):
                    return
                await asyncio.sleep(0.1)

    async def _model_entry(self, probe: Probe) -> dict[str, Any]:
        return self._entry_in(await probe.json("/api/tags"))

    def _entry_in(self, listing: dict[str, Any]) -> dict[str, Any]:
        """Return this model's entry in a list of Ollama's models, or an empty one."""
        ours = re.compile(re.escape(self.model) + "(:latest)?", re.IGNORECASE)
        listed = entries(listing, "models")
        return next((entry for entry in listed if ours.fullmatch(str(entry.get("name")))), {})


class _CloudOllama(Ollama):
    """An Ollama that passes requests on to a cloud model."""

    cache_control = "none"
    runs_elsewhere = True
