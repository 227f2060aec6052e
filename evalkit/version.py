"""The version of evalkit."""

__version__ = "3.0.0"
