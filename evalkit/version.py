"""The version of evalkit."""

__version__ = "2.0.0"
