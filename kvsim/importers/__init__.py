"""Turns what starts a real deployment into a scenario.

`sources` tells the kinds of input apart. `commands`, `manifests`, `recipes` and `inferencex` read theirs into a
`Launch`, which is still in the engine's own words. `translate` makes settings of it, with `checkpoint`, `tiers`,
`routers` and `logs`, and `imported` joins them and writes the TOML. What is particular to an engine's flags comes
from its profile: see `kvsim.engines.flags`.
"""
