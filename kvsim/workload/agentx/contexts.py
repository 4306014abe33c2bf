"""How long each prompt of a session is, and how much of it is new.

Drafts are bent onto the published sizes, and redone until they also have the published distinct blocks.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from kvsim.workload.agentx.initial_lengths import SYSTEM_PROMPT_BLOCKS, CallDraft, MainDraft, SubagentDraft
from kvsim.workload.agentx.sample import Ints
from kvsim.workload.agentx.session_stats import SessionFacts
from kvsim.workload.agentx.sizes import fit_sizes
from kvsim.workload.agentx.structure import Cast

_ATTEMPTS = 6
# How far each part of the distinct blocks is in doubt, which decides how much of an error it takes.
_REGROWTH_DOUBT_BLOCKS_A_TURN = 20.0
_SUBAGENT_DOUBT_SHARE = 0.35


@dataclass(frozen=True)
class Contexts:
    blocks: Ints  # for each request
    founders: Ints  # the requests that start a line of blocks, ascending; later turns extend theirs
    source: Ints  # for each of those, the request whose first blocks it repeats, or -1
    shared_blocks: Ints  # and how many

    @property
    def distinct_blocks(self) -> int:
        longest = self.blocks[np.append(self.founders[1:], len(self.blocks)) - 1]
        return int((longest - self.shared_blocks).sum())


def draw_contexts(facts: SessionFacts, cast: Cast, rng: Generator) -> Contexts:
    main, subagents, calls = (
        MainDraft(facts, cast, rng),
        SubagentDraft(facts, cast, rng),
        CallDraft(facts, cast, rng),
    )
    regrowth_blocks, scale = 0.0, 1.0
    attempts = []
    for _ in range(_ATTEMPTS):
        contexts = _attempt(facts, main, subagents, calls, regrowth_blocks, scale)
        missing = facts.distinct_blocks - contexts.distinct_blocks
        # Too few can be made up afterwards, by a rewind. Too many cannot.
        attempts.append((max(0.4 * missing, -missing), contexts))
        if 0 <= missing < 0.02 * facts.distinct_blocks:
            break
        scaled_blocks = scale * (subagents.scalable_blocks + calls.scalable_blocks) + 1
        main_variance = (_REGROWTH_DOUBT_BLOCKS_A_TURN * cast.main_turns) ** 2
        main_share = main_variance / (main_variance + (_SUBAGENT_DOUBT_SHARE * scaled_blocks) ** 2)
        to_main = max(missing * main_share, -regrowth_blocks)
        regrowth_blocks += to_main
        scale *= np.clip(1 + (missing - to_main) / scaled_blocks, 0.4, 2.5)
    return min(attempts, key=lambda attempt: attempt[0])[1]


def _attempt(
    facts: SessionFacts,
    main: MainDraft,
    subagents: SubagentDraft,
    calls: CallDraft,
    regrowth_blocks: float,
    scale: float,
) -> Contexts:
    main_draft, compactions = main.draft(regrowth_blocks)
    turn_draft = np.concatenate([main_draft, subagents.draft(scale)])
    call_draft, call_source = calls.draft(scale, turn_draft)
    draft = np.concatenate([turn_draft, call_draft])
    is_fitted = np.concatenate([np.ones(len(turn_draft), bool), calls.is_large])
    blocks = draft.astype(np.int64)
    blocks[is_fitted] = fit_sizes(facts, draft[is_fitted], facts.input_blocks - blocks[~is_fitted].sum())

    founders = np.concatenate(
        [[0], compactions, subagents.first_turn, np.arange(len(turn_draft), len(draft))]
    )
    source = np.concatenate([[-1], compactions - 1, subagents.source, call_source])
    own_blocks = np.concatenate(
        [np.zeros(1 + len(compactions), np.int64), subagents.task_blocks, np.ones_like(call_source)]
    )
    shared = np.where(source < 0, 0, np.maximum(np.minimum(blocks[founders], blocks[source]) - own_blocks, 0))
    # Each compaction keeps a block more than the last, so that replay mends it to the turn that it follows.
    kept_blocks = min(SYSTEM_PROMPT_BLOCKS, int(0.6 * blocks[: len(main_draft)].min()))
    shared[1 : 1 + len(compactions)] = kept_blocks + np.arange(len(compactions))
    return Contexts(blocks, founders, source, shared)
