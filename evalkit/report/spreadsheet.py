"""Results as flat rows, and as CSV whose cells a spreadsheet never evaluates as formulas."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evalkit.analysis.model import Analysis
from evalkit.report.views import condition_keys, settings_of, view
from evalkit.task.answers import OUTCOMES
from evalkit.text import for_a_spreadsheet, printable

_NOT_FLAT = ("confusion", "pass_rates")


def condition_rows(report: Analysis) -> list[dict[str, Any]]:
    """Return a flat row for each condition, all with the same columns."""
    records = []
    for condition in report.conditions:
        figures = view(condition, settings_of(report.backends))
        if len(figures.get("fields", ())) < 2:  # the first one's figures stand beside it
            figures.pop("fields", None)
        if figures["outcomes"] is not None and report.kind == "classification":
            figures["outcomes"] = {name: figures["outcomes"].get(name, 0) for name in OUTCOMES}
        records.append({key: value for key, value in figures.items() if key not in _NOT_FLAT})
    rows = flat_rows(records)
    columns = dict.fromkeys(key for row in rows for key in row)
    return [columns | row for row in rows]


def flat_rows(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Flatten JSON records into rows of scalars, with each setting as JSON text."""
    return [
        dict(_flattened(record | {"setting": _as_text(record["setting"])})) for record in records
    ]


def label_rows(report: Analysis) -> list[dict[str, Any]]:
    """Return a row of precision and recall for each condition, field and label."""
    rows = []
    for figures in report.classified:
        where = condition_keys(figures.condition, settings_of(report.backends))
        where["setting"] = _as_text(where["setting"])
        for field, field_figures in figures.fields.items():
            rows += [
                where | {"field": field, "label": label} | view(score)
                for label, score in field_figures.per_label.items()
            ]
    return rows


def _as_text(setting: dict[str, Any]) -> str:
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


def _cell(value: object) -> object:
    """Return a value as a CSV cell: a dict as JSON, and text so that it is never a formula."""
    if isinstance(value, dict):
        return printable(_as_text(value))
    return for_a_spreadsheet(value) if isinstance(value, str) else value


def as_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    """Return rows as CSV, with the first row's keys as the header."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for index, row in enumerate(rows):
        if index == 0:
            writer.writerow(map(_cell, row))
        writer.writerow(map(_cell, row.values()))
    return output.getvalue()
