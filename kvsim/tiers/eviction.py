"""Each level's eviction rule, from `eviction`, `ttl` and `after_ttl`, and which rules its real system lacks."""

from collections.abc import Sequence
from dataclasses import replace

from kvsim.config.scenario import Scenario
from kvsim.engines.log import DeployLog
from kvsim.engines.role import RoleConfig
from kvsim.spec import Deployment, Eviction, EvictionName, PagedOptions, RadixOptions, Role, Tier, UserPolicy
from kvsim.tiers.topology import host_pool_of, store_of

_KEYS = ("eviction", "ttl", "after_ttl")
_COUNTING = ("lfu", "slru")


def level_eviction(
    scenario: Scenario,
    log: DeployLog,
    section: str,
    title: str,
    own: Sequence[EvictionName],
    default: EvictionName | UserPolicy | None = None,
) -> Eviction:
    """The rule that a table of the scenario gives. `own` are the policies of the real system, its default first."""
    asked, ttl_s, after_ttl = (scenario.settings.get(f"{section}.{name}") for name in _KEYS)
    policy = log.fill(f"{section}.eviction", asked, default or own[0])
    if asked == "optimal":
        log.warn(f"{section}.eviction", "optimal knows the future, so it is a bound that no engine can reach")
    elif isinstance(asked, str) and asked not in own:
        log.warn(f"{section}.eviction", f"{asked} is a what-if, as {title} has only {', '.join(own)}")
    if ttl_s and policy == "optimal":
        log.warn_inert(f"{section}.ttl", "optimal already keeps what returns soonest")
        ttl_s = None
    elif ttl_s:
        then = (
            "" if after_ttl == "keep" else ', and all that idles longer is dropped unless after_ttl = "keep"'
        )
        log.warn(
            f"{section}.ttl",
            f"is a what-if for {title}: clients that know which prefixes they will send again pin them{then}",
        )
    if after_ttl and not ttl_s:
        log.warn_inert(f"{section}.after_ttl", "no ttl applies")
    return Eviction(policy, ttl_s or 0.0, keeps_expired=bool(ttl_s) and after_ttl == "keep")


def with_eviction(deployment: Deployment, configs: Sequence[RoleConfig]) -> Deployment:
    """The deployment, with the rules of its GPU pools, host pools and DRAM store."""
    serving, *decode = map(_role_with_eviction, deployment.roles, configs)
    tiers = deployment.tiers
    if tiers and not tiers[0].disk:
        tiers = (_store_with_eviction(tiers[0], configs[0]), *tiers[1:])
    return replace(deployment, serving=serving, decode=decode[0] if decode else None, tiers=tiers)


def _store_with_eviction(tier: Tier, config: RoleConfig) -> Tier:
    scenario, log, store = config.scenario, config.log, store_of(config.scenario)
    assert store
    threshold = scenario.host.store_threshold
    if threshold > 1 and not store.has_store_threshold:
        log.warn("host.store_threshold", f"is a what-if, as {store.title} stores what it is offered")
    eviction = level_eviction(scenario, log, "host", store.title, store.evictions(scenario))
    return replace(tier, eviction=eviction, store_threshold=threshold)


def _role_with_eviction(role: Role, config: RoleConfig) -> Role:
    scenario, log, engine = config.scenario, config.log, config.engine
    if not role.prefix_caching:
        for key in (f"{config.name}.{name}" for name in _KEYS):
            if key in scenario.settings:
                log.warn_inert(key, "prefix caching is off")
        return role
    eviction = level_eviction(scenario, log, config.name, f"{engine.title}'s GPU pool", engine.evictions)
    role = replace(role, eviction=eviction)
    follows_cursor = isinstance(role.engine, PagedOptions) and not role.engine.lazy_scans_from_front
    if follows_cursor and role.host and role.host.policy == "lazy" and eviction != Eviction():
        raise config.refusal(
            "eviction" if config.settings.eviction else "ttl",
            "this release's lazy tier follows a cursor through the LRU queue, and would miss what another order "
            "puts behind it; set switches.lazy_scans_from_front = true",
            "not_modelled",
        )
    is_tree = isinstance(role.engine, RadixOptions)
    if role.host and (pool := host_pool_of(scenario)):
        # One tree spans the GPU and the host, and the engine has one policy for both.
        shared = eviction.policy if is_tree else None
        below = Eviction(shared or "lru")
        if not store_of(scenario):
            own = engine.evictions if is_tree else pool.evictions(scenario)
            below = level_eviction(scenario, log, "host", pool.title, own, shared)
            if shared and below.policy != shared and below.policy in own:
                reason = f"{engine.title} has one policy for the GPU and the host, which {config.name}.eviction sets"
                log.warn("host.eviction", f"{below.policy} for the host alone is a what-if: {reason}")
        role = replace(role, host=replace(role.host, eviction=below))
    if is_tree:
        _check_tree(role, config)
    return role


def _check_tree(role: Role, config: RoleConfig) -> None:
    scenario, log = config.scenario, config.log
    levels = {config.name: role.eviction}
    if role.host and not store_of(scenario):
        levels["host"] = role.host.eviction
    for section, eviction in levels.items():
        key = f"{section}.eviction"
        if key not in scenario.settings:
            continue
        if eviction.policy == "arc":
            raise scenario.refusal(
                key, "arc is not modelled in a radix tree; slru is the nearest", "not_modelled"
            )
        if eviction.policy in _COUNTING and role.host and role.host.policy == "write_back":
            log.warn(
                key, f"{config.engine.title} counts no hits under write_back, so {eviction.policy} is lru"
            )
        elif eviction.policy not in ("lru", "optimal") and any(group.cached for group in role.groups[1:]):
            log.warn(key, "orders only full-attention KV; as in the engine, windows and states leave by lru")
