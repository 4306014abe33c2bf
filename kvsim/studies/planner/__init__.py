"""The searches behind `kvsim plan`.

For a given deployment, `plan` makes a `Planner`, which in `setup_search` finds the greatest load and the least
DRAM. Where workers or the layout are `auto`, `fleet_plan` lists the `candidates`, prunes them by the arithmetic of
`estimate`, and has `fleet` find the cheapest that serves the demand, judging each by its `trials`. Both take the
steps of `search`, hold runs to the targets and prices of `objective`, and get them from a `runner`, whose idle
threads `lookahead` fills. `bottleneck` says what limits an answer, and `verdict` and `fleet_verdict` put it in words.
"""
