"""`gate` and `report --history`: check whether a run changed a baseline's labels."""
