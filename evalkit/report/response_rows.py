"""Every scored item of some runs, as flat rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalkit.analysis.runs import score_together
from evalkit.analysis.scoring.backends import items_by_id
from evalkit.record.reader import StoredRun
from evalkit.report.views import condition_keys
from evalkit.task.decode import DecodeVariant


def response_rows(runs: Sequence[StoredRun]) -> Iterator[dict[str, Any]]:
    for backend in score_together(runs):
        references = backend.run.panel.references if backend.run.panel else {}
        texts = {item.id: item.text for item in items_by_id(backend.run)}
        settings = {backend.name: backend.setting} if backend.setting else {}
        for one in backend.passes:
            where = condition_keys(one.condition, settings) | {"pass": one.round}
            if isinstance(one.variant, DecodeVariant):
                where["target_prompt_tokens"] = one.variant.prompt_tokens
            for result in one.results:
                response, timed = result.response, result.timed
                yield where | {
                    **({"phase": response.phase} if response.phase else {}),
                    "id": result.id,
                    "outcome": result.reading.outcome,
                    "label": result.reading.label,
                    "reference": references.get(result.id),
                    "text": response.text,
                    "reasoning": response.reasoning,
                    "error": response.error,
                    "status": response.status,
                    "finish_reason": response.finish_reason,
                    "sent_s": timed.sent_s,
                    "late_s": timed.late_s if one.condition.load.rate else None,
                    "ttft_s": timed.first_token_s,
                    "first_answer_s": timed.first_answer_s,
                    "latency_s": timed.latency_s,
                    "prompt_tokens": timed.prompt_tokens,
                    "output_tokens": timed.output_tokens,
                    "cached_tokens": timed.cached_tokens,
                    "timed_on_a_copy": timed.role == "copy",
                    "simulated": backend.simulated,
                    "labels": dict(result.reading.labels),
                    "item_text": texts.get(result.id),
                }
