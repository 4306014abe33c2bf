"""Durations, in whole picoseconds."""

import math


def ps(seconds):
    return round(seconds * 10**12)


def copy_ps(link, size_bytes):
    return ps(size_bytes / link.bytes_per_s)


def own_work_s(costs, batch):
    seconds = 0.0
    for request, tokens in batch.items():
        if request.counts_as_decode:
            seconds += costs.decode_request_s + costs.decode_context_s * request.computed
        else:
            pairs = sum(range(request.computed, request.computed + tokens))
            seconds += costs.prefill_chunk_s + costs.prefill_token_s * tokens
            seconds += costs.prefill_context_s * request.computed + costs.prefill_pair_s * pairs
    return seconds


def step_ps(costs, drafts, ranks):
    batch = [item for rank in ranks for item in rank.batch.items()]
    if not batch:
        return 0
    decodes = sum(request.counts_as_decode for request, _ in batch)
    prefill = sum(tokens for request, tokens in batch if not request.counts_as_decode)
    weights_s = costs.weights_s[min(prefill + decodes * (1 + drafts), len(costs.weights_s) - 1)]
    shared_s = costs.shared_prefill_token_s * prefill + costs.shared_decode_request_s * decodes
    slowest_s = max(own_work_s(costs, rank.batch) + rank.tier.blocked_s for rank in ranks)
    gpu_ps = ps(costs.step_s + costs.prefill_step_s * bool(prefill) + weights_s + shared_s + slowest_s)
    launch_ps = costs.launch_s * 10**12 * bool(prefill)
    return round(math.sqrt(float(gpu_ps) * gpu_ps + launch_ps * launch_ps))
