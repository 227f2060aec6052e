"""Published figures, and whether a run reproduces them."""
