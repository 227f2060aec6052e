"""When requests are sent, and from which process."""
