"""What agents send in place of prompts that pass the model's context limit.

A context that reaches the limit is cut to a quarter of it, and grows again as recorded. So a prompt loses a
whole number of equal steps, taken from just after its preamble. What follows the cut stands for the summary and
the later turns: it matches only prompts that lost as much.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvsim.trace.chains import climb
from kvsim.trace.sessions import session_of_requests
from kvsim.trace.trace import Chains, Trace
from kvsim_kernels.jit import Ints

KEPT_SHARE = 0.25
"""Of the limit. The 198 compactions at 120k to 200k tokens in the kv-cache-tester sessions keep a median of 27%."""


class Cuts(NamedTuple):
    """For each request, in tokens that make whole blocks: it loses `length` from `start` on."""

    start: Ints
    length: Ints


def _preamble_tokens(trace: Trace) -> Ints:
    if not trace._sessions:
        return np.zeros(len(trace), np.int64)
    tokens, group = trace._sessions.preamble_tokens[session_of_requests(trace)], trace._requests.group
    tokens[group >= 0] = trace._groups.preamble_tokens[group[group >= 0]]
    return tokens


def compact(trace: Trace, limit_tokens: int, default_output_tokens: int) -> tuple[Trace, Cuts]:
    """The trace with every request inside the limit, and what each has lost."""
    requests, size = trace._requests, trace.block_size
    inputs = np.maximum(requests.input_tokens, 1)
    # A reply cannot pass the limit either, so a very long one stops early.
    outputs = np.minimum(
        output_lengths(trace, default_output_tokens), np.maximum(limit_tokens - inputs, limit_tokens // 2)
    )
    excess = np.maximum(inputs + outputs - limit_tokens, 0)
    step = max(int(limit_tokens * (1 - KEPT_SHARE)) // size, 1) * size
    start = np.minimum(_preamble_tokens(trace), int(limit_tokens * KEPT_SHARE / 2)) // size * size
    most = np.maximum(inputs - start - 1, 0) // size * size
    cuts = Cuts(start, np.minimum(-(-excess // step) * step, most))
    chains = cut_chains(trace._chains, cuts)
    listed = np.where(cuts.length > 0, -(-chains.hashed_tokens // size), requests.listed_blocks)
    shortened = replace(
        requests, input_tokens=inputs - cuts.length, output_tokens=outputs, listed_blocks=listed
    )
    return replace(trace, _requests=shortened, _chains=chains), cuts


def output_lengths(trace: Trace, default_tokens: int) -> Ints:
    recorded = trace._requests.output_tokens
    return np.where(recorded > 0, recorded, default_tokens)


def cut_chains(chains: Chains, cuts: Cuts) -> Chains:
    """Each chain that goes on past a cut gets a copy for that cut, which starts as much earlier."""
    parent, start_tokens = chains.parent, chains.start_tokens
    is_cut, resume = cuts.length > 0, cuts.start + cuts.length
    goes_on = is_cut & (chains.hashed_tokens > resume)
    hashed = np.where(is_cut, np.minimum(chains.hashed_tokens, cuts.start), chains.hashed_tokens)
    leaf = climb(parent, start_tokens, chains.leaf, hashed)
    hashed[goes_on] = (chains.hashed_tokens - cuts.length)[goes_on]

    # A copy is named by its kind of cut and its chain, so in order of their names parents come first.
    kinds, kind = np.unique(cuts.start[goes_on] << 32 | resume[goes_on], return_inverse=True)
    kind_start, kind_resume, count = kinds >> 32, kinds & 2**32 - 1, max(len(parent), 1)
    leaves = kind * count + chains.leaf[goes_on]
    found = [rising := np.unique(leaves)]
    while len(rising := rising[start_tokens[rising % count] > kind_resume[rising // count]]):
        found.append(rising := np.unique(rising - rising % count + parent[rising % count]))
    copies = np.unique(np.concatenate(found))

    kind, chain = np.divmod(copies, count)
    past_cut = start_tokens[chain] - kind_resume[kind]
    copy_parent = np.where(
        past_cut > 0,
        len(parent) + np.searchsorted(copies, kind * count + parent[chain]),
        climb(parent, start_tokens, chain, kind_start[kind]),
    )
    leaf[goes_on] = len(parent) + np.searchsorted(copies, leaves)
    return Chains(
        parent=np.concatenate((parent, copy_parent)),
        start_tokens=np.concatenate((start_tokens, kind_start[kind] + np.maximum(past_cut, 0))),
        leaf=leaf,
        hashed_tokens=hashed,
        listed_leaf=np.where(is_cut, leaf, chains.listed_leaf),
    )
