"""`run`, `check` and `report`: race backends on a panel. Start at `steps.py`."""
