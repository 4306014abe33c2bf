"""The state on which every engine builds."""

from kvsim_kernels.sim.cache.tiers import Stores
from kvsim_kernels.sim.drivers.driver import DriverState
from kvsim_kernels.sim.front_end import FrontEnd
from kvsim_kernels.sim.history import Notes


class Server(Stores, Notes, FrontEnd, DriverState):
    pass
