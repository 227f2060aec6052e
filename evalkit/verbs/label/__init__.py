"""`label`: label a whole queue. Start at `steps.py`."""
