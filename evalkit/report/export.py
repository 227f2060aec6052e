"""Rendering a document in a named format, and saving its charts."""

from pathlib import Path

from evalkit.errors import InputError
from evalkit.report.charts.chart import Chart
from evalkit.report.document import Document


def render_document(document: Document, format: str) -> str:
    """Render a document as `text`, `md` or `html`, importing only that exporter."""
    if format == "text":
        from evalkit.report.terminal import as_text

        return as_text(document)
    if format == "md":
        from evalkit.report.markdown import as_markdown

        return as_markdown(document)
    if format == "html":
        from evalkit.report.page import as_html

        return as_html(document)
    raise InputError(f"this result has no format {format!r}")


def save_charts(document: Document, folder: Path) -> list[Path]:
    """Write each of a document's charts as SVG and PNG, and return the paths."""
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for chart in (
        block
        for section in document.sections
        for block in section.blocks
        if isinstance(block, Chart)
    ):
        for suffix, content in ((".svg", chart.svg().encode()), (".png", chart.png())):
            written.append(folder / f"{chart.name}{suffix}")
            written[-1].write_bytes(content)
    return written
