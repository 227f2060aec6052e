"""Each engine's request, stream and identity."""
