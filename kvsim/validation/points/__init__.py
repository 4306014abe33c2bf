"""Readers of measured points."""
