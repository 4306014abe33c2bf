"""A request, and the names of its prefixes."""

import math
from dataclasses import dataclass, field


@dataclass(eq=False)
class Request:
    prompt: int
    output: int
    hash_ids: list  # each names the whole prefix up to the end of its block
    trace_block: int
    sent_ps: int = 0
    conversation: int = 0
    prefill_phase: "Request | None" = None  # P/D: on the decode phase, until the transfer has ended
    decode_phase: "Request | None" = None  # and on the prefill phase
    rank: object = None
    segment_ends: tuple = ()  # where the trace's chains cut its hashed tokens

    own_tokens: object = field(default_factory=object)  # stands for the unhashed tail and the output
    length: int = 0  # the prompt and the output so far
    computed: int = 0
    in_flight: int = 0  # asynchronous scheduling: the last chunk, whose end the scheduler has not seen
    fork: int = 0  # how far attention matched, if the other groups could not resume there
    gpu_hit: int = 0  # at its latest lookup
    tables: list = field(default_factory=list)  # one for each cache group
    kept_for_host: list = field(default_factory=list)  # 0.27 pins mid-block states for its connector
    is_admitted: bool = False
    prefilling: bool = False
    decoding: bool = False  # it has sampled a token since its latest admission
    counts_as_decode: bool = False  # in the step under way
    carry: float = 0.0
    loading: bool = False
    load_bytes: int = 0
    deferred_ps: int = 0  # it waits in the queue until then, for a disk or a latency
    written_ps: int = 0  # when its latest write to a store ends
    ready_ps: float = math.inf  # when the load ends
    loaded: bool = False  # the load has ended, but its blocks have no keys yet

    hits: tuple | None = None  # GPU and host tokens at the first admission
    first_token_ps: int | None = None
    finish_ps: int | None = None
    preemptions: int = 0

    def __post_init__(self):
        self.length = self.prompt

    def prefix(self, tokens):
        """A value that two requests share exactly if their first `tokens` tokens are the same."""
        block = (tokens - 1) // self.trace_block
        hashed = tokens <= self.prompt and block < len(self.hash_ids)
        return self.hash_ids[block] if hashed else self.own_tokens

    @property
    def prefill_end(self):
        """After a preemption the output is prefilled too, apart from its last token."""
        return max(self.prompt, self.length - 1)
