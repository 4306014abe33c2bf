"""Shows that `make test-bounds` can fail: there, an index outside a table of the simulator is an error."""

import numpy as np
import pytest

import kvsim
from kvsim.simulation import simulate
from kvsim_kernels.jit import Table
from kvsim_kernels.jit.functions import is_set

pytestmark = pytest.mark.skipif(not is_set("NUMBA_BOUNDSCHECK"), reason="runs in `make test-bounds`")


def without_workers(s):
    s.workers = Table.of(type(s.workers[0]), [])


def with_short_row_terms(s):
    s.row_terms = np.zeros(1)


@pytest.mark.parametrize(
    ("spoil", "message"), [(without_workers, "outside its table"), (with_short_row_terms, "out of bounds")]
)
def test_an_index_out_of_range_stops_the_simulator(monkeypatch, spoil, message):
    initial_state = simulate.initial_state

    def spoilt(*arguments):
        spoil(s := initial_state(*arguments))
        return s

    monkeypatch.setattr(simulate, "initial_state", spoilt)
    with pytest.raises(IndexError, match=message):
        kvsim.run("minimax-m2.5-h100", concurrency=2, settings={"workload.trace": "fixed"}, ensemble=0)
