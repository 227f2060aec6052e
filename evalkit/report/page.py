"""A document as one HTML file. It has no script and fetches nothing: charts are inline SVG."""

import jinja2
from markupsafe import Markup

from evalkit.report.charts.chart import inline_svg
from evalkit.report.document import Document
from evalkit.text import printable


def as_html(document: Document) -> str:
    """Render a document as a self-contained HTML page."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("evalkit.report", "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    # Vega escapes every text that it draws.
    environment.filters["inline_svg"] = lambda part: Markup(inline_svg(part))
    return environment.get_template("page.html").render(document=document)
