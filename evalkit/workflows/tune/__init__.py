"""The search for the fastest setup, and its confirmation on fresh rows."""
