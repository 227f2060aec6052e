"""Schedule requests under a load, and handle their failures. Start at `scheduler.py`."""
