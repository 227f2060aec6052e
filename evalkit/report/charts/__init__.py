"""Charts as Vega-Lite specifications, rendered to SVG only when they are shown."""
