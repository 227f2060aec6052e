"""Conditions set against each other: rankings, scaling and the recommendation."""
