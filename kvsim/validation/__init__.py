"""Predictions against measurements: reading points, scoring them and fitting to them."""
