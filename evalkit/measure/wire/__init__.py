"""How a request is sent and its reply timed."""
