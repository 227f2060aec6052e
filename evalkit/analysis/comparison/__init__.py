"""Whether a candidate keeps a reference's labels, for every verb. Start at `compare.py`."""
