"""Panels: reading sources, sampling, the task, and rendering prompts."""
