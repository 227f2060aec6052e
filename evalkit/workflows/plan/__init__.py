"""Read and check all that is settled before the first request."""
