"""Random agent traffic, and random vLLM deployments that are tight for it."""

from dataclasses import replace
from itertools import count
from math import ceil

from hypothesis import strategies as st

from experiments.engine_cases import version_switches
from kvsim.spec import (
    CacheGroup,
    Deployment,
    Disk,
    HostTier,
    Link,
    Node,
    PagedOptions,
    Parallelism,
    Role,
    Router,
    StepCosts,
    Tier,
)
from tests.simulation.support import BLOCK, BLOCK_BYTES, LINK, line

MAX_TOKENS = 640  # of a prompt and its output

# Every term is a whole number of picoseconds, so that no side has anything to round.
COSTS = StepCosts(
    step_s=5e-3,
    prefill_step_s=1e-3,
    launch_s=4e-3,
    weights_s=(0.0, 1e-3, 2e-3, 2.5e-3, 3e-3),
    shared_prefill_token_s=2e-5,
    shared_decode_request_s=1e-4,
    prefill_token_s=1e-4,
    prefill_chunk_s=3e-4,
    prefill_context_s=1e-6,
    prefill_pair_s=1e-8,
    decode_request_s=2e-4,
    decode_context_s=1e-6,
    front_end_s=1e-3,
    front_end_token_s=1e-6,
)
SLOW_LINK = Link(1e6, 2e-3, write_bytes_per_s=5e4)  # writes fall behind
REFERENCE_ROUTERS = ("round-robin", "least-loaded", "least-tokens", "kv-cost", "vllm-internal")
ALL_ROUTERS = (*REFERENCE_ROUTERS, "random", "consistent-hash", "cache-aware")


def one_of(*values):
    return st.sampled_from(values)


@st.composite
def streams(draw):
    """A few conversations that grow, repeat themselves, go back, and fork from each other."""
    ids = count(1)

    def new(blocks):
        return [next(ids) for _ in range(blocks)]

    system, lanes, lines, now_ms = new(draw(one_of(0, 3, 6))), {}, [], 0
    turn = st.tuples(
        st.integers(0, 3),
        one_of("grow", "grow", "grow", "grow", "repeat", "go back", "fork"),
        st.integers(1, 8),
        one_of(5, 0, 15),
        one_of(1, 4, 20, 70),
        one_of(150, 0, 20, 900),
    )
    for lane, move, blocks, tail, output, gap_ms in draw(st.lists(turn, min_size=12, max_size=30)):
        history = lanes.get((lane + 1) % 4 if move == "fork" else lane)
        if history is None or len(history) > 26:
            history = system + new(2 * blocks)
        elif move != "repeat":
            history = history[: len(history) // 2 if move == "go back" else None] + new(blocks)
        lanes[lane], now_ms = history, now_ms + gap_ms
        lines.append(line(history, tail, output, now_ms))
    return lines


def group(kind, span, **settings):
    return CacheGroup(kind, span, BLOCK_BYTES, store_bytes=BLOCK_BYTES, **settings)


@st.composite
def layouts(draw, kind, newer, drafts):
    """Cache groups, and the options that go with them."""
    if kind == "full":
        return (group("full", draw(one_of(BLOCK, 8, 32))),), {}
    span = draw(one_of(32, 64))
    if kind == "window" and (newer or not drafts) and draw(one_of(False, False, True)):
        chunks = group("window", span, window_tokens=span * draw(one_of(4, 2, 1)), chunked=True)
        return (group("full", span), *[chunks] * draw(one_of(1, 2))), {"retention_interval": None}
    if kind == "window":
        # The kernels simplify how 0.27 drafts with window blocks that are smaller than attention's.
        window, finer = draw(one_of(32, 20, 100)), draw(one_of(1, 4)) if newer or not drafts else 1
        cached = not (newer and draw(one_of(False, False, True)))
        windows = group("window", span // finer, window_tokens=window, cached=cached)
        groups, options = (group("full", span), windows), {"replay_tokens": 0 if cached else window}
    else:
        dcp = draw(one_of(1, 1, 2)) if newer else 1
        groups = (group("full", span * dcp), *[group("state", span)] * draw(one_of(1, 2)))
        options = {
            "match_unit": draw(one_of(0, 0, 8, 16)) or span * (dcp > 1) * draw(one_of(1, 0)),
            "mid_chunk_checkpoint": newer and draw(one_of(False, False, True)),
        }
    return groups, options | {"retention_interval": draw(one_of(0, None, 2 * groups[0].span_tokens))}


def lone_peak(groups, chunk, drafts):
    """Enough blocks for the longest request, when it runs alone."""
    blocks = 0
    for g in groups:
        tokens = {"full": MAX_TOKENS, "window": g.window_tokens + chunk, "state": 0}[g.kind]
        blocks += ceil(tokens / g.span_tokens) + 2 + (2 + drafts) * (g.kind == "state")
    return blocks


@st.composite
def roles(draw, kind, tiers, drafts):
    newer = draw(one_of(True, False))
    groups, options = draw(layouts(kind, newer, drafts))
    chunk, tier = draw(one_of(128, 96, 512)), draw(one_of(*tiers))
    if kind == "state" and not newer:
        # The kernels leave out 0.27's miscounts with a match unit, and with drafts under a tier.
        options["match_unit"], tier = 0, None if drafts else tier
    options["async_scheduling"] = kind == "window" and tier != "lazy" and draw(st.booleans())
    options |= {"drop_last_block": drafts > 0 and not newer, "lookahead_tokens": int(drafts > 0 and newer)}
    in_flight = chunk * (1 + options["async_scheduling"])
    pool_blocks = int(lone_peak(groups, in_flight, drafts) * draw(one_of(1.5, 1, 3)))
    engine = PagedOptions(pool_blocks, draw(one_of(0, 0, 64)), **version_switches(newer) | options)
    return Role(
        engine,
        groups,
        # With drafts the core lets contexts grow by the mean acceptance length, and the reference by the tokens.
        replace(COSTS, decode_context_s=0) if drafts else COSTS,
        max_running=draw(one_of(16, 2)),
        chunk_tokens=chunk,
        prefill_interval=draw(one_of(0, 0, 0, 3)),
        front_end_processes=draw(one_of(1, 2)),
        host=tier
        and HostTier(tier, draw(one_of(LINK, LINK, SLOW_LINK)), int(pool_blocks * draw(one_of(3, 0.6, 1.2)))),
    )


@st.composite
def ranks(draw, kind, tiers=(None, "eager", "lazy")):
    """One rank."""
    drafts, acceptance = draw(one_of((0, 1.0), (0, 1.0), (0, 1.0), (1, 1.5), (3, 2.25)))
    role = draw(roles(kind, tiers, drafts))
    return Deployment(role, 4 * MAX_TOKENS, draft_tokens=drafts, acceptance_length=acceptance)


@st.composite
def spread(draw, role, routers):
    router = Router(
        draw(one_of(*routers)),
        dp_aware=draw(one_of(True, True, False)),
        prefill_load_scale=draw(one_of(1.0, 4.0)),
        host_credit=draw(one_of(0.75, 0.25)),
    )
    stages = draw(one_of(1, 1, 2, 3))
    return replace(
        role,
        costs=replace(role.costs, stages=stages, micro_batch_tokens=draw(one_of(0, 32))),
        parallelism=Parallelism(
            workers=draw(one_of(2, 1, 3)), dp=draw(one_of(2, 1, 3)), tp=draw(one_of(1, 4)), pp=stages
        ),
        plans_ahead=draw(one_of(True, True, False)),
        node=draw(one_of(Node(), Node(2, 2e7), Node(4, 1e6))),
        router=router,
    )


@st.composite
def clusters(draw, kind, routers=REFERENCE_ROUTERS, tiers=(None, "eager", "lazy")):
    """Several workers and ranks behind a router."""
    deployment = draw(ranks(kind, tiers))
    return replace(deployment, serving=draw(spread(deployment.serving, routers)))


@st.composite
def stores(draw, role):
    """The eviction rules are those that ship, and mixtures of them."""
    watermark, ratio, lease_s, tail_first = draw(
        one_of(
            (0.9, 0.05, 10.0, False),  # Mooncake
            (0.8, 0.2, 0.0, True),  # LMCache
            (1.0, 0.0, 0.0, True),  # the OffloadingConnector
            (0.9, 0.05, 0.1, False),  # leases that end within a stream
            (0.8, 0.2, 0.1, True),
            (0.9, 0.0, 0.0, False),
        )
    )
    return Tier(
        scope=draw(one_of("cluster", "rank", "worker", "node")),
        workers_per_node=2,
        capacity_bytes=int(role.engine.pool_blocks * draw(one_of(1, 0.5, 2, 5))) * BLOCK_BYTES,
        link=draw(one_of(LINK, Link(2e6, 4e-3), SLOW_LINK)),
        remote=draw(st.booleans()),
        chunk_tokens=role.groups[0].span_tokens * draw(one_of(0, 4)),
        high_watermark=watermark,
        eviction_ratio=ratio,
        lease_s=lease_s,
        tail_first=tail_first,
        stores_output=draw(st.booleans()),
    )


@st.composite
def with_stores(draw, kind, routers=REFERENCE_ROUTERS, levels=1):
    deployment = draw(clusters(kind, routers, tiers=(None,)))
    role = deployment.serving
    first, *lower = (draw(stores(role)) for _ in range(levels))
    tiers = (first, *(replace(tier, chunk_tokens=first.chunk_tokens) for tier in lower))
    return replace(deployment, serving=replace(role, uses_store=True), tiers=tiers)


@st.composite
def disks(draw, above):
    """With the rules of the back ends, and mixtures of them."""
    scope = draw(one_of("node", "cluster"))
    disk = Disk(
        scope,
        draw(one_of(Link(5e6, 1e-4), Link(2e5, 1e-3, 1e5), Link(1e6, 0.0, 1e4))),
        staged=draw(one_of(True, True, False)),
        promotes=draw(st.booleans()),
        write_delay_s=draw(one_of(0.0, 0.0, 0.2)),
        queue_bytes=draw(one_of(0, 0, 12 * BLOCK_BYTES)),
    )
    return replace(
        above,
        scope=draw(one_of(scope, scope, "rank")),
        capacity_bytes=above.capacity_bytes * draw(one_of(20, 3, 1)),
        lease_s=0.0,
        remote=scope == "cluster",
        write_renews=draw(st.booleans()),
        evicts=draw(one_of(True, True, False)),
        disk=disk,
    )


@st.composite
def with_disks(draw, kind, routers=REFERENCE_ROUTERS):
    """Under a store in DRAM, or alone. The GPU pool is tight, so that the tiers are read."""
    deployment = draw(with_stores(kind, routers))
    role, (store,) = deployment.serving, deployment.tiers
    store = replace(store, capacity_bytes=store.capacity_bytes // draw(one_of(1, 2)))
    disk, continues = draw(disks(store)), draw(st.booleans())
    in_step = kind != "state" and not continues and draw(one_of(False, False, True))
    engine = replace(role.engine, store_continues_hit=continues, store_copies_in_step=in_step)
    alone = replace(disk, disk=replace(disk.disk, staged=False))
    tiers = draw(one_of((store, disk), (store, disk), (store, disk), (alone,)))
    return replace(deployment, serving=replace(role, engine=engine), tiers=tiers)


@st.composite
def disaggregated(draw, kind, routers=REFERENCE_ROUTERS):
    deployment = draw(clusters(kind, routers))
    decode = draw(spread(replace(deployment.serving, host=None), routers))
    return replace(deployment, decode=decode, transfer=LINK)
