"""The output of `report --responses`: every scored request, in any format."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from evalkit.analysis.runs import score_together
from evalkit.report.columns import count, number
from evalkit.report.document import SIMULATED, Document, Entry, Opening, Section
from evalkit.report.export import render_document
from evalkit.report.spreadsheet import as_csv
from evalkit.report.views import condition_keys
from evalkit.store.conditions import Load
from evalkit.store.reader import StoredRun
from evalkit.task.decode import DecodeVariant
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import counted


def response_rows(runs: Sequence[StoredRun]) -> Iterator[dict[str, Any]]:
    """Yield a row for each scored answer to an item, with its condition and timings."""
    for backend in score_together(runs):
        references = backend.run.panel.references if backend.run.panel else {}
        texts = {
            item.id: item.text or None
            for item in (backend.run.panel.items if backend.run.panel else ())
        }
        settings = {backend.name: backend.setting} if backend.setting else {}
        for scored_pass in backend.passes:
            where = condition_keys(scored_pass.condition, settings) | {"pass": scored_pass.round}
            if isinstance(scored_pass.variant, DecodeVariant):
                where["target_prompt_tokens"] = scored_pass.variant.prompt_tokens
            for result in scored_pass.results:
                response = result.response
                timed = result.timed
                yield where | {
                    **({"phase": response.phase} if response.phase else {}),
                    "id": result.id,
                    "outcome": result.parsed.outcome,
                    "label": result.parsed.label,
                    "confidence": result.confidence,
                    "reference": references.get(result.id),
                    "text": response.text,
                    "reasoning": response.reasoning,
                    "error": response.error,
                    "status": response.status,
                    "finish_reason": response.finish_reason,
                    "sent_s": timed.sent_s,
                    "late_s": timed.late_s if scored_pass.condition.load.rate else None,
                    "ttft_s": timed.first_token_s,
                    "first_answer_s": timed.first_answer_s,
                    "latency_s": timed.latency_s,
                    "prompt_tokens": timed.prompt_tokens,
                    "output_tokens": timed.output_tokens,
                    "cached_tokens": timed.cached_tokens,
                    "timed_on_a_copy": timed.role == "copy",
                    "simulated": backend.simulated,
                    "labels": dict(result.parsed.labels),
                    "item_text": texts.get(result.id),
                }


def render_responses(rows: Iterable[dict[str, Any]], format: str) -> str:
    """Render the rows as `json`, `csv`, `text`, `md` or `html`."""
    if format == "json":
        return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"
    if format == "csv":
        return as_csv(rows)
    return render_document(_document(rows), format)


def _document(rows: Iterable[dict[str, Any]]) -> Document:
    """Return a document with an entry for each scored request."""
    entries = []
    simulated = False
    for row in rows:
        simulated |= row["simulated"]
        facts = {
            "label": row["label"],
            "confidence": number(row["confidence"]),
            "reference": row["reference"],
            "first token s": number(row["ttft_s"]),
            "latency s": number(row["latency_s"]),
            "prompt tokens": count(row["prompt_tokens"]),
            "output tokens": count(row["output_tokens"]),
        }
        known = "; ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
        setup = " ".join(
            str(part)
            for part in (row["backend"], row["setting"], row["variant"])
            if part and part != DEFAULT_VARIANT
        )
        load = Load(row["concurrency"] or 0, row["arrival_rate"] or 0)
        where = f"{setup} {load.short}, pass {row['pass']}"
        lines = [line for line in (known, row["error"], row["text"]) if line.strip()]
        entries.append(Entry(f"{row['id']}, {where}: {row['outcome']}", lines))
    return Document(
        title="evalkit responses",
        opening=Opening(counted(len(entries), "scored request"), "plain", []),
        banners=[SIMULATED] if simulated else [],
        sections=[Section("Responses", entries, folded=False)],
    )
