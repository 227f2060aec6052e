"""Shapes: the ways to turn a task into requests and to parse the answers."""
