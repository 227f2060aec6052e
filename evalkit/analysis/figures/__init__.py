"""The figures of each condition."""
