"""What was simulated and how it was asked for, in the words that verdicts and reports share."""

import math
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kvsim.config.policies import plugin_files
from kvsim.engines import ENGINES
from kvsim.simulation.point import Point
from kvsim.spec import Parallelism
from kvsim.tiers import BACKENDS
from kvsim.util.format import counted, dram

_OPTIONS = {"settings": "set"}  # those whose names differ between Python and the command line


def layout_text(point: Point) -> str:
    """`12 x TP4`, or `2 x TP8 prefill + 6 x TP1 DP8 decode`."""
    first, *decode = (_role_text(role.parallelism) for role in point.deployed.deployment.roles)
    return f"{first} prefill + {decode[0]} decode" if decode else first


def _role_text(role: Parallelism) -> str:
    degrees = {"DP": role.dp, "PP": role.pp, "EP": role.ep, "DCP": role.dcp, "CP": role.prefill_cp}
    return " ".join(
        [f"{role.workers} x TP{role.tp}", *(f"{name}{n}" for name, n in degrees.items() if n > 1)]
    )


def hardware_text(point: Point) -> str:
    gpu, gpus = point.scenario.gpu, point.deployed.deployment.gpus
    nodes = math.ceil(gpus / gpu.gpus_per_node)
    return counted(gpus, f"{gpu.name} GPU") + f" in {nodes:,} nodes" * (nodes > 1)


def router_text(point: Point) -> str:
    """That of the role which prefills, or nothing if there is only one rank."""
    role = point.deployed.deployment.serving
    return ("sticky " * bool(role.router.affinity_s) + role.router.policy) * (role.ranks > 1)


def tiers_text(point: Point) -> str:
    """Nothing if there are none."""
    size, disk = point.labels()["host_bytes"], point.deployed.disk
    levels = [f"{dram(size)} of DRAM"] * bool(size)
    levels += [f"{dram(disk.size_bytes)} of {disk.device.name} disk"] if disk else []
    return f"{' and '.join(levels)} under {BACKENDS[point.scenario.host.backend].title}" if levels else ""


def engine_text(point: Point) -> str:
    scenario = point.scenario
    version = scenario.engine_version or point.deployed.assumed.get("engine_version", "")
    return f"{ENGINES[scenario.engine].title} {version}".strip()


def model_text(point: Point) -> str:
    scenario = point.scenario
    return f"{scenario.model.name}, {scenario.precision or next(iter(scenario.model.precisions))} weights"


def command_text(verb: str, scenarios: Sequence[Any], options: Mapping[str, Any]) -> str:
    """The command line that asks the same, or the Python call if an argument is no text. None is left out."""
    given = {name: value for name, value in options.items() if value is not None}
    try:
        words = [_word(each) for each in scenarios]
        for name, value in given.items():
            words += _option_words(f"--{_OPTIONS.get(name, name).replace('_', '-')}", value)
        words += [word for path in plugin_files for word in ("--plugin", path)]
    except TypeError:
        arguments = [*map(_python, scenarios), *(f"{name}={_python(value)}" for name, value in given.items())]
        return f"kvsim.{verb}({', '.join(arguments)})"
    return shlex.join(["kvsim", verb, *words])


def _option_words(flag: str, value: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, member in value.items():
            if member is not None:
                yield from _option_words(flag, member, f"{prefix}.{key}" if prefix else str(key))
    elif isinstance(value, bool) and not prefix:
        yield flag if value else flag.replace("--", "--no-")
    else:
        is_list = isinstance(value, Sequence) and not isinstance(value, str)
        text = ",".join(_word(each) for each in value) if is_list else _word(value)
        yield from (flag, f"{prefix}={text}" if prefix else text)


def _word(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_word, value))}]"
    if not isinstance(value, str | int | float | os.PathLike):
        raise TypeError
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _python(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key!r}: {_python(member)}' for key, member in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_python, value))}]"
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if value is None or isinstance(value, str | int | float | range):
        return repr(value)
    if callable(value) or not isinstance(value, Iterable):
        return str(getattr(value, "__name__", f"<{type(value).__name__}>"))
    return f"<{type(value).__name__}>"
