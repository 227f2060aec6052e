"""Results as flat rows, for CSV and DataFrames, and the listing of a run's responses."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from evalkit.analysis.decision import Analysis
from evalkit.render.document import SIMULATED, Document, Entry, Opening, Section, count, number
from evalkit.render.export import render_document
from evalkit.render.json import condition_keys, view
from evalkit.store.race import Load
from evalkit.store.reader import StoredRun
from evalkit.task.answers import OUTCOMES
from evalkit.task.decode import DecodeVariant
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import counted, escape_formula, printable
from evalkit.verbs.race.result import score_together

_KEYS_LEFT_OUT = ("confusion", "pass_rates", "by_pass", "by_pass_and_stratum")


def condition_rows(report: Analysis) -> list[dict[str, Any]]:
    """Return a flat row for each condition, all with the same columns."""
    records = []
    for condition in report.conditions:
        figures = view(condition, report.settings)
        if len(figures.get("fields", ())) < 2:  # the first one's figures stand beside it
            figures.pop("fields", None)
        if report.kind == "classification":
            figures["identical_replies"] = (figures["by_pass"] or {}).get("identical_replies")
        if figures["outcomes"] is not None and report.kind == "classification":
            figures["outcomes"] = {name: figures["outcomes"].get(name, 0) for name in OUTCOMES}
        records.append({key: value for key, value in figures.items() if key not in _KEYS_LEFT_OUT})
    rows = flat_rows(records)
    columns = dict.fromkeys(key for row in rows for key in row)
    return [columns | row for row in rows]


def flat_rows(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Flatten JSON records into rows of scalars, with each setting as JSON text."""
    return [
        dict(_flattened(record | {"setting": _json_text(record["setting"])})) for record in records
    ]


def label_rows(report: Analysis) -> list[dict[str, Any]]:
    """Return a row of precision and recall for each condition, field and label."""
    rows = []
    for figures in report.classified:
        where = condition_keys(figures.condition, report.settings)
        where["setting"] = _json_text(where["setting"])
        for field, field_figures in figures.fields.items():
            rows += [
                where | {"field": field, "label": label} | view(score)
                for label, score in field_figures.per_label.items()
            ]
    return rows


def _json_text(setting: dict[str, Any]) -> str:
    """Return a setting as JSON, or an empty string if it is empty."""
    return json.dumps(setting, ensure_ascii=False) if setting else ""


def _flattened(figures: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested figures as columns, joining keys with underscores."""
    for key, value in figures.items():
        if key.endswith("_ci"):
            value = dict(zip(("low", "high"), value or (None, None), strict=True))
        elif key.split("_")[-1] == "agreement" and value is None:
            value = dict.fromkeys(("same", "different", "missing", "kappa"))
        if key == "per_label":
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}_")
        elif key not in ("client", "outcomes"):
            yield prefix + key, value


def _csv_cell(value: object) -> object:
    """Return a value as a CSV cell: a dict as JSON, and text so that it is never a formula."""
    if isinstance(value, dict):
        return printable(_json_text(value))
    if isinstance(value, str):
        return escape_formula(value)
    return value


def as_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    """Return rows as CSV, with the first row's keys as the header."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for index, row in enumerate(rows):
        if index == 0:
            writer.writerow(map(_csv_cell, row))
        writer.writerow(map(_csv_cell, row.values()))
    return output.getvalue()


def response_rows(runs: Sequence[StoredRun]) -> Iterator[dict[str, Any]]:
    """Yield a row for each scored answer to an item, with its condition and timings."""
    for backend in score_together(runs):
        references: Mapping[str, str] = {}
        texts = {}
        if panel := backend.run.panel:
            references = panel.references
            texts = {item.id: item.text or None for item in panel.items}
        settings = {backend.name: backend.setting} if backend.setting else {}
        for scored_pass in backend.passes:
            where = condition_keys(scored_pass.condition, settings) | {"pass": scored_pass.round}
            if isinstance(scored_pass.variant, DecodeVariant):
                where["target_prompt_tokens"] = scored_pass.variant.prompt_tokens
            for result in scored_pass.results:
                response = result.response
                timed = result.timed
                phase = {"phase": response.phase} if response.phase else {}
                yield {
                    **where,
                    **phase,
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
                    "sent_s": None if backend.recording else timed.sent_s,
                    "late_s": timed.late_s if scored_pass.condition.load.rate else None,
                    "ttft_s": timed.first_token_s,
                    "first_answer_s": timed.first_answer_s,
                    "latency_s": None if backend.recording else timed.latency_s,
                    "prompt_tokens": timed.prompt_tokens,
                    "output_tokens": timed.output_tokens,
                    "cached_tokens": timed.cached_tokens,
                    "timed_on_a_copy": timed.role == "copy",
                    "simulated": backend.simulated,
                    "recorded": bool(backend.recording),
                    "labels": dict(result.parsed.labels),
                    "item_text": texts.get(result.id),
                }


def render_responses(rows: Iterable[dict[str, Any]], format: str) -> str:
    """Render the rows as `json`, `csv`, `text`, `md` or `html`."""
    if format == "json":
        return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"
    if format == "csv":
        return as_csv(rows)
    return render_document(_responses_document(rows), format)


def _responses_document(rows: Iterable[dict[str, Any]]) -> Document:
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
        entries.append(Entry(f"{row['id']}, {where}: {row['outcome']}", lines, row["item_text"]))
    return Document(
        title="evalkit responses",
        opening=Opening(counted(len(entries), "scored request"), "plain", []),
        banners=[SIMULATED] if simulated else [],
        sections=[Section("Responses", entries, folded=False)],
    )
