"""Simulated time is int64 picoseconds, so a jump over many steps equals their sum exactly."""

PS_PER_S = 10**12
NEVER = 2**63 - 1
HORIZON_PS = 100 * 86_400 * PS_PER_S  # leaves six days of room below NEVER
