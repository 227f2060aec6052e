"""The parts of reports that every verb shares. Nothing here reaches a server."""
