"""Encode a request, send it over HTTP and parse its reply. Start at `http.py`."""
