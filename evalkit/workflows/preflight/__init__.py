"""Check with a few unscored requests that a backend does what it is asked, despite HTTP 200."""
