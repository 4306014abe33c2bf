from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvsim.trace.chains import IdRuns, build_chains

BLOCK = 4
PROMPTS = st.lists(st.lists(st.integers(0, 3), max_size=7), min_size=1, max_size=14)


def chains_of(prompts, scope=None, unhashed_blocks=0):
    counts = np.array([len(prompt) for prompt in prompts])
    runs = IdRuns.of(np.array([block for prompt in prompts for block in prompt], np.int64), counts)
    scope = np.zeros(len(prompts), np.int64) if scope is None else np.array(scope)
    return build_chains(runs, scope, np.maximum(counts - unhashed_blocks, 0) * BLOCK, BLOCK)


def blocks_of(chains, request):
    """The (chain, position) of each hashed block."""
    blocks, chain = [], chains.leaf[request]
    end = chains.hashed_tokens[request]
    while chain >= 0:
        assert chains.start_tokens[chain] < end and chains.parent[chain] < chain
        blocks[:0] = [(chain, at) for at in range(chains.start_tokens[chain], end, BLOCK)]
        chain, end = chains.parent[chain], chains.start_tokens[chain]
    assert end == 0
    return blocks


@settings(max_examples=300)
@given(PROMPTS, st.integers(1, 2), st.integers(0, 1))
def test_blocks_are_equal_exactly_where_prefixes_are(prompts, scopes, unhashed_blocks):
    scope = [request % scopes for request in range(len(prompts))]
    chains = chains_of(prompts, scope, unhashed_blocks)
    pairs = set()
    for request, prompt in enumerate(prompts):
        blocks = blocks_of(chains, request)
        assert len(blocks) == max(len(prompt) - unhashed_blocks, 0)
        pairs |= {((scope[request], *prompt[: at + 1]), block) for at, block in enumerate(blocks)}
    assert len(pairs) == len({prefix for prefix, _ in pairs}) == len({block for _, block in pairs})


@settings(max_examples=300)
@given(PROMPTS)
def test_a_chain_follows_its_heaviest_child(prompts):
    chains = chains_of(prompts)
    passing = Counter(block for request in range(len(prompts)) for block in blocks_of(chains, request))
    for chain, (parent, start) in enumerate(zip(chains.parent, chains.start_tokens, strict=True)):
        assert passing[chain, start] > 0
        assert parent < 0 or passing[parent, start] >= passing[chain, start]


@settings(max_examples=300)
@given(PROMPTS, st.permutations([-(2**63), 0, 1, 2**63 - 1]))
def test_chains_do_not_depend_on_the_numbering(prompts, names):
    first, second = chains_of(prompts), chains_of([[names[block] for block in prompt] for prompt in prompts])
    for name, column in vars(first).items():
        assert column.tolist() == getattr(second, name).tolist()


def test_the_tree_grows():
    prompts = [[0, *range(3 * request + 2, 3 * request + 300, 2)] for request in range(100)] * 2
    chains = chains_of(prompts)
    assert len(chains.parent) == 100
    assert chains.leaf[:100].tolist() == chains.leaf[100:].tolist() == list(range(100))
