"""Reads the settings of the stores and disks behind an engine: one module for each system."""
