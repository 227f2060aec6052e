"""The vLLM engine."""

from typing import Any, ClassVar

from evalkit.client.engines.generic import SelfHostedEngine, last_part
from evalkit.client.engines.lookup import number_at, text_at
from evalkit.client.engines.probe import Probe
from evalkit.store.manifest import Identity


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
        listing = await self._listing(probe)
        return Identity(
            engine=self.name,
            model=self.model,
            version=text_at(await probe.json("/version"), "version"),
            source=last_part(text_at(listing, "root")),
            speculation="on" if "drafted" in await self.counters(probe) else None,
            context=number_at(listing, "max_model_len"),
        )

    def choice_fields(self, choices: tuple[str, ...]) -> dict[str, Any]:
        return {"structured_outputs": {"choice": list(choices)}}
