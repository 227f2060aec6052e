"""Read and validate a run's inputs before any request is sent."""
