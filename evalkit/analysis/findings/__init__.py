"""Detect the warnings of a report. Each detector writes its own message."""
