"""Detect the warnings of a report. Their wording is in `report.words.findings`."""
