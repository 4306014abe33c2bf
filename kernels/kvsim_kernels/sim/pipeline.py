"""When a chunk leaves the last stage of a pipeline.

A worker keeps one step in flight, so its clock follows the last stage. A chunk leaves one stage's time after the
chunk before it, but no sooner than all stages' time after it could enter the first.
"""

from kvsim_kernels.jit import Record, kernel
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.state import Core, Worker


class Pipeline(Record):
    """One worker's."""

    end_ps: int  # of its last step with prefill
    lead_ps: int  # how long before that the first stage was free for the next chunk
    recent_ps: int  # about the time of the last `stages - 1` steps, which bounds the lead


@kernel
def survey_prefills(s: Core, worker: Worker) -> tuple[int, int]:
    """Of the prompts in the planned step: the tokens left, and when the newest was sent."""
    backlog = newest_ps = 0
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        slot = s.running[rank].head
        while slot != NIL:
            request = s.requests[slot]
            if request.scheduled > 0 and not request.decoding:
                backlog += request.prompt + request.generated - request.computed
                newest_ps = max(newest_ps, s.rows[request.row].sent_ps)
            slot = request.next
    return backlog, newest_ps


@kernel
def pass_chunk(
    pipeline: Pipeline, stages: int, now_ps: int, waited_ps: int, round_ps: int, stage_ps: int, fill_ps: int
) -> int:
    """The time of a step with a round of decodes and a chunk, which has been there for `waited_ps`.

    The chunk takes `stage_ps` of each stage, and `fill_ps` more to get through an empty pipeline.
    """
    if now_ps != pipeline.end_ps:
        pipeline.lead_ps = pipeline.recent_ps = 0
    lead_ps = max(min(pipeline.lead_ps, waited_ps), 0)
    exposed_ps = max(fill_ps - lead_ps, 0)
    pipeline.recent_ps = pipeline.recent_ps * (stages - 2) // (stages - 1) + stage_ps + exposed_ps
    pipeline.lead_ps = min(lead_ps + exposed_ps, pipeline.recent_ps)
    return round_ps + stage_ps + exposed_ps
