"""Scenario files: their keys, their sources and the presets."""
