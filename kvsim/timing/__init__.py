"""How long a step takes: a roofline for each operation, and its calibration."""
