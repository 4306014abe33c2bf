"""The search behind `kvsim plan`.

`plan` makes a `Planner` for each set-up. In `setup_search` that finds the most sessions and the least DRAM, by the
steps of `search`, within the targets of `objective`. `verdict` puts the answers in words.
"""
