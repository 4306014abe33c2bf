"""The processes that parse, tokenize and hash prompts: one queue before the router, served in order."""

from kvsim_kernels._jit import Ints, kernel
from kvsim_kernels._sim.step_time import Timing


class FrontEnd(Timing):
    front_end_free_ps: Ints  # for each process


@kernel
def pass_front_end(s: FrontEnd, prompt_tokens: int) -> int:
    """Queue a prompt, and return when the router sees it. The fixed delay occupies no process."""
    first = 0
    for at in range(1, len(s.front_end_free_ps)):
        if s.front_end_free_ps[at] < s.front_end_free_ps[first]:
            first = at
    start_ps = max(s.front_end_free_ps[first], s.run.now_ps)
    s.front_end_free_ps[first] = start_ps + round(s.costs[0].front_end_token * prompt_tokens)
    return s.front_end_free_ps[first] + round(s.costs[0].front_end)
