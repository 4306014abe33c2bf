"""What a load driver hands to the server, and the state that all drivers share."""

from kvsim_kernels.jit import Int32, Record, State, Table, kernel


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


class Prompt(Record):
    """A request of the trace, as the server sees it. The fields are those of `Send`."""

    leaf: Int32
    hashed_tokens: Int32
    shared_tokens: Int32
    prompt_tokens: Int32
    output_tokens: Int32
    stream: Int32


class Window(Record):
    """The measured window. Sending ends at `end_ps`, and what is unfinished at `stop_ps` does not count."""

    start_ps: int
    end_ps: int
    stop_ps: int


class Sender(State):
    send: Send
    driver_prompts: Table[Prompt]
    driver_window: Window


@kernel
def fill_send(s: Sender, source: int) -> None:
    """Describe request `source`, as a part of the only play of the only lane."""
    prompt, send = s.driver_prompts[source], s.send
    send.ticket = send.source = source
    send.lane = 0
    send.play = 1
    send.conversation = prompt.stream + 1
    send.leaf = prompt.leaf
    send.hashed_tokens = prompt.hashed_tokens
    send.shared_tokens = prompt.shared_tokens
    send.prompt_tokens = prompt.prompt_tokens
    send.output_tokens = prompt.output_tokens
    send.warmup = False
