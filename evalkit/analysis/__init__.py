"""Everything that is computed from a run. Nothing here reaches a server."""
