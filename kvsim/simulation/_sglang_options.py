"""What only SGLang's scheduler and radix tree read. The defaults are those of 1.0."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SglangOptions:
    queue: Literal["fcfs", "lpm", "shortest-prefill-first"] = "fcfs"
    decoder_replay: bool = False  # bounded window replay in the model's upper half
    encoder_replay: bool = False  # window KV is never cached, and a hit runs one window again
    prefill_delayer: bool = False
    delayer_low_watermark: float = 0.0
    write_back_reclaims_copies: bool = True  # host copies of GPU-resident data go first
    state_track_interval: int = 256
    spare_page: bool = True  # evict for a chunk and one more page
