"""Compare conditions with each other: rankings, scaling and the recommendation."""
