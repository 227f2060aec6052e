"""Labelling a whole queue: read, send, journal, write."""
