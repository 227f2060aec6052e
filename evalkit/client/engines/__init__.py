"""One file for each engine: its request, its stream, its identity and its counters."""
