"""Sets predictions against measurements, and fits step times to them. It returns plain records.

`points` reads the measurements. `row_scenario` builds a point's scenario from its settings alone, with `inferencex`
for what is true only of that source, and `predict` simulates it. `compare` makes the table that `scores` sums up
and `audit` annotates. `calibration` fits a user's systems, from `observations`, with `fit` and `sensitivity`.
"""
