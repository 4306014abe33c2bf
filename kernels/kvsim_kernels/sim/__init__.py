"""The simulator: one event loop over load drivers, routers, schedulers, pools, tiers and links.

Records name each other by row number: `rank_id` is a row of `ranks`, and a request's row is its `slot`. A
`group_id` counts within a role.
"""
