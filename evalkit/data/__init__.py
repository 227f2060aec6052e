"""Panels: frozen items beside their task."""
