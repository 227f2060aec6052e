"""The engines that extend OpenAI's protocol: llama.cpp, vLLM and SGLang."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Self
from urllib.parse import quote

from evalkit.client.engines.generic import (
    Engine,
    SelfHostedEngine,
    model_entries,
    public_model_name,
)
from evalkit.client.probe import Probe
from evalkit.client.stream import number_at, text_at
from evalkit.store.manifest import Identity
from evalkit.task.request import Request
from evalkit.task.shapes.config import as_json

# llama.cpp also lists tokens that the grammar forbids, so a bare label is often not in the top 20.
_BARE_LABEL_TOP_LOGPROBS = 200


class LlamaCpp(SelfHostedEngine):
    """A llama.cpp server, alone or as a router of several models."""

    name = "llamacpp"
    cache_control = "switch"
    repeat_field = "repeat_penalty"
    top_k_off = 0
    drafts_lack_logprobs = True
    hides_fences = True
    # It closes the connection after a stream without saying so, and evalkit never retries.
    keeps_alive = False
    gauge_names: ClassVar = {"llamacpp:requests_deferred": "waiting"}

    async def identity(self, probe: Probe) -> Identity:
        props = await probe.json("/props")
        if not number_at(props, "total_slots"):  # a router, which starts a server for each model
            props = await probe.json(f"/props{self._model_query}")
            probe = probe.fresh()  # that may have loaded the model, whose size it lists only then
        listing = await self._model_entry(probe)
        path = text_at(props, "model_path")
        if path == "none":  # the router's own
            path = None
        return Identity(
            engine=self.name,
            model=self.model,
            version=text_at(props, "build_info"),
            source=public_model_name(path),
            weight_format="gguf",
            quantization=text_at(props, "model_ftype"),
            parameters=number_at(listing, "meta", "n_params") or None,
            weight_bytes=number_at(listing, "meta", "size") or None,
            slots=number_at(props, "total_slots"),
            context=number_at(props, "default_generation_settings", "n_ctx"),
        )

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        uses_server_default = request.is_as_written and self.shared_cache
        if not uses_server_default:
            body["cache_prompt"] = self.shared_cache
        if request.confidence and request.choices:
            body["top_logprobs"] = _BARE_LABEL_TOP_LOGPROBS
        return body

    def choice_fields(self, choices: tuple[str, ...]) -> dict[str, Any]:
        return {"grammar": f"root ::= {' | '.join(map(as_json, choices))}"}

    @property
    def _model_query(self) -> str:
        return f"?model={quote(self.model, safe='')}"


class Vllm(SelfHostedEngine):
    """A vLLM server, with or without speculative decoding."""

    name = "vllm"
    cache_control = "salt"
    prefill_fields: ClassVar = {"continue_final_message": True, "add_generation_prompt": False}
    counter_names: ClassVar = {
        "vllm:spec_decode_num_draft_tokens_total": "drafted",
        "vllm:spec_decode_num_accepted_tokens_total": "accepted",
        "vllm:prefix_cache_hits_total": "cached",
        "vllm:prefix_cache_queries_total": "prompt",
        "vllm:num_preemptions_total": "preempted",
    }
    gauge_names: ClassVar = {
        "vllm:num_requests_waiting": "waiting",
        "vllm:kv_cache_usage_perc": "kv_cache",
    }

    async def identity(self, probe: Probe) -> Identity:
        listing = await self._model_entry(probe)
        return Identity(
            engine=self.name,
            model=self.model,
            version=text_at(await probe.json("/version"), "version"),
            source=public_model_name(text_at(listing, "root")),
            speculation="on" if "drafted" in await self.counters(probe) else None,
            context=number_at(listing, "max_model_len"),
        )

    def choice_fields(self, choices: tuple[str, ...]) -> dict[str, Any]:
        return {"structured_outputs": {"choice": list(choices)}}


async def _fetch_server_info(probe: Probe) -> dict[str, Any]:
    """Fetch SGLang's settings, from either name of the route."""
    return await probe.json("/server_info") or await probe.json("/get_server_info")


async def _lora_adapters(probe: Probe) -> dict[str, str]:
    """Map the name that each LoRA adapter is listed under to the name that applies it.

    A request with the listed name is answered by the base model.
    """
    return {
        str(entry.get("id")): f"{entry['parent']}:{entry.get('id')}"
        for entry in await model_entries(probe)
        if entry.get("parent")
    }


@dataclass(frozen=True)
class Sglang(SelfHostedEngine):
    """An SGLang server, which reports cached and drafted tokens only if it is set up to."""

    name = "sglang"
    cache_control = "salt"
    prefill_fields: ClassVar = {"continue_final_message": True}
    # Its acceptance rate is a gauge of the latest batch, so each reply is asked for its own.
    counter_names: ClassVar = {
        "sglang:cached_tokens_total": "cached",
        "sglang:prompt_tokens_total": "prompt",
        "sglang:num_retracted_requests_total": "preempted",
    }
    gauge_names: ClassVar = {"sglang:num_queue_reqs": "waiting", "sglang:token_usage": "kv_cache"}
    speculates: bool = False

    @classmethod
    async def serving(cls, probe: Probe, model: str) -> Self:
        info = await _fetch_server_info(probe)
        return cls(
            (await _lora_adapters(probe)).get(model, model),
            omits_zero_cached_tokens=info.get("enable_cache_report") is True,
            speculates=bool(text_at(info, "speculative_algorithm")),
        )

    async def identity(self, probe: Probe) -> Identity:
        info = await _fetch_server_info(probe)
        load_format = text_at(info, "load_format")
        if load_format not in ("gguf", "safetensors"):
            load_format = None
        return Identity(
            engine=self.name,
            model=self.model,
            version=text_at(info, "version"),
            source=public_model_name(text_at(info, "model_path")),
            revision=text_at(info, "revision"),
            weight_format=load_format,
            quantization=text_at(info, "quantization"),
            speculation=text_at(info, "speculative_algorithm"),
            slots=number_at(info, "max_running_requests"),
            context=number_at(await self._model_entry(probe), "max_model_len")
            or number_at(info, "context_length"),
        )

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        if self.speculates:
            body["return_spec_tokens_details"] = True
        return body

    async def _model_entry(self, probe: Probe) -> dict[str, Any]:
        """Return the model's entry, which for an adapter is that of its base model."""
        if self.model in (await _lora_adapters(probe)).values():
            return await Engine(self.model.partition(":")[0])._model_entry(probe)
        return await super()._model_entry(probe)

    def choice_fields(self, choices: tuple[str, ...]) -> dict[str, Any]:
        escaped = (re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", choice) for choice in choices)
        return {"regex": f"({'|'.join(escaped)})"}
