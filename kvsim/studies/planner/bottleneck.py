"""What a run that misses its targets is short of."""

from statistics import fmean

from kvsim.studies.advice import BUSY, bottleneck_link, link_text, loses_staged
from kvsim.studies.evaluate import PointResult
from kvsim.studies.planner.estimate import prefill_s
from kvsim.studies.planner.objective import Targets

BOTTLENECKS = {
    "pool": "room for KV in the GPU pool",
    "tier": "room for KV in the offload tiers",
    "router": "routing that finds the cached context",
    "link": "link bandwidth",
    "front end": "the front end's time to tokenize prompts",
    "prefill": "GPU time for prefill",
    "decode": "GPU time or slots for decode",
}

_MUCH_OF_PREFILL = 0.25


def bottleneck_text(result: PointResult, targets: Targets) -> str:
    """Its entry of `BOTTLENECKS`, and for a link, which one."""
    name, metrics = bottleneck(result, targets), result.metrics
    if name != "link":
        return BOTTLENECKS[name]
    return f"{BOTTLENECKS[name]} ({link_text(metrics)})"


def bottleneck(result: PointResult, targets: Targets) -> str:
    """One of `BOTTLENECKS`. Causes come before their effects: lost context also shows as slow prefill."""
    metrics, deployment = result.metrics, result.point.deployed.deployment
    if not metrics["valid"]:
        return "pool" if metrics["rejected"] else "prefill"
    if bottleneck_link(metrics):
        return "link"
    if loses_staged(result):
        return "tier"
    lost, astray = (
        metrics["evicted_miss_tokens"] + metrics["checkpoint_miss_tokens"],
        metrics["other_rank_miss_tokens"],
    )
    if max(lost, astray) >= _MUCH_OF_PREFILL * max(metrics["computed_tokens"], 1):
        return "router" if astray > lost else "tier" if metrics["host_bytes"] or deployment.tiers else "pool"
    role, requests_per_s = deployment.serving, metrics["requests_per_s"] or 0
    context, costs = metrics["mean_input_tokens"], role.costs
    new = context * (1 - metrics["prefill_avoided"])
    prefilling = requests_per_s * prefill_s(role, new, context, role.ranks_per_worker) / role.workers
    if targets.speed_shortfall(metrics) > targets.wait_shortfall(metrics):
        # Where one worker does both, each chunk of prefill holds up the replies.
        return "prefill" if prefilling > 0.5 and not deployment.decode else "decode"
    tokenizing = requests_per_s * (costs.front_end_s + costs.front_end_token_s * context)
    if tokenizing / (role.workers * role.front_end_processes) > max(BUSY, prefilling):
        return "front end"
    if prefilling > BUSY:
        return "prefill"
    decoder = deployment.roles[-1]
    decoding = requests_per_s * (metrics["mean_latency_s"] - metrics["mean_ttft_s"]) / decoder.ranks
    if decoding > BUSY * decoder.max_running:
        return "decode"
    if deployment.decode:
        return "decode" if decoding * context > BUSY * decoder.context_tokens else "prefill"
    timeline = result.runs[0].timeline
    used = [use for at_s, use in zip(timeline["time_s"], timeline["kv_usage"], strict=True) if at_s >= 0]
    return "pool" if fmean(used or [0]) > BUSY else "prefill"
