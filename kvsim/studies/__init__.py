"""Questions that take many runs: sweeps, plans, curves and checks."""
