"""What only vLLM's scheduler and block pool read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VllmOptions:
    """The defaults are those of 0.35."""

    pool_blocks: int
    long_prefill_threshold: int = 0
    match_unit: int = 0  # tokens; 0: hits end on whole blocks only
    retention_interval: int | None = 0  # None: keep every window block and state
    replay_tokens: int = 0  # bounded window replay: tokens before the end of a hit that are run again
    drop_last_block: bool = False  # drafting takes one block, or match unit, off each hit
    checkpoints_before_drop: bool = True  # and retention keeps the checkpoint that such a hit ends on
    lookahead_tokens: int = 0  # drafting: a block's key also covers this many tokens after it
    mid_chunk_checkpoint: bool = False  # the state kernel can leave a checkpoint inside a chunk
    async_scheduling: bool = False  # window blocks are released one step later, which doubles the scratch
    threshold_spares_lone_request: bool = True
    interval_needs_dp: bool = False
    keeps_aligned_end: bool = True  # retention 0 also keeps an aligned prompt's end, and decode's last state
    retires_old_states: bool = True
    host_refresh_on_hit: bool = True
    host_evicts_tail_first: bool = True
    host_stores_last_step: bool = True
    host_continues_attention_hit: bool = False  # with states: the host may supply just the state (0.27)
    lazy_scans_from_front: bool = True
    # A store's connector. The defaults are Mooncake's.
    store_continues_hit: bool = False  # its lookup goes on from the GPU hit, and not from the first token
    store_renews_at_admission: bool = True
    store_renews_at_finish: bool = False
    store_copies_in_step: bool = (
        False  # the batch waits for loads and for a prefill's stores; no state groups
    )
    lmcache_skips_retried: bool = False  # a request that hit the store and was refused blocks writes nothing
