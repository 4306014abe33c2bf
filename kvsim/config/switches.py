"""[switches]: the rules that differ between versions of an engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Switches:
    """The behaviours that differ between an engine's versions."""

    # vLLM
    drop_last_block: bool | None = None
    """Drafting takes the last block off each hit (`disable_eagle_block_drop` turns it off)."""
    checkpoints_before_drop: bool | None = None
    """Retention keeps the window or state on which a hit ends after that loss."""
    key_covers_next_token: bool | None = None
    """Under MTP and EAGLE a block's key covers the token after it."""
    dcp_sub_block_hits: bool | None = None
    """With recurrent layers, hits can end inside a DCP block."""
    dcp_implies_match_unit: bool | None = None
    """And do so with no `match_unit`, on multiples of `block_size`."""
    mid_chunk_checkpoint: bool | None = None
    """A KDA kernel leaves a state inside a chunk."""
    threshold_spares_lone_request: bool | None = None
    """`long_prefill_threshold` spares a request that is alone."""
    interval_needs_dp: bool | None = None
    """`prefill_interval` acts only with `dp` > 1."""
    keeps_aligned_end: bool | None = None
    """An aligned prompt's end, and decode's last state, are kept."""
    retires_old_states: bool | None = None
    """A conversation's superseded states are evicted early."""
    host_refresh_on_hit: bool | None = None
    """A GPU hit refreshes the host's copy."""
    host_evicts_tail_first: bool | None = None
    """A prefix leaves the host from its tail."""
    host_stores_last_step: bool | None = None
    """The blocks of a request's last step are stored."""
    host_continues_attention_hit: bool | None = None
    """The host may supply just the state for attention KV on the GPU."""
    lazy_scans_from_front: bool | None = None
    """The lazy tier scans from the front of the free queue, not from a cursor."""
    lmcache_skips_retried: bool | None = None
    """LMCache's server up to 0.5.5, taken to go with the vLLM of its time: a request that hit it and was refused
    blocks stores nothing, and a lookup starts at the first token and not at the GPU hit's end."""
    mooncake_selective_lease: bool | None = None
    """A lookup in Mooncake leases only its hit, so the states and windows of earlier turns can be evicted
    (`VLLM_MOONCAKE_STORE_SELECTIVE_LEASE`)."""

    # SGLang
    write_back_reclaims_copies: bool | None = None
    """Host copies of KV that is on the GPU go first."""
    spare_page: bool | None = None
    """Prefill evicts for its chunk and one more page."""
    decode_spare_page: bool | None = None
    """Decode evicts until each request has a page free."""
    frees_window_in_prefill: bool | None = None
    """Prefill frees the slots behind the window (`SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS`)."""
    keeps_window_at_forks: bool | None = None
    """A hit that lacked its window leaves one there."""
    inserts_past_fork: bool | None = None
    """A last chunk that holds a fork also leaves a window at its own end."""
    keeps_state_every_chunk: bool | None = None
    """Each chunk leaves a state, not just forks and request ends."""
    refreshes_waiting: bool | None = None
    """Queued requests keep their prefixes fresh."""
    looks_up_when_spent: bool | None = None
    """The queue's head keeps its prefix fresh while another prompt fills the steps."""
    reserves_whole_output: bool | None = None
    """Admission counts all of the output, not at most 4,096 tokens."""
    index_keys_in_every_layer: bool | None = None
    """Layers that share an indexer get room for keys all the same."""
