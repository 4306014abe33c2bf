"""What each eviction policy costs, as a ratio to LRU's CPU time for a request in the same run.

python -m benchmarks.policies
"""

import time

import numpy as np

import kvsim
from benchmarks.cases import POLICY_POINTS, policy_job, silence_warnings

ROUNDS = 3


@kvsim.eviction_policy
def copy_of_lru(now_s, created_s, hits, start_token, end_token, hint):
    return now_s


def main() -> None:
    silence_warnings()
    choices = {"lru": {}, "copy of lru": {"eviction": copy_of_lru}, "ttl": {"ttl": 300}}
    choices |= {name: {"eviction": name} for name in ("lfu", "slru", "fifo", "priority", "optimal")}
    print(f"{'':12}{'LRU, us':>8}", *(f"{name:>12}" for name in list(choices)[1:]), "  copy equal")
    for point in POLICY_POINTS:
        jobs = {name: policy_job(point, **settings) for name, settings in choices.items()}
        rows = {name: job.replay()[0].rows for name, job in jobs.items()}
        best_s = dict.fromkeys(jobs, float("inf"))
        for _ in range(ROUNDS):  # in turns, so that a drift of the machine's speed meets all alike
            for name, job in jobs.items():
                start_s = time.process_time()
                job.replay()
                best_s[name] = min(best_s[name], (time.process_time() - start_s) / len(rows[name]))
        lru_s, *others = best_s.values()
        is_equal = np.array_equal(rows["lru"], rows["copy of lru"])
        print(
            f"{point:12}{lru_s * 1e6:8.1f}", *(f"{each / lru_s:11.2f}x" for each in others), f"  {is_equal}"
        )


if __name__ == "__main__":
    main()
