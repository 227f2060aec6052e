"""What differs between inference servers: request bodies, stream formats and identity routes."""
