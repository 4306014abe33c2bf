"""Policies fragment extents, so each has a ceiling on its work for a request, about a fifth above the count."""

from dataclasses import replace

import pytest

from benchmarks.cases import policy_job
from tests.simulation.test_work_counts import COSTS, work

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

POINTS = ("host pool", "store", "radix tree")
# Extent operations at each of the points.
CEILINGS = {
    ("eviction", "lfu"): (170, 110, 175),
    ("eviction", "slru"): (137, 94, 160),
    ("eviction", "arc"): (200, 142, None),
    ("eviction", "fifo"): (715, 324, 51),
    ("eviction", "priority"): (138, 90, 55),
    ("eviction", "optimal"): (320, 269, 143),
    ("ttl", 300): (200, 112, 80),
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
