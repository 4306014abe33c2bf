"""The processes that parse, tokenize and hash prompts: for each role one queue, served in order."""

from kvsim_kernels.jit import Ints, kernel
from kvsim_kernels.sim.step_time import Timing


class FrontEnd(Timing):
    front_end_free_ps: Ints  # for each process


@kernel
def pass_front_end(s: FrontEnd, role_at: int, prompt_tokens: int) -> int:
    """Queue a prompt for the process that is free first, and return when that is done with it."""
    role = s.roles[role_at]
    first = role.first_process
    for at in range(first + 1, first + role.processes):
        if s.front_end_free_ps[at] < s.front_end_free_ps[first]:
            first = at
    start_ps = max(s.front_end_free_ps[first], s.run.now_ps)
    s.front_end_free_ps[first] = start_ps + round(s.costs[role_at].front_end_token * prompt_tokens)
    return int(s.front_end_free_ps[first])
