"""Traces: their formats, their compiled form and their statistics."""
