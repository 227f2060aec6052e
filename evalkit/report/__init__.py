"""Presentation of results: each is built as a document, which an exporter renders in a format."""
