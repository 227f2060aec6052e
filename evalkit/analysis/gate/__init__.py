"""Check whether a candidate run changed a baseline run's labels, validity or speed."""
