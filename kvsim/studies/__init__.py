"""Answers the questions that take many runs, as plain records: sweeps, plans, checks and curves.

`grid` lists the points that are asked for, `workloads` loads their traces, and `evaluate` turns each into metrics, on
the threads or the cluster of `execute`. `sweep` sets them side by side, with `gains` and `verdict`; `saved` stores
a sweep, and `check` runs it again and finds its `drift`. `planner` searches. `curve` needs no simulation.
"""
