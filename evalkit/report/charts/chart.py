"""The chart type, its colours and theme, and rendering to SVG and PNG."""

import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

Spec = dict[str, Any]

# The page's style sheet knows these three, and changes them in its dark theme.
INK = "#1c2430"
SOFT = "#5a6575"
GRID = "#e3e7ec"
# Okabe and Ito's colours, which stay apart for colour-blind readers; shapes do it in grey print.
BLUE = "#0072b2"
VERMILION = "#d55e00"
GREEN = "#009e73"
PINK = "#cc79a7"
ORANGE = "#e69f00"
SKY = "#56b4e9"
FONT_SIZE = 12

_TEXT = {"labelColor": SOFT, "titleColor": SOFT, "labelFontSize": 11, "titleFontWeight": "normal"}
_CONFIG = {
    "font": "Liberation Sans, Arial, sans-serif",
    "view": {"stroke": None},
    "text": {"color": INK, "fontSize": FONT_SIZE},
    "title": {"anchor": "start", "fontSize": 15, "color": INK, "subtitleFontSize": FONT_SIZE},
    "axis": _TEXT | {"gridColor": GRID, "domainColor": SOFT, "tickColor": SOFT},
    "header": {"labelColor": INK, "labelFontSize": FONT_SIZE, "labelAnchor": "start"},
    "legend": {
        "orient": "bottom",
        "title": None,
        "labelColor": INK,
        "labelFontSize": FONT_SIZE,
        "labelLimit": 0,
        "symbolOpacity": 1,
    },
}
_DESCRIBED = re.compile(r'<(path|line) (aria-label="([^"]*)"[^>]*)/>')


@dataclass(frozen=True)
class Chart:
    """A chart: phone-width parts on a page, or a single titled image when it is exported."""

    name: str
    title: str
    parts: list[Spec]
    origin: str | None = None  # of the figures, where they are simulated or published
    note: str = ""
    wide: Spec | None = None  # shown in place of the parts on a wide screen
    key: list[str] = field(default_factory=list)  # for standalone images; a page has a table

    def svg(self) -> str:
        """Render the whole chart as a standalone SVG image."""
        import vl_convert

        return vl_convert.vegalite_to_svg(self._standalone_spec(), allowed_base_urls=[])

    def png(self) -> bytes:
        """Render the whole chart as a standalone PNG image."""
        import vl_convert

        return vl_convert.vegalite_to_png(self._standalone_spec(), scale=3, allowed_base_urls=[])

    def _standalone_spec(self) -> Spec:
        """Return the Vega-Lite spec of the whole chart as one image, with its title and notes."""
        below = [*filter(None, [self.origin]), *textwrap.wrap(self.note, 70), *self.key]
        return {
            "concat": [self.wide] if self.wide else self.parts,
            "columns": 3,
            "resolve": {"legend": {"color": "shared"}},
            "title": {"text": self.title, "subtitle": below},
            "config": _CONFIG,
        }


def layer(rows: list[Spec], mark: Spec, encoding: Spec) -> Spec:
    """Return a Vega-Lite layer that holds its own data."""
    return {"data": {"values": rows}, "mark": mark, "encoding": encoding}


def inline_svg(part: Spec) -> str:
    """Render a chart's part as SVG for a page, with a tooltip on each described mark."""
    import vl_convert

    spec = part | {"config": _CONFIG, "background": None}
    svg = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
    return _DESCRIBED.sub(r"<\1 \2><title>\3</title></\1>", svg)  # Vega has escaped the text
