"""The serving engines: their versions, defaults, memory arithmetic and flags."""
