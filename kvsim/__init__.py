"""A KV-cache offload simulator and replay engine for agentic traces."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `import kvsim` and `kvsim --help` pay for neither numba nor polars.
_EXPORTS = {
    "InputError": "util.errors",
    "KvsimWarning": "util.errors",
    "Check": "api.check",
    "Plan": "api.plan",
    "check": "api.check",
    "plan": "api.plan",
    "Result": "api.run",
    "Study": "api.sweep",
    "run": "api.run",
    "sweep": "api.sweep",
    "Trace": "trace.trace",
    "Comparison": "api.compare",
    "calibrate": "api.calibrate",
    "compare": "api.compare",
    "curve": "api.curve",
    "curve_figure": "api.curve",
    "eviction_policy": "config.policies",
    "import_recipe": "api.import_recipe",
    "list": "api.list",
    "show": "api.show",
    "load_trace": "workload.sources",
}
__all__ = sorted(_EXPORTS.keys() - {"list"})  # `from kvsim import *` must leave the builtin alone

if TYPE_CHECKING:
    from kvsim.api.calibrate import calibrate as calibrate
    from kvsim.api.check import Check as Check
    from kvsim.api.check import check as check
    from kvsim.api.compare import Comparison as Comparison
    from kvsim.api.compare import compare as compare
    from kvsim.api.curve import curve as curve
    from kvsim.api.curve import curve_figure as curve_figure
    from kvsim.api.import_recipe import import_recipe as import_recipe
    from kvsim.api.list import list as list
    from kvsim.api.plan import Plan as Plan
    from kvsim.api.plan import plan as plan
    from kvsim.api.run import Result as Result
    from kvsim.api.run import run as run
    from kvsim.api.show import show as show
    from kvsim.api.sweep import Study as Study
    from kvsim.api.sweep import sweep as sweep
    from kvsim.config.policies import eviction_policy as eviction_policy
    from kvsim.trace.trace import Trace as Trace
    from kvsim.util.errors import InputError as InputError
    from kvsim.util.errors import KvsimWarning as KvsimWarning
    from kvsim.workload.sources import load_trace as load_trace
else:

    def __getattr__(name: str) -> Any:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'kvsim' has no attribute {name!r}")
        return getattr(import_module(f"kvsim.{_EXPORTS[name]}"), name)

    def __dir__() -> tuple[str, ...]:
        return (*_EXPORTS, "__version__")
