"""The base `Engine`, for any OpenAI-compatible server, and the base of the self-hosted ones."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from evalkit.client.probe import Probe
from evalkit.client.stream import (
    ChatStream,
    StreamReader,
    entries,
    list_at,
    logprob_fields,
    text_at,
)
from evalkit.store.manifest import CacheControl, CacheMarker, Identity
from evalkit.task.request import Request
from evalkit.task.shapes.config import ConstraintKind
from evalkit.task.task import Decoding
from evalkit.task.written import fill_written_body, item_position


async def model_entries(probe: Probe) -> list[dict[str, Any]]:
    """Return the entries of the server's OpenAI-style list of models."""
    listing = await probe.json("models")
    if "data" in listing:
        return entries(listing, "data")
    return [{"id": entry.get("name")} for entry in entries(listing, "models")]  # as TypeSafe has it


def neutral_sampling(decoding: Decoding, repeat_field: str, top_k_off: int) -> dict[str, Any]:
    """Return the task's sampler fields, and neutral values for the rest, whose defaults vary."""
    neutral = {"top_p": 1.0, "min_p": 0.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
    neutral[repeat_field] = 1.0
    # At temperature 0, lifting top_k changes no token and slows llama.cpp's sampler.
    if decoding.temperature:
        neutral["top_k"] = top_k_off
    return neutral | task_sampling(decoding, repeat_field)


def task_sampling(decoding: Decoding, repeat_field: str) -> dict[str, Any]:
    """Return the task's sampler fields, with the engine's name for the repetition penalty."""
    renamed = {"repetition_penalty": repeat_field}
    return {renamed.get(key, key): value for key, value in decoding.sampler.items()}


def _cache_marker_fields(messages: list[dict[str, Any]], marker: CacheMarker) -> dict[str, Any]:
    """Return the body fields that ask a hosted API to cache only the messages before the item."""
    if not (at := item_position(messages)):
        return {}
    fields: dict[str, Any] = {"messages": messages}
    if marker == "prompt_cache_breakpoint":  # OpenAI's
        mark = {"mode": "explicit"}
        fields["prompt_cache_options"] = mark
    else:
        mark = {"type": "ephemeral"}
    last = messages[at - 1]
    last["content"] = [{"type": "text", "text": last["content"], marker: mark}]
    return fields


@dataclass(frozen=True)
class Engine:
    """Builds requests for one model on an OpenAI-compatible server, and reads its metadata.

    It sends only what a hosted API accepts. Subclasses add each engine's own fields and routes.
    """

    name: ClassVar[str] = "openai"
    api: ClassVar[Literal["openai", "ollama"]] = "openai"
    chat_route: ClassVar[str] = "chat/completions"
    reader: ClassVar[type[StreamReader]] = ChatStream  # parses a reply into its response
    cache_control: ClassVar[CacheControl] = "none"
    constraint: ClassVar[ConstraintKind] = "object"
    json_mode: ClassVar[dict[str, Any]] = {"response_format": {"type": "json_object"}}
    drafts_lack_logprobs: ClassVar[bool] = False  # under speculative decoding
    hides_fences: ClassVar[bool] = False  # it allows a code fence around JSON, and removes it
    keeps_alive: ClassVar[bool] = True
    runs_elsewhere: ClassVar[bool] = False  # the model is remote even if the address is local
    no_models_hint: ClassVar[str] = ""  # advice for when the server lists no models
    # Names for the output cap. Where there are several, the preflight finds the one that works.
    cap_fields: ClassVar[tuple[str, ...]] = ("max_completion_tokens", "max_tokens")
    # Its running totals, as any of: drafted, accepted, cached and prompt tokens, and preempted.
    counter_names: ClassVar[dict[str, str]] = {}
    # Its current gauges, as any of: waiting and kv_cache.
    gauge_names: ClassVar[dict[str, str]] = {}

    model: str
    cap_field: str | None = None  # the one that works, once that is known
    asks_for_no_reasoning: bool = False
    cache_marker: CacheMarker | None = None
    shared_cache: bool = True
    streams: bool = True
    max_context: int = 0  # the most tokens that a request may ask for, where requests set it
    may_think: bool = True  # false where the server says that its model cannot
    omits_zero_cached_tokens: bool = False  # so a missing count means 0, and not unknown

    @property
    def is_generic(self) -> bool:
        """Whether the server is none of the known engines, such as a hosted API or a gateway."""
        return self.name == Engine.name

    @classmethod
    async def serving(cls, probe: Probe, model: str) -> "Engine":
        """Return the engine for a model, configured to match this server."""
        return cls(model)

    @classmethod
    async def recognises(cls, probe: Probe) -> bool:
        """Return whether the server runs this engine."""
        return any(entry.get("owned_by") == cls.name for entry in await model_entries(probe))

    @classmethod
    async def models(cls, probe: Probe) -> list[str]:
        """Return the names of the models that the server lists."""
        return [name for entry in await model_entries(probe) if (name := text_at(entry, "id"))]

    async def is_served(self, probe: Probe) -> bool:
        """Return False if the server lists its models and this one is not among them."""
        if probe.address.deployment or not await self.models(probe):
            return True
        return bool(await self._model_entry(probe))

    async def identity(self, probe: Probe) -> Identity:
        """Return what the server reports of its software and its model."""
        source = public_model_name(text_at(await self._model_entry(probe), "root"))
        return Identity(engine=self.name, model=self.model, source=source)

    def body(self, request: Request) -> dict[str, Any]:
        """Return the JSON body of a chat request."""
        decoding = request.decoding
        cap_field = self.cap_field or self.cap_fields[0]
        body = {
            "model": self.model,
            "messages": request.messages(),
            "temperature": decoding.temperature,
            cap_field: decoding.max_tokens,
            "stream": self.streams,
        }
        if decoding.temperature:  # at 0 it changes nothing, and keeps mlx_lm from batching
            body["seed"] = decoding.seed
        if isinstance(decoding.thinking, str):
            body["reasoning_effort"] = decoding.thinking
        elif self.asks_for_no_reasoning and not decoding.thinking:
            body["reasoning_effort"] = "none"
        if self.streams:
            body["stream_options"] = {"include_usage": True}
        if request.schema is not None:
            schema = {"name": "answer", "strict": True, "schema": request.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if request.is_as_written:
            body = fill_written_body(decoding, body, cap_field)
        elif self.cache_marker:
            body |= _cache_marker_fields(request.messages(), self.cache_marker)
        return body | decoding.sampler | logprob_fields(request)

    async def counters(self, probe: Probe) -> dict[str, float]:
        """Return the server's running totals, each summed over its Prometheus labels."""
        found = await self._metrics(probe, self.counter_names)
        return {name: sum(values) for name, values in found.items()}

    async def gauges(self, probe: Probe) -> dict[str, list[float]]:
        """Return the server's current gauges, with a value for each set of Prometheus labels."""
        return await self._metrics(probe, self.gauge_names)

    async def rendered_prompt(self, probe: Probe, request: Request) -> str | None:
        """Return the prompt as the chat template renders it, if the server can show that."""
        return None

    async def unload(self, probe: Probe) -> None:
        """Free the GPU and empty the cache, where the engine's cache control is `unload`."""

    @property
    def _model_query(self) -> str:
        """The query string that selects the model, on a server whose own routes need one."""
        return ""

    async def _metrics(self, probe: Probe, names: dict[str, str]) -> dict[str, list[float]]:
        """Fetch the named metrics from the server, making no request if none are named."""
        if not names:
            return {}
        return await probe.metrics(names, self._model_query)

    async def _model_entry(self, probe: Probe) -> dict[str, Any]:
        """Return the model's entry in the server's list of models, or an empty one."""
        for entry in await model_entries(probe):
            names = [entry.get("id"), *list_at(entry, "aliases")]
            if self.model in names or f"models/{self.model}" in names:  # as Gemini lists them
                return entry
        return {}


class SelfHostedEngine(Engine):
    """The request fields that vLLM, SGLang and llama.cpp have in common."""

    cap_fields = ("max_tokens",)
    constraint = "choice"
    # The fields that make it continue a partial answer.
    prefill_fields: ClassVar[dict[str, bool]] = {}
    repeat_field: ClassVar[str] = "repetition_penalty"
    top_k_off: ClassVar[int] = -1

    def body(self, request: Request) -> dict[str, Any]:
        """Add neutral sampling, the thinking switches, and any choice constraint or prefill."""
        decoding = request.decoding
        # Each family of models reads its own switch.
        switches: dict[str, Any] = dict.fromkeys(
            ("enable_thinking", "thinking"), bool(decoding.thinking)
        )
        if isinstance(decoding.thinking, str):
            switches["reasoning_effort"] = decoding.thinking
        body = super().body(request)
        if not request.is_as_written:
            body.pop("repetition_penalty", None)
            body |= neutral_sampling(decoding, self.repeat_field, self.top_k_off)
            body |= {"seed": decoding.seed, "chat_template_kwargs": switches}
        if request.choices:
            body |= self.choice_fields(request.choices)
        if request.prefill:
            body |= self.prefill_fields
        return body

    def choice_fields(self, choices: tuple[str, ...]) -> dict[str, Any]:
        """Return the request fields that constrain the answer to one of `choices`."""
        raise NotImplementedError


def public_model_name(path: str | None) -> str | None:
    """Return a model's repository name, or its file name without the server's private folders."""
    if path is None or (path.count("/") == 1 and path[0] not in "/.~"):
        return path
    return path.replace("\\", "/").rstrip("/").rpartition("/")[2]
