"""Reading sources, freezing and loading panels, and writing labelled rows."""
