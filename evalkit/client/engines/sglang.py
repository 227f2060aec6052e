"""The SGLang engine."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from evalkit.client.engines.generic import Engine, SelfHostedEngine, last_part
from evalkit.client.engines.lookup import entries, number_at, text_at
from evalkit.client.engines.probe import Probe
from evalkit.client.engines.stream import StreamReader
from evalkit.store.facts import Response
from evalkit.store.manifest import Identity
from evalkit.task.request import Request


async def _fetch_server_info(probe: Probe) -> dict[str, Any]:
    return await probe.json("/server_info") or await probe.json("/get_server_info")


async def _adapters(probe: Probe) -> dict[str, str]:
    """Map the name that each LoRA adapter is listed under to the name that applies it.

    A request with the listed name is answered by the base model.
    """
    listed = entries(await probe.json("models"), "data")
    return {
        str(entry.get("id")): f"{entry['parent']}:{entry.get('id')}"
        for entry in listed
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
    reports_cache: bool = False
    speculates: bool = False

    @classmethod
    async def serving(cls, probe: Probe, model: str) -> Self:
        info = await _fetch_server_info(probe)
        return cls(
            (await _adapters(probe)).get(model, model),
            reports_cache=info.get("enable_cache_report") is True,
            speculates=bool(text_at(info, "speculative_algorithm")),
        )

    async def identity(self, probe: Probe) -> Identity:
        info = await _fetch_server_info(probe)
        load_format = text_at(info, "load_format")
        return Identity(
            engine=self.name,
            model=self.model,
            version=text_at(info, "version"),
            source=last_part(text_at(info, "model_path")),
            revision=text_at(info, "revision"),
            weight_format=load_format if load_format in ("gguf", "safetensors") else None,
            quantization=text_at(info, "quantization"),
            speculation=text_at(info, "speculative_algorithm"),
            slots=number_at(info, "max_running_requests"),
            context=number_at(await self._listing(probe), "max_model_len")
            or number_at(info, "context_length"),
        )

    def body(self, request: Request) -> dict[str, Any]:
        drafts = {"return_spec_tokens_details": True} if self.speculates else {}
        return super().body(request) | drafts

    async def _listing(self, probe: Probe) -> dict[str, Any]:
        """Return the model's entry, which for an adapter is that of its base model."""
        if self.model in (await _adapters(probe)).values():
            return await Engine(self.model.partition(":")[0])._listing(probe)
        return await super()._listing(probe)

    def choice_fields(self, choices: tuple[str, ...]) -> dict[str, Any]:
        escaped = (re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", choice) for choice in choices)
        return {"regex": f"({'|'.join(escaped)})"}

    def reader(self, response: Response) -> StreamReader:
        if self.reports_cache:
            response.cached_tokens = 0  # it leaves the count out when it is zero
        return super().reader(response)
