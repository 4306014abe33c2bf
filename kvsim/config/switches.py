"""[switches]: the rules that differ between versions of an engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Switches:
    """The behaviours that differ between an engine's versions."""

    # vLLM
    drop_last_block: bool | None = None
    checkpoints_before_drop: bool | None = None
    key_covers_next_token: bool | None = None
    dcp_sub_block_hits: bool | None = None
    dcp_implies_match_unit: bool | None = None
    mid_chunk_checkpoint: bool | None = None
    threshold_spares_lone_request: bool | None = None
    interval_needs_dp: bool | None = None
    keeps_aligned_end: bool | None = None
    retires_old_states: bool | None = None
    host_refresh_on_hit: bool | None = None
    host_evicts_tail_first: bool | None = None
    host_stores_last_step: bool | None = None
    host_continues_attention_hit: bool | None = None
    lazy_scans_from_front: bool | None = None
    lmcache_skips_retried: bool | None = None
    # SGLang
    write_back_reclaims_copies: bool | None = None
    spare_page: bool | None = None
    decode_spare_page: bool | None = None
    frees_window_in_prefill: bool | None = None
    keeps_window_at_forks: bool | None = None
    inserts_past_fork: bool | None = None
    keeps_state_every_chunk: bool | None = None
    refreshes_waiting: bool | None = None
    looks_up_when_spent: bool | None = None
    reserves_whole_output: bool | None = None
    index_keys_in_every_layer: bool | None = None
