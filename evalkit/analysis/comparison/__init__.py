"""The one rule for whether a candidate keeps a reference's labels. Start at `rule.py`."""
