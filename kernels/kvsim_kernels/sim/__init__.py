"""The simulator: one event loop over load drivers, routers, schedulers, pools and host tiers."""
