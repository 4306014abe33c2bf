"""Which blocks a request's connector touches and writes in the tiers. `loads.py` has what it reads.

Mooncake looks a prompt up from its first token, and renews all of it that is there. The OffloadingConnector goes
on from the GPU hit, and a request that loads anything leaves that head alone: it is neither renewed nor written
again. LMCache renews only its hit, and writes from the end of it. Its server takes the GPU hit for a part of that
hit. Inside the engine's process it loads before the forward pass and stores after it, while the whole batch waits.

A prefill's writes start when its step ends. What a request caches while it decodes is written when it ends, which keeps
jumps exact; no other request can hit that, so its windows and states are left out.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links
from kvsim_kernels.sim.cache import tiers
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.state import PagedState
from kvsim_kernels.sim.paths import ENDLESS, segment, segment_start
from kvsim_kernels.sim.positions import positions_in
from kvsim_kernels.sim.state import GroupKind, Rank


@kernel
def record_refusal(s: PagedState, slot: int) -> None:
    """LMCache up to 0.5.5 adds its hit to the tokens that it takes for stored at each attempt to admit a request."""
    request = s.requests[slot]
    rank = s.ranks[request.rank]
    tier_id = rank.first_tier if s.paged_rules[rank.role].store_skips_retried else NIL
    while tier_id != NIL and request.generated == 0:
        store = tiers.store_of(s, tier_id)
        blocks = store.chunk // s.groups[store.first_group].span
        if request.prompt >= store.chunk and tiers.match(s, tier_id, False, slot, 0, blocks) == blocks:
            s.paged_requests[slot].skips_store = True
        tier_id = s.tiers[tier_id].below


@kernel
def _renew_side_groups(s: PagedState, slot: int, start: int) -> None:
    """Renew the windows and states with which the prompt can be resumed from `start` or later."""
    request = s.requests[slot]
    tier_id = s.ranks[request.rank].first_tier
    store = tiers.store_of(s, tier_id)
    for group_id in range(1, store.groups + (store.groups > 1)):
        group = s.groups[store.first_group + group_id % store.groups]
        numbered = group if group.kind == GroupKind.WINDOW else s.points
        first = start - (group.window if group.kind == GroupKind.WINDOW else 1)
        for index in range(request.depth - 1 if group.cached else 0):
            low, part = max(first, segment_start(s, slot, index)), segment(s, slot, index)
            low, high = positions_in(numbered, low), positions_in(numbered, part.end)
            tiers.touch(s, tier_id, group_id, part.key, low, high)


@kernel
def renew(s: PagedState, slot: int) -> None:
    request, paged = s.requests[slot], s.paged_requests[slot]
    rank = s.ranks[request.rank]
    continues = s.paged_rules[rank.role].store_continues_hit
    if continues:
        _renew_side_groups(s, slot, paged.hit_end)
    tiers.touch_path(s, rank.first_tier, slot, paged.store_from, request.prompt)
    if not continues:
        _renew_side_groups(s, slot, 0)


@kernel
def _renew_hit(s: PagedState, slot: int, local: int) -> None:
    """Mirrors LMCache's `LookupModule.lookup`: the GPU hit that it takes on trust comes first."""
    rank, found_to = s.ranks[s.requests[slot].rank], s.paged_requests[slot].found_to
    trusted = local * s.paged_rules[rank.role].store_trusts_gpu_hit
    tiers.touch_path(s, rank.first_tier, slot, 0, trusted)
    near_to, below_id = s.paged_requests[slot].near_to, s.tiers[rank.first_tier].below
    if below_id != NIL and tiers.store_of(s, below_id).appends_head_first:  # each level renews its own part
        tiers.touch_path(s, rank.first_tier, slot, 0, near_to)
        tiers.touch_path(s, below_id, slot, near_to, found_to)
    else:
        tiers.touch_path(s, rank.first_tier, slot, trusted, found_to)
    _renew_side_groups(s, slot, 0 if trusted > 0 else found_to)


@kernel
def open_request(s: PagedState, slot: int, local: int, total: int) -> None:
    """A request is admitted with a hit of `total` tokens, `local` of them on the GPU."""
    paged, rules = s.paged_requests[slot], s.paged_rules[s.ranks[s.requests[slot].rank].role]
    skips_head = rules.store_continues_hit and total > local
    paged.hit_end, paged.store_from = total, local * skips_head
    paged.store_written = max(
        paged.found_to * (rules.store_renews_hit_only or skips_head), total * skips_head
    )
    if paged.skips_store:
        paged.store_written = ENDLESS
    paged.skips_store, paged.store_offered = False, 0
    if rules.store_renews_hit_only:
        _renew_hit(s, slot, local)
    elif rules.store_renews_at_admission:
        renew(s, slot)


@kernel
def _write_offered(s: PagedState, slot: int) -> None:
    paged = s.paged_requests[slot]
    if paged.store_offered > paged.store_written:
        tier_id = s.ranks[s.requests[slot].rank].first_tier
        before_bytes = s.tiers[tier_id].written_bytes
        tiers.write_path(s, tier_id, slot, paged.store_written, paged.store_offered)
        paged.store_written = paged.store_offered
        paged.is_writing |= s.tiers[tier_id].written_bytes > before_bytes


@kernel
def write_attention(s: PagedState, slot: int, tokens: int) -> None:
    """Write the attention blocks that are full at `tokens`, from where the request left off."""
    request, paged = s.requests[slot], s.paged_requests[slot]
    rank = s.ranks[request.rank]
    if rank.first_tier == NIL:
        return
    if not s.paged_rules[rank.role].stores_output:
        tokens = min(tokens, request.prompt - s.roles[rank.role].lookahead)
    paged.store_offered = max(paged.store_offered, tokens)
    if not request.decoding:
        _write_offered(s, slot)


@kernel
def write_side_blocks(s: PagedState, slot: int, namespace: int, key: int, start: int, end: int) -> None:
    """Write newly cached blocks of a GPU namespace other than that of whole attention blocks."""
    request, paged = s.requests[slot], s.paged_requests[slot]
    rank = s.ranks[request.rank]
    writes = rank.first_tier != NIL and paged.store_written < ENDLESS and not request.decoding
    if writes and (key >= 0 or s.paged_rules[rank.role].stores_output):
        before_bytes = s.tiers[rank.first_tier].written_bytes
        tiers.write(
            s, rank.first_tier, namespace - s.paged_schedulers[request.rank].gpu_namespace, key, start, end
        )
        paged.is_writing |= s.tiers[rank.first_tier].written_bytes > before_bytes


@kernel
def plan_writes(s: PagedState, rank: Rank) -> None:
    """Make the planned step wait for its writes, if the connector does. With no prefill they start now."""
    tier = s.tiers[rank.first_tier]
    if rank.prefill_tokens == 0:
        tiers.send_writes(s, rank.first_tier, s.run.now_ps)
    elif s.paged_rules[rank.role].store_copies_in_step and not tier.is_disk:
        links.send_blocking(s, s.routes[tier.write_route], rank)


@kernel
def note_writes(s: PagedState, slot: int) -> None:
    """The rank has just started its writes, which may include this request's."""
    paged = s.paged_requests[slot]
    if paged.is_writing:
        tier = s.tiers[s.ranks[s.requests[slot].rank].first_tier]
        paged.is_writing, paged.written_ps = False, s.routes[tier.write_route].end_ps


@kernel
def close_request(s: PagedState, slot: int) -> None:
    """A request has sampled its last token."""
    rank = s.ranks[s.requests[slot].rank]
    _write_offered(s, slot)
    tiers.send_writes(s, rank.first_tier, s.run.now_ps)
    note_writes(s, slot)
    if s.paged_rules[rank.role].store_renews_at_finish:
        renew(s, slot)
