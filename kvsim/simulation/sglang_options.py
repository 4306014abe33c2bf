"""What only SGLang's scheduler and radix tree read. The defaults are those of 1.0."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SglangOptions:
    queue: Literal["fcfs", "lpm", "shortest-prefill-first"] = "fcfs"
    decoder_replay: bool = False  # bounded window replay in the model's upper half
    encoder_replay: bool = False  # window KV is never cached, and a hit runs one window again
    lookahead_tokens: int = 0  # EAGLE and MTP key the tree by token pairs, so a page's key covers one more
    prefill_delayer: bool = False
    delayer_low_watermark: float = 0.0
    state_track_interval: int = 256
    request_states: int = 3  # the live one, and two that take turns at holding its latest checkpoint
    spare_page: bool = True  # evict for a chunk and one more page
    decode_spare_page: bool = True  # before each decode step, evict until each request has a page free
    write_back_reclaims_copies: bool = True  # host copies of GPU-resident data go first
    frees_window_in_prefill: bool = True  # False: a chunk leaves all its window KV in the tree
    keeps_window_at_forks: bool = True  # a hit that lacked its window leaves one there
    inserts_past_fork: bool = True  # a last chunk that holds the fork leaves a window at its own end too
    keeps_state_every_chunk: bool = False  # False: at forks and request ends, and one on a path
    refreshes_waiting: bool = True  # queued requests keep their prefixes fresh under any queue policy
    looks_up_when_spent: bool = False  # the queue's head is refreshed in a pass that a chunk fills
    reserves_whole_output: bool = True  # False: admission counts at most 4,096 tokens of output
