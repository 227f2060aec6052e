"""Rows as CSV that a spreadsheet shows and never evaluates."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evalkit.analysis.model import Analysis
from evalkit.report.views import view
from evalkit.task.answers import OUTCOMES
from evalkit.text import printable

_NOT_FLAT = ("confusion", "pass_rates")


def condition_rows(report: Analysis) -> list[dict[str, Any]]:
    """One flat row for each condition, with the same columns whatever was measured."""
    rows = []
    for condition in report.conditions:
        figures = view(condition)
        if figures["outcomes"] is not None and report.kind == "classification":
            figures["outcomes"] = {name: figures["outcomes"].get(name, 0) for name in OUTCOMES}
        rows.append(dict(_flattened({k: v for k, v in figures.items() if k not in _NOT_FLAT})))
    columns = dict.fromkeys(key for row in rows for key in row)
    return [columns | row for row in rows]


def _flattened(figures: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in figures.items():
        if key.endswith("_ci"):
            value = dict(zip(("low", "high"), value or (None, None), strict=True))
        elif key.endswith("agreement") and value is None:
            value = dict.fromkeys(("same", "different", "missing", "kappa"))
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}_")
        elif key not in ("client", "outcomes"):
            yield prefix + key, value


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith("\t")
    return ("'" if is_formula else "") + printable(value)


def as_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for index, row in enumerate(rows):
        if index == 0:
            writer.writerow(map(_cell, row))
        writer.writerow(map(_cell, row.values()))
    return output.getvalue()
