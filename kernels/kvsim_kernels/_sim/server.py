"""The state on which every engine builds."""

from kvsim_kernels._sim.drivers.driver import DriverState
from kvsim_kernels._sim.front_end import FrontEnd
from kvsim_kernels._sim.notes import Notes
from kvsim_kernels._sim.store import Stores


class Server(Stores, Notes, FrontEnd, DriverState):
    pass
