"""An OpenAI-compatible server with known timings, for tests and benchmarks."""
