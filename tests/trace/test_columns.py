import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvsim.trace.columns import order_within

TIMES = st.sampled_from([0.0, -0.0, 0.5, 1e300, math.inf])


@given(st.lists(st.tuples(st.integers(0, 3), TIMES, st.sampled_from([-1, 0, 2**53 - 1, 2**53])), max_size=40))
def test_the_order_within_groups_is_that_of_a_stable_sort(rows):
    columns = (np.array([row[at] for row in rows]) for at in range(3))
    assert order_within(*columns).tolist() == sorted(range(len(rows)), key=rows.__getitem__)
