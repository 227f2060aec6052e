"""Score each item's answers, and group them by backend and condition."""
