"""Measuring: the timed loop, rounds, the preflight, servers, samples and workers."""
