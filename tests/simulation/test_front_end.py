"""The front end is a queue: its processes bound the tokens a second, cached or not."""

import pytest

from kvsim.spec import StepCosts
from tests.simulation.support import deployment, fresh, line, role, serve

COSTS = StepCosts(step_s=1e-6, front_end_s=0.5, front_end_token_s=1e-3)


@pytest.mark.parametrize(
    ("workers", "processes", "admitted_s"),
    [
        (1, 1, [0.66, 0.82, 0.98, 1.14]),
        (1, 2, [0.66, 0.66, 0.82, 0.82]),
        (2, 1, [0.66, 0.66, 0.82, 0.82]),
        (2, 2, [0.66] * 4),
    ],
)
def test_prompts_wait_for_a_process_but_not_for_each_others_fixed_delay(workers, processes, admitted_s):
    system = deployment(role(100, costs=COSTS, workers=workers, front_end_processes=processes))
    rows = serve(system, [line(fresh(10), tail=0)] * 4, concurrent=True)
    assert (rows["admitted_ps"] / 1e12).tolist() == pytest.approx(admitted_s)
