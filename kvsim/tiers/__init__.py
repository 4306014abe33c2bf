"""Where KV goes when it leaves the GPUs, and how much each place really holds.

base.py states what a back end provides, and each has a module. topology.py deals a scenario's DRAM among them. Code
outside this package asks a back end, and never compares its name.
"""

from kvsim.tiers.base import Backend
from kvsim.tiers.hicache import HiCache
from kvsim.tiers.host_cache import HostCache
from kvsim.tiers.lmcache import LmCache
from kvsim.tiers.mooncake import Mooncake
from kvsim.tiers.offloading import OffloadingConnector
from kvsim.tiers.simple_cpu import SimpleCpuOffload

BACKENDS: dict[str, Backend] = {
    each.name: each
    for each in (SimpleCpuOffload(), HiCache(), Mooncake(), LmCache(), OffloadingConnector(), HostCache())
}
