"""What a request's connector asks of a write-through store: its hit, and which keys it renews and writes.

Mooncake and LMCache look a prompt up from its first token. The OffloadingConnector goes on from the GPU hit, and
a request that loads anything leaves that head alone: it is neither renewed nor written again. LMCache inside
the engine's process loads before the forward pass and stores after it, while the whole batch waits.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.tiers import cached_run, store_refresh, store_touch_path
from kvsim_kernels.sim.paged.lookup import joint_hit
from kvsim_kernels.sim.paged.state import VllmState
from kvsim_kernels.sim.paths import ENDLESS, segment, segment_start
from kvsim_kernels.sim.state import NIL, GroupKind


@kernel
def store_hit(s: VllmState, slot: int, base: int, limit: int) -> tuple[int, int]:
    """As `joint_hit`, for a request whose GPU hit ends at `base`."""
    rank = s.ranks[s.requests[slot].rank]
    store, rules = s.stores[rank.store], s.rules[rank.role]
    alignment = rules.alignment if store.chunk <= rules.scheduler_block else store.chunk
    start = base - base % store.chunk if rules.store_continues_hit else 0
    return joint_hit(s, rank.role, store.first_shelf, slot, start, limit, alignment)


@kernel
def load_in_step(s: VllmState, rank_at: int, size_bytes: int) -> None:
    rank = s.ranks[rank_at]
    s.vllm_engines[rank_at].blocking_bytes += size_bytes
    rank.blocked_ps += s.stores[rank.store].load_latency_ps
    s.run.store_read_bytes += size_bytes * s.roles[rank.role].gpus_per_rank


@kernel
def note_refusal(s: VllmState, slot: int) -> None:
    """LMCache up to 0.5.5 adds its hit to the tokens that it takes for stored at each attempt to admit a request."""
    rank = s.ranks[s.requests[slot].rank]
    if rank.store != NIL and s.rules[rank.role].lmcache_skips_retried and s.requests[slot].generated == 0:
        store = s.stores[rank.store]
        span = s.groups[store.first_group].span
        blocks = store.chunk // span
        if s.requests[slot].prompt >= store.chunk:
            s.paged[slot].skips_store |= cached_run(s, store.first_shelf, span, slot, 0, blocks) == blocks


@kernel
def _renew_side_groups(s: VllmState, slot: int, start: int) -> None:
    """Renew the windows and states with which the prompt can be resumed from `start` or later."""
    request = s.requests[slot]
    store = s.stores[s.ranks[request.rank].store]
    for at in range(1, store.groups + (store.groups > 1)):
        group = s.groups[store.first_group + at % store.groups]
        span = group.span if group.kind == GroupKind.WINDOW else 1
        first = start - (group.window if group.kind == GroupKind.WINDOW else 1)
        for index in range(request.depth - 1 if group.cached else 0):
            low, part = max(first, segment_start(s, slot, index)), segment(s, slot, index)
            store_refresh(s, store, store.first_shelf + at, part.key, low // span, part.end // span)


@kernel
def renew(s: VllmState, slot: int) -> None:
    request, paged = s.requests[slot], s.paged[slot]
    rank = s.ranks[request.rank]
    continues = s.rules[rank.role].store_continues_hit
    if continues:
        _renew_side_groups(s, slot, paged.hit_end)
    store_touch_path(s, s.stores[rank.store], slot, paged.store_from, request.prompt, False)
    if not continues:
        _renew_side_groups(s, slot, 0)


@kernel
def open_request(s: VllmState, slot: int, local: int, total: int) -> None:
    """A request is admitted with a hit of `total` tokens, `local` of them on the GPU."""
    paged, rules = s.paged[slot], s.rules[s.ranks[s.requests[slot].rank].role]
    skips_head = rules.store_continues_hit and total > local
    paged.hit_end, paged.store_from = total, local * skips_head
    paged.store_written = ENDLESS if paged.skips_store else total * skips_head
    paged.skips_store = False
    if rules.store_renews_at_admission:
        renew(s, slot)
