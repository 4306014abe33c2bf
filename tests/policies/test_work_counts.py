"""Policies fragment extents, so each has a ceiling on its work for a request, about a fifth above the count."""

from dataclasses import replace

import pytest

from benchmarks.cases import policy_job
from tests.simulation.test_work_counts import COSTS, work

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

POINTS = ("host pool", "store", "radix tree")
# Extent operations at each of the points.
CEILINGS = {
    ("eviction", "lfu"): (178, 112, 175),
    ("eviction", "slru"): (155, 105, 160),
    ("eviction", "arc"): (219, 142, None),
    ("eviction", "fifo"): (2760, 324, 55),
    ("eviction", "priority"): (138, 90, 55),
    ("eviction", "optimal"): (349, 291, 143),
    ("ttl", 300): (306, 113, 88),
    ("store_threshold", 2): (None, 64, None),
}
CASES = [
    (*rule, point, ceiling)
    for rule, ceilings in CEILINGS.items()
    for point, ceiling in zip(POINTS, ceilings, strict=True)
    if ceiling
]


@pytest.mark.parametrize(("key", "value", "point", "ceiling"), CASES)
def test_each_policy_stays_under_its_ceiling(key, value, point, ceiling):
    job = policy_job(point, **{key: value})
    deployment = replace(job.deployment, serving=replace(job.deployment.serving, costs=COSTS))
    events, operations = work(replace(job, deployment=deployment).replay()[0])
    assert events <= (25 if key == "store_threshold" else 17)
    assert operations <= ceiling
