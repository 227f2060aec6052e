"""Charts as Vega-Lite specifications, drawn to SVG only when they are shown."""
