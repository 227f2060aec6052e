"""`tune`: search for the fastest setup, and confirm it on fresh rows. Start at `steps.py`."""
