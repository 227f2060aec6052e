"""Send a request to a server and read its reply. Start at `labeller.py`."""
