"""Rules that measuring and analysis must agree on. docs/method.md gives their reasons."""

# Above this share of requests without an answer there is no steady state to measure.
FAILING_SHARE = 0.05
# A step in concurrency is flat where log(rate ratio) / log(concurrency ratio) is under this.
FLAT_BELOW = 0.15
# The knee is the lowest concurrency with this share of the best rate.
KNEE_SHARE = 0.9
# A rate limit sets the rate where requests are held for this share of their time.
HELD_SHARE = 0.1


def replica_of(slot: int, replicas: int) -> int:
    """Return the replica that a slot sends to. Slots are numbered across all workers, in order."""
    return slot % replicas


def is_failing(lost: int, sent: int) -> bool:
    """Return whether too many requests were lost: all, or over both one and FAILING_SHARE."""
    return lost == sent > 0 or lost > max(1, FAILING_SHARE * sent)
