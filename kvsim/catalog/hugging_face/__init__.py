"""Derives a model from its config.json: `config` reads keys, `layers` counts, `quantisation` finds the formats."""
