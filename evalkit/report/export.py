"""Choosing an exporter. Each is imported when asked for, as the chart library is slow to load."""

from collections.abc import Callable
from pathlib import Path

from evalkit.analysis.model import Analysis
from evalkit.errors import InputError
from evalkit.report.document import Document


def render_document(
    build: Callable[[bool], Document], format: str, charted: Analysis | None = None
) -> str:
    """`build` makes the document, brief or in full."""
    if format == "text":
        from evalkit.report.terminal import as_text

        return as_text(build(True))
    if format == "md":
        from evalkit.report.markdown import as_markdown

        return as_markdown(build(False))
    if format == "html":
        from evalkit.report.charts import charts_of
        from evalkit.report.page import as_html

        return as_html(build(False), charts_of(charted) if charted else [])
    raise InputError(f"this result has no format {format!r}")


def save_charts(report: Analysis, folder: Path) -> list[Path]:
    from evalkit.report.charts import charts_of

    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for chart in charts_of(report):
        for suffix, content in ((".svg", chart.svg().encode()), (".png", chart.png())):
            written.append(folder / f"{chart.name}{suffix}")
            written[-1].write_bytes(content)
    return written
