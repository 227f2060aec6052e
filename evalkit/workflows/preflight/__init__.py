"""A few unscored requests that show whether a backend does what it is asked. 200 proves nothing."""
