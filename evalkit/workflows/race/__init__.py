"""Race backends on a panel, into a run folder. Start at `start.py`."""
