"""The chat workload: conversations whose prompts grow by each reply and each new message.

`python -m experiments.traffic_defaults` derives the defaults from Mooncake's conversation trace.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from kvsim.config.workload import Variation, parse_pause
from kvsim.util.fields import Count, Whole
from kvsim.util.units import expected, parse_number
from kvsim.workload.base import WorkloadGenerator

if TYPE_CHECKING:
    from kvsim.trace.trace import Trace

OWN_RATE = 2.29
"""The sessions that arrive in a second by the trace's own timestamps, as in the recording."""


def _parse_turns(value: object) -> float:
    if (turns := parse_number(value)) < 1:
        raise expected("a mean number of turns, 1 or more", value)
    return turns


@dataclass(frozen=True)
class ChatSettings:
    """[workload.chat]: conversations. A length is a mean, and its `_cv` the deviation over that mean."""

    turns: Annotated[float, _parse_turns] = 1.49
    """The requests of a conversation."""
    turns_cv: Variation = 2.8
    """Of the number of turns after the first. With 0, all conversations are equally long."""
    think_time: Annotated[float, parse_pause] = 241.0
    """From a reply to the next message."""
    think_time_cv: Variation = 1.55
    """Think times are log-normal, above a tenth of their mean. Lengths and turns follow a gamma distribution."""
    system_tokens: Whole = 512
    """The system prompt, with which every prompt begins."""
    system_prompts: Count = 1
    """How many different ones there are, each with an equal share of the conversations."""
    first_message_tokens: Count = 10_800
    """The first message, with any files that come with it."""
    first_message_cv: Variation = 1.3
    """Of its length."""
    message_tokens: Count = 640
    """Each later message."""
    message_cv: Variation = 2.65
    """Of its length."""
    output_tokens: Count = 343
    """A reply, which becomes a part of the next prompt."""
    output_cv: Variation = 0.5
    """Of its length."""
    sessions: Count = 8_100
    """The conversations that are drawn. A longer run plays them again, with new content."""


def _generate(settings: ChatSettings, seed: int) -> "Trace":
    import numpy as np

    from kvsim.trace.columns import offsets_of, run_heads, run_numbers
    from kvsim.trace.synthetic import synthetic_trace
    from kvsim.workload.draws import Draws, check_lengths, check_requests, prompts_of

    check_requests("workload.chat", settings.sessions * settings.turns)
    draws, sessions = Draws(seed), settings.sessions
    turns = 1 + draws.counts("turns", sessions, settings.turns - 1, settings.turns_cv)
    starts = offsets_of(turns)
    count, session, head = int(starts[-1]), run_numbers(starts), run_heads(starts)
    later = np.flatnonzero(head != np.arange(count))

    outputs = draws.lengths("output", count, settings.output_tokens, settings.output_cv)
    first = draws.lengths("first", sessions, settings.first_message_tokens, settings.first_message_cv)
    added, pauses_s = np.zeros(count, np.int64), np.zeros(count)
    added[later] = outputs[later - 1] + draws.lengths(
        "message", len(later), settings.message_tokens, settings.message_cv
    )
    pauses_s[later] = draws.pauses_s("think", len(later), settings.think_time, settings.think_time_cv)
    grown, clock_s = np.cumsum(added), np.cumsum(pauses_s)
    own = first[session] + grown - grown[head]
    check_lengths("workload.chat", own + settings.system_tokens, outputs)
    # As in a recording, conversations end within its span, so that it has no thin tail.
    span_s, since_opening_s = sessions / OWN_RATE, clock_s - clock_s[head]
    latest_s = np.maximum(span_s - since_opening_s[starts[1:] - 1], span_s / 2)
    opening_s = draws.stream("arrival").uniform(0, latest_s)

    system = draws.stream("system").permutation(sessions) % settings.system_prompts
    text = np.column_stack((system[session], settings.system_prompts + session))
    length = np.column_stack((np.full(count, settings.system_tokens), own))
    prompts = prompts_of(text, length)
    start_s = opening_s[session] - opening_s.min() + since_opening_s
    return synthetic_trace(CHAT.name, prompts, outputs, start_s=start_s, turns=turns)


def _mean_prompt_tokens(settings: ChatSettings) -> int:
    later = settings.turns - 1
    earlier_turns = (
        later * (later * (1 + settings.turns_cv**2) + 1) / 2 / settings.turns
    )  # of a random request
    grown = earlier_turns * (settings.output_tokens + settings.message_tokens)
    return round(settings.system_tokens + settings.first_message_tokens + grown)


def _unused_settings(settings: ChatSettings) -> dict[str, str]:
    unused = {} if settings.system_tokens else {"system_prompts": "system_tokens is 0"}
    if settings.turns == 1:
        of_later_turns = ("turns_cv", "think_time", "think_time_cv", "message_tokens", "message_cv")
        unused |= dict.fromkeys(of_later_turns, "turns is 1")
    return unused


CHAT: WorkloadGenerator[ChatSettings] = WorkloadGenerator(
    "chat",
    "Conversations with think times, by default like Mooncake's production trace; see [workload.chat]",
    ChatSettings,
    _generate,
    mean_prompt_tokens=_mean_prompt_tokens,
    unused_settings=_unused_settings,
    always_shown=(
        "turns",
        "think_time",
        "system_tokens",
        "first_message_tokens",
        "message_tokens",
        "output_tokens",
    ),
)
