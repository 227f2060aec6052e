"""What became of each item, grouped by backend and condition."""
