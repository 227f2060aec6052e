"""`review`: have a person check a sample of a labelled file. Start at `steps.py`."""
