"""A KV-cache offload simulator and replay engine for agentic traces."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `import kvsim` and `kvsim --help` pay for neither numba nor polars.
_EXPORTS = {
    "InputError": "_errors",
    "KvsimWarning": "_errors",
    "Check": "studies._check_result",
    "Plan": "studies._plan_result",
    "check": "studies._check",
    "plan": "studies._plan",
    "Result": "simulation._result",
    "Study": "studies._study",
    "run": "studies._run",
    "sweep": "studies._sweep",
    "Trace": "trace._trace",
    "Comparison": "validation._comparison",
    "calibrate": "validation._calibrate",
    "compare": "validation._compare",
    "curve": "studies._curve",
    "curve_figure": "report._curve_figure",
    "import_recipe": "scenario._import._run",
    "list": "scenario._list",
    "show": "scenario._show",
    "load_trace": "trace._load",
}
__all__ = sorted(_EXPORTS.keys() - {"list"})  # `from kvsim import *` must leave the builtin alone

if TYPE_CHECKING:
    from kvsim._errors import InputError as InputError
    from kvsim._errors import KvsimWarning as KvsimWarning
    from kvsim.report._curve_figure import curve_figure as curve_figure
    from kvsim.scenario._import._run import import_recipe as import_recipe
    from kvsim.scenario._list import list as list
    from kvsim.scenario._show import show as show
    from kvsim.simulation._result import Result as Result
    from kvsim.studies._check import check as check
    from kvsim.studies._check_result import Check as Check
    from kvsim.studies._curve import curve as curve
    from kvsim.studies._plan import plan as plan
    from kvsim.studies._plan_result import Plan as Plan
    from kvsim.studies._run import run as run
    from kvsim.studies._study import Study as Study
    from kvsim.studies._sweep import sweep as sweep
    from kvsim.trace._load import load_trace as load_trace
    from kvsim.trace._trace import Trace as Trace
    from kvsim.validation._calibrate import calibrate as calibrate
    from kvsim.validation._compare import compare as compare
    from kvsim.validation._comparison import Comparison as Comparison
else:

    def __getattr__(name: str) -> Any:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'kvsim' has no attribute {name!r}")
        return getattr(import_module(f"kvsim.{_EXPORTS[name]}"), name)

    def __dir__() -> tuple[str, ...]:
        return (*_EXPORTS, "__version__")
