"""Choosing an exporter. Each is imported when asked for, as the chart library is slow to load."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit.errors import InputError
from evalkit.report.document import Document

if TYPE_CHECKING:
    from evalkit.report.charts import Chart


def render_document(
    build: Callable[[bool], Document], format: str, charts: Callable[[], list["Chart"]] = list
) -> str:
    """`build` makes the document, brief or in full."""
    if format == "text":
        from evalkit.report.terminal import as_text

        return as_text(build(True))
    if format == "md":
        from evalkit.report.markdown import as_markdown

        return as_markdown(build(False))
    if format == "html":
        from evalkit.report.page import as_html

        return as_html(build(False), charts())
    raise InputError(f"this result has no format {format!r}")


def save_charts(charts: list["Chart"], folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for chart in charts:
        for suffix, content in ((".svg", chart.svg().encode()), (".png", chart.png())):
            written.append(folder / f"{chart.name}{suffix}")
            written[-1].write_bytes(content)
    return written
