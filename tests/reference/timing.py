"""Durations, in whole picoseconds."""

import math


def ps(seconds):
    return round(seconds * 10**12)


def copy_ps(link, size_bytes):
    return ps(size_bytes / link.bytes_per_s)


def micro_batch(costs, batch):
    return math.ceil(sum(request.counts_as_decode for request in batch) / costs.stages)


def own_work_s(costs, batch):
    contexts = [request.computed for request in batch if request.counts_as_decode]
    decodes = micro_batch(costs, batch)
    context_ps = ps(costs.decode_context_s) * sum(contexts) * decodes // max(len(contexts), 1)
    seconds = costs.decode_request_s * decodes + context_ps / 10**12
    for request, tokens in batch.items():
        if not request.counts_as_decode:
            pairs = sum(range(request.computed, request.computed + tokens))
            seconds += costs.prefill_chunk_s + costs.prefill_token_s * tokens
            seconds += costs.prefill_context_s * request.computed + costs.prefill_pair_s * pairs
    return seconds


def batch_ps(costs, drafts, batches, blocked_s):
    """Of one micro-batch through all stages. `batches` and `blocked_s` have an item for each rank."""
    decodes = sum(micro_batch(costs, batch) for batch in batches)
    prefill = sum(
        tokens for batch in batches for request, tokens in batch.items() if not request.counts_as_decode
    )
    if not decodes + prefill:
        return 0
    weights_s = costs.weights_s[min(prefill + decodes * (1 + drafts), len(costs.weights_s) - 1)]
    shared_s = costs.shared_prefill_token_s * prefill + costs.shared_decode_request_s * decodes
    slowest_s = max(
        own_work_s(costs, batch) + blocked for batch, blocked in zip(batches, blocked_s, strict=True)
    )
    gpu_ps = ps(costs.step_s + costs.prefill_step_s * bool(prefill) + weights_s + shared_s + slowest_s)
    launch_ps = costs.launch_s * 10**12 * bool(prefill)
    return round(math.sqrt(float(gpu_ps) * gpu_ps + launch_ps * launch_ps))


class StepClock:
    """One worker's. In a pipeline it remembers how far the first stage is ahead of the last."""

    def __init__(self, costs, drafts):
        self.costs, self.drafts = costs, drafts
        self.end_ps = self.lead_ps = self.recent_ps = 0

    def step_ps(self, now_ps, ranks):
        costs, stages = self.costs, self.costs.stages
        batches, blocked_s = [rank.batch for rank in ranks], [rank.tier.blocked_s for rank in ranks]
        whole_ps = batch_ps(costs, self.drafts, batches, blocked_s)
        prefills = {r: tokens for batch in batches for r, tokens in batch.items() if not r.counts_as_decode}
        if stages == 1 or not prefills:
            return whole_ps
        decodes = [{r: tokens for r, tokens in batch.items() if r not in prefills} for batch in batches]
        round_ps = batch_ps(costs, self.drafts, decodes, blocked_s) or ps(max(blocked_s))
        stage_ps = (whole_ps - round_ps) // stages
        fill_ps, tokens = (stages - 1) * stage_ps, sum(prefills.values())
        backlog = sum(request.length - request.computed for request in prefills)
        cap = max(costs.micro_batch_tokens * len(ranks), math.ceil(backlog / stages))
        if costs.micro_batch_tokens and cap < tokens:
            part_ps = ps(costs.step_s + costs.prefill_step_s + costs.weights_at(cap))
            stage_ps += 0 if any(decodes) else (math.ceil(tokens / cap) - 1) * part_ps // stages
            fill_ps = (stages - 1) * stage_ps // tokens * cap
        if now_ps != self.end_ps:
            self.lead_ps = self.recent_ps = 0
        arrived_ps = max(request.sent_ps for request in prefills) + ps(costs.front_end_s)
        entered_ps = max(now_ps - self.lead_ps, min(arrived_ps, now_ps))
        left_ps = max(now_ps, entered_ps + fill_ps) + stage_ps
        self.recent_ps = self.recent_ps * (stages - 2) // (stages - 1) + left_ps - now_ps
        self.lead_ps = min(left_ps - entered_ps - stage_ps, self.recent_ps)
        self.end_ps = left_ps + round_ps
        return self.end_ps - now_ps
