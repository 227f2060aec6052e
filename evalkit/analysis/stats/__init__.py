"""Intervals and tests on plain numbers and labels."""
