"""Runs a deployment under a load, and measures the run."""
