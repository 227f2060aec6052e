"""Starting, identifying, watching and stopping the servers of a backend."""
