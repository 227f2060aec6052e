"""Showing results: each becomes a document, and each format has one exporter."""
