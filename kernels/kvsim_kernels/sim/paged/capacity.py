"""Admission that looks further than one prompt: to the end of every output, and to the prefills under way."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.state import PagedState, block_table
from kvsim_kernels.sim.paths import ENDLESS, common_prefix
from kvsim_kernels.sim.requests import num_tokens
from kvsim_kernels.sim.state import GroupKind


@kernel
def _blocks_to_completion(s: PagedState, slot: int) -> int:
    """The most blocks that a request can yet add to those that it holds.

    Mirrors `KVCacheManager::getRemainingBlocksToCompletion`.
    """
    request = s.requests[slot]
    role_id = s.ranks[request.rank].role
    role = s.roles[role_id]
    output = max(request.output, s.paged_rules[role_id].reserved_output)
    tokens = min(request.prompt + output, s.run.max_context) + 2 * role.drafts
    blocks = 0
    for group_id in range(role.groups):
        group, rules = s.groups[role.first_group + group_id], s.group_rules[role.first_group + group_id]
        table = block_table(s, slot, group_id)
        blocks += table.copy_on_write
        if group.kind == GroupKind.STATE:
            # The next state is written while the last is still held.
            blocks += max(0, 1 + group.cached - table.count)
            blocks += 0 if table.has_draft_states else rules.draft_states
        else:
            most = min(ceil_div(tokens, group.span) - table.first, rules.admission_cap)
            if group.kind == GroupKind.WINDOW and request.decoding:
                most = min(most, ceil_div(group.window + 2 * role.drafts, group.span) + 1)
            blocks += max(0, most - (table.allocated - table.first)) * group.copies
    return blocks


@kernel
def promised_blocks(s: PagedState, slot: int) -> int:
    """What a new request and all that hold blocks need until they end. Mirrors `GuaranteedNoEvictScheduler`.

    A request that is alone needs no promise: the engine cuts its output limit down to the pool.
    """
    rank, blocks = s.requests[slot].rank, 0
    if s.running[rank].count + s.waiting_for_kv[rank].count == 0:
        return 0
    for queue in range(2):
        other = s.waiting_for_kv[rank].head if queue == 0 else s.running[rank].head
        while other != NIL:
            blocks += _blocks_to_completion(s, other)
            other = s.requests[other].next
    return blocks + _blocks_to_completion(s, slot)


@kernel
def steps_to_hold(s: PagedState, rank_id: int) -> int:
    """For how many more steps the waiting prompts are held back, once the running requests are planned.

    Mirrors `PyExecutor._waiting_requests`.
    """
    rank, scheduler = s.ranks[rank_id], s.paged_schedulers[rank_id]
    role, rules = s.roles[rank.role], s.paged_rules[rank.role]
    tokens, slot = rank.decodes * (1 + role.drafts), s.waiting[rank_id].head
    holds = slot != NIL and rank.decodes > 0 and rank.prefill_tokens == 0
    while slot != NIL and tokens < rules.batch_wait_tokens:
        tokens += num_tokens(s.requests[slot])
        slot = s.requests[slot].next
    if not holds or tokens >= rules.batch_wait_tokens or s.running[rank_id].count >= role.max_running:
        scheduler.held_until = 0
    elif scheduler.held_until == 0:
        scheduler.held_until = s.workers[rank.worker].step + rules.batch_wait_steps
    return max(0, scheduler.held_until - s.workers[rank.worker].step)


@kernel
def pending_from(s: PagedState, slot: int) -> int:
    """Where the first block starts that a prompt shares with an unfinished prefill, which computes it; or ENDLESS.

    Mirrors `beneficialToSkip`.
    """
    request = s.requests[slot]
    unit = s.paged_rules[s.ranks[request.rank].role].alignment
    position, other = ENDLESS, s.running[request.rank].head
    while other != NIL:
        if not s.requests[other].decoding:
            first = s.paged_requests[other].first_computed
            if min(common_prefix(s, slot, other), request.prompt - 1) >= first + unit:
                position = min(position, first)
        other = s.requests[other].next
    return position
