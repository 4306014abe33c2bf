"""The members of an ensemble: a deployment with its uncertain inputs drawn anew."""

import math
from dataclasses import replace
from functools import cache
from statistics import NormalDist

import numpy as np

from kvsim.spec import PARTS, Deployment, PagedOptions, Role, Spread, Vector

_DESIGN_TRIES = 64


def perturbed(deployment: Deployment, spread: Spread, member: int, members: int) -> Deployment:
    """Member `member`, from 0, errs in the same direction for every deployment, so that gains are paired."""
    pool, *parts = _draws(members)[member]
    log_times = np.linalg.cholesky(np.array(spread.parts) + 1e-9 * np.eye(len(PARTS))) @ parts
    factors = dict(zip(PARTS, np.exp(log_times).tolist(), strict=True))

    tier_share = math.exp(spread.tier * pool)

    def vary(role: Role) -> Role:
        # A pool that holds the longest request still does, since the engine would not start otherwise.
        least = min(1.0, 1.02 * deployment.max_context_tokens / role.context_tokens)
        share = max(math.exp(spread.pool * pool), least)
        return replace(_with_tier(_with_pool(role, share), tier_share), costs=role.costs.scaled(factors))

    return replace(
        deployment,
        serving=vary(deployment.serving),
        decode=deployment.decode and vary(deployment.decode),
        tiers=tuple(
            replace(tier, capacity_bytes=round(tier.capacity_bytes * tier_share)) for tier in deployment.tiers
        ),
    )


def _with_pool(role: Role, share: float) -> Role:
    if isinstance(role.engine, PagedOptions):
        return replace(role, engine=replace(role.engine, pool_blocks=round(role.engine.pool_blocks * share)))
    full, *others = role.groups
    return replace(role, groups=(replace(full, pool_blocks=round(full.pool_blocks * share)), *others))


def _with_tier(role: Role, share: float) -> Role:
    if not role.host:
        return role
    groups = tuple(replace(group, host_blocks=math.ceil(group.host_blocks * share)) for group in role.groups)
    return replace(role, groups=groups, host=replace(role.host, blocks=math.ceil(role.host.blocks * share)))


@cache
def _draws(members: int) -> Vector:
    """Standard normal draws by member and input: the least correlated of some Latin hypercubes."""
    quantiles = np.array([NormalDist().inv_cdf((rank + 0.5) / members) for rank in range(members)])
    inputs = 1 + len(PARTS)
    designs = np.random.default_rng(0).permuted(np.tile(quantiles, (_DESIGN_TRIES, inputs, 1)), axis=2)
    return min(designs, key=lambda design: float(np.square(design @ design.T).sum())).T
