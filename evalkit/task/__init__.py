"""What a model is asked about an item, and how its answer is read."""
