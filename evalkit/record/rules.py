"""Thresholds that measuring and analysis must agree on. docs/method.md gives their reasons."""

# Above this share of requests without an answer there is no steady state to measure.
FAILING_SHARE = 0.05
# A step in concurrency is flat where log(rate ratio) / log(concurrency ratio) is under this.
FLAT_BELOW = 0.15
