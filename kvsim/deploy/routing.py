"""A scenario's routers, and the link from prefill to decode."""

from dataclasses import replace

from kvsim.config.scenario import Scenario
from kvsim.engines.log import DeployLog
from kvsim.engines.role import RoleConfig
from kvsim.spec import Link, Router

# Paged transfers measured on three kinds of node reach 47% to 68% of the NIC's rate.
_TRANSFER_EFFICIENCY = 0.5


def build_router(setup: RoleConfig) -> Router:
    asked = setup.scenario.router
    router = Router(
        policy=asked.policy,
        dp_aware=asked.dp_aware,
        affinity_s=asked.affinity,
        affinity_from=asked.affinity_from,
        kv_events=asked.kv_events,
        guess_ttl_s=asked.guess_ttl,
        prefill_load_scale=asked.prefill_load_scale,
        overlap_credit=asked.overlap_credit,
        host_credit=asked.host_credit,
        cache_threshold=asked.cache_threshold,
        balance_absolute=asked.balance_absolute,
        balance_relative=asked.balance_relative,
    )
    if setup.name != "decode":
        return router
    # A decoder with a policy of its own is chosen anew for each request, unless told otherwise.
    affinity_s = 0.0 if asked.decode_policy else asked.affinity
    return replace(
        router,
        policy=setup.notes.fill("router.decode_policy", asked.decode_policy, asked.policy),
        affinity_s=setup.notes.fill("router.decode_affinity", asked.decode_affinity, affinity_s),
    )


def transfer_link(scenario: Scenario, notes: DeployLog) -> Link:
    gpu, transfer = scenario.gpu, scenario.transfer
    default = gpu.transfer_bandwidth or _TRANSFER_EFFICIENCY * gpu.network_bandwidth
    return Link(notes.fill("transfer.bandwidth", transfer.bandwidth, default), transfer.latency)
