"""Benchmarks of evalkit itself."""
