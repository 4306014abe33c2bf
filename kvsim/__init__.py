"""A KV-cache offload simulator and replay engine for agentic traces."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `import kvsim` and `kvsim --help` pay for neither numba nor polars.
_EXPORTS = {
    "InputError": "_errors",
    "KvsimWarning": "_errors",
    "Trace": "trace._trace",
    "curve": "studies._curve",
    "list": "scenario._list",
    "show": "scenario._show",
    "load_trace": "trace._load",
}
__all__ = sorted(_EXPORTS)

if TYPE_CHECKING:
    from kvsim._errors import InputError as InputError
    from kvsim._errors import KvsimWarning as KvsimWarning
    from kvsim.scenario._list import list as list
    from kvsim.scenario._show import show as show
    from kvsim.studies._curve import curve as curve
    from kvsim.trace._load import load_trace as load_trace
    from kvsim.trace._trace import Trace as Trace
else:

    def __getattr__(name: str) -> Any:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'kvsim' has no attribute {name!r}")
        return getattr(import_module(f"kvsim.{_EXPORTS[name]}"), name)

    def __dir__() -> tuple[str, ...]:
        return (*__all__, "__version__")
