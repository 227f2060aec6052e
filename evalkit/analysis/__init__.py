"""Figures, comparisons and findings that every verb shares. Nothing here reaches a server."""
