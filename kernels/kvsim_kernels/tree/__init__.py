"""Builds the prefix tree of a trace from runs of consecutive ids, and cuts it into chains."""
