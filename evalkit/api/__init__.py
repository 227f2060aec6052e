"""The public Python API. `evalkit` exports its names; the command line is built on it."""
