"""What both schedulers cache with: extents, pools and the tiers under them."""
