"""Hits against capacity, for requests served one at a time."""
