"""What a request's connector asks of the tiers: its hit, and which blocks it touches and writes.

Mooncake and LMCache look a prompt up from its first token. The OffloadingConnector goes on from the GPU hit, and
a request that loads anything leaves that head alone: it is neither renewed nor written again. LMCache inside
the engine's process loads before the forward pass and stores after it, while the whole batch waits.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links
from kvsim_kernels.sim.cache import tiers
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paged.lookup import joint_hit
from kvsim_kernels.sim.paged.state import PagedState
from kvsim_kernels.sim.paths import ENDLESS, segment, segment_start
from kvsim_kernels.sim.state import GroupKind, Rank


@kernel
def store_hit(s: PagedState, slot: int, base: int, limit: int) -> tuple[int, int]:
    """As `joint_hit`, over all tiers, for a request whose GPU hit ends at `base`. Sets the request's `hit_tier`."""
    rank = s.ranks[s.requests[slot].rank]
    rules, tier_id = s.paged_rules[rank.role], rank.first_tier
    longest = longest_attention = 0
    while tier_id != NIL:
        store = tiers.store_of(s, tier_id)
        alignment = rules.alignment if store.chunk <= rules.scheduler_block else store.chunk
        start = base - base % store.chunk if rules.store_continues_hit else 0
        hit, attention = joint_hit(s, rank.role, store.first_namespace, slot, start, limit, alignment)
        if hit > longest:
            longest, s.paged_requests[slot].hit_tier = hit, tier_id
        longest_attention = max(longest_attention, attention)
        tier_id = s.tiers[tier_id].below
    return longest, longest_attention


@kernel
def wait_for_copies(s: PagedState, rank: Rank) -> None:
    """Make the step that has been planned wait for its reads and writes."""
    tier_id = rank.first_tier
    while tier_id != NIL:
        links.block_on_batch(tiers.link_of(s, tier_id), rank)
        tier_id = s.tiers[tier_id].below


@kernel
def record_refusal(s: PagedState, slot: int) -> None:
    """LMCache up to 0.5.5 adds its hit to the tokens that it takes for stored at each attempt to admit a request."""
    request = s.requests[slot]
    rank = s.ranks[request.rank]
    tier_id = rank.first_tier if s.paged_rules[rank.role].store_skips_retried else NIL
    while tier_id != NIL and request.generated == 0:
        store = tiers.store_of(s, tier_id)
        blocks = store.chunk // s.groups[store.first_group].span
        if request.prompt >= store.chunk and tiers.match(s, tier_id, slot, 0, blocks) == blocks:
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
        span = group.span if group.kind == GroupKind.WINDOW else 1
        first = start - (group.window if group.kind == GroupKind.WINDOW else 1)
        for index in range(request.depth - 1 if group.cached else 0):
            low, part = max(first, segment_start(s, slot, index)), segment(s, slot, index)
            tiers.touch(s, tier_id, group_id, part.key, low // span, part.end // span)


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
def open_request(s: PagedState, slot: int, local: int, total: int) -> None:
    """A request is admitted with a hit of `total` tokens, `local` of them on the GPU."""
    paged, rules = s.paged_requests[slot], s.paged_rules[s.ranks[s.requests[slot].rank].role]
    skips_head = rules.store_continues_hit and total > local
    paged.hit_end, paged.store_from = total, local * skips_head
    paged.store_written = ENDLESS if paged.skips_store else total * skips_head
    paged.skips_store = False
    if rules.store_renews_at_admission:
        renew(s, slot)


@kernel
def _charge_write(s: PagedState, slot: int, group_id: int, written_bytes: int) -> None:
    """Charge the step with what a prefill has just written to the nearest tier, if its connector makes it wait."""
    request = s.requests[slot]
    rank = s.ranks[request.rank]
    if s.paged_rules[rank.role].store_copies_in_step and not request.decoding:
        group = s.groups[s.roles[rank.role].first_group + group_id]
        size_bytes = written_bytes // group.store_bytes * group.block_bytes
        links.add_to_batch(tiers.link_of(s, rank.first_tier), size_bytes)


@kernel
def write_attention(s: PagedState, slot: int, tokens: int) -> None:
    """Write the attention blocks that are full at `tokens`, from where the request left off."""
    request, paged = s.requests[slot], s.paged_requests[slot]
    rank = s.ranks[request.rank]
    if not s.paged_rules[rank.role].stores_output:
        tokens = min(tokens, request.prompt - s.roles[rank.role].lookahead)
    if rank.first_tier != NIL and tokens > paged.store_written:
        _charge_write(s, slot, 0, tiers.write_path(s, rank.first_tier, slot, paged.store_written, tokens))
        paged.store_written = tokens


@kernel
def write_side_blocks(s: PagedState, slot: int, namespace: int, key: int, start: int, end: int) -> None:
    """Write newly cached blocks of a GPU namespace other than that of whole attention blocks."""
    rank_id = s.requests[slot].rank
    rank = s.ranks[rank_id]
    writes = rank.first_tier != NIL and s.paged_requests[slot].store_written < ENDLESS
    if writes and (key >= 0 or s.paged_rules[rank.role].stores_output):
        group_id = namespace - s.paged_schedulers[rank_id].gpu_namespace
        written_bytes = tiers.write(s, rank.first_tier, group_id, key, start, end)
        _charge_write(s, slot, group_id % s.roles[rank.role].groups, written_bytes)
