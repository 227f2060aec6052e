"""`report --responses`: every scored request, in any format."""

import json
from collections.abc import Iterable
from typing import Any

from evalkit.record.conditions import Load
from evalkit.report.columns import count, number
from evalkit.report.document import SIMULATED, Document, Entry, Opening, Section
from evalkit.report.export import render_document
from evalkit.report.spreadsheet import as_csv
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import counted


def render_responses(rows: Iterable[dict[str, Any]], format: str) -> str:
    if format == "json":
        return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"
    if format == "csv":
        return as_csv(rows)
    return render_document(_document(rows), format)


def _document(rows: Iterable[dict[str, Any]]) -> Document:
    entries, simulated = [], False
    for row in rows:
        simulated |= row["simulated"]
        facts = {
            "label": row["label"],
            "reference": row["reference"],
            "first token s": number(row["ttft_s"]),
            "latency s": number(row["latency_s"]),
            "prompt tokens": count(row["prompt_tokens"]),
            "output tokens": count(row["output_tokens"]),
        }
        known = "; ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
        setup = " ".join(
            str(one)
            for one in (row["backend"], row["setting"], row["variant"])
            if one and one != DEFAULT_VARIANT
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
