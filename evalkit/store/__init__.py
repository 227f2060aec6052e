"""The run folder: what was planned and what happened, appended and read back."""
