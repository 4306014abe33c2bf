"""Small WEKA sessions, written in a line or two."""

import json
import tempfile
from pathlib import Path

from hypothesis import strategies as st

from kvsim.workload.sources import load_trace

BLOCK = 64


def call(t, ids, api_time=1.0, *, out=128, model="big", filler=0):
    ids = list(ids)
    sizes = {"in": BLOCK * len(ids) + filler, "out": out}
    return {"t": t, "type": "n", "model": model, "hash_ids": ids, "api_time": api_time} | sizes


def conversation(times, api_time=1.0, first_id=0):
    """Each turn adds three blocks to the one before."""
    return [call(t, range(first_id, first_id + 3 * turn + 3), api_time) for turn, t in enumerate(times)]


def group(calls, **fields):
    return {
        "t": calls[0]["t"],
        "type": "subagent",
        "agent_id": f"a{calls[0]['t']}",
        "requests": calls,
    } | fields


def trace_of_lines(lines, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.jsonl")
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return load_trace(path, **options)


def trace_of(*sessions, **fields):
    header = {"block_size": BLOCK, "hash_id_scope": "local", "models": ["big"]} | fields
    return trace_of_lines(
        header | {"id": f"s{at}", "requests": entries} for at, entries in enumerate(sessions)
    )


@st.composite
def random_sessions(draw):
    """Forks, edits, ties, overlaps, long pauses, groups and calls without ids."""
    prompts, clock, fresh = [[]], [0.0], iter(range(10**6))

    def next_call(clock):
        base = draw(st.sampled_from(prompts[::-1]))
        kept = base[: max(0, len(base) - draw(st.sampled_from([0, 0, 0, 1, 3])))]
        prompts.append(kept + [next(fresh) for _ in range(draw(st.sampled_from([2, 0, 1, 4])))])
        clock[0] += draw(st.sampled_from([2, 0, 1, 5, 400, 4000]))
        return call(
            clock[0],
            prompts[-1],
            draw(st.sampled_from([1, 0, 2, 7])),
            out=draw(st.sampled_from([100, 0, 10, 300])),
            model=draw(st.sampled_from(["big", "big", "big", "small"])),
            filler=draw(st.sampled_from([0, 0, 5])),
        )

    entries = [next_call(clock)]
    for position in range(draw(st.integers(0, 14))):
        if draw(st.integers(0, 4)) == 4:
            own_clock = clock.copy()
            calls = [next_call(own_clock) for _ in range(draw(st.integers(1, 4)))]
            entries.append(group(calls, agent_id=f"a{position}"))
            clock[0] = calls[0]["t"]
        else:
            entries.append(next_call(clock))
    return entries
