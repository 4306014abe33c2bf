"""What a load driver hands to the server."""

from kvsim_kernels._jit import Record


class Send(Record):
    ticket: int  # the driver's own handle, given back on completion
    source: int  # the request's index in the trace
    lane: int  # from 0; a lane plays one tree at a time
    play: int  # from 1. Blocks are shared only within a play, apart from the first `shared_tokens`
    conversation: int  # the routing key, from 1: new for each stream of each play
    leaf: int
    hashed_tokens: int
    shared_tokens: int
    prompt_tokens: int  # at least 1
    output_tokens: int  # at least 1
    warmup: bool
