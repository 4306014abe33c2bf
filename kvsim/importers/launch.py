"""What every kind of input is read into: how a deployment was started, still in the engine's own words."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvsim.importers.options import Options, parse_word
from kvsim.importers.yaml import read_yaml
from kvsim.util.errors import InputError
from kvsim.util.fields import Parser, fold

_OTHER_ENGINES = {"trt": "TensorRT-LLM (trtllm)", "trtllm": "TensorRT-LLM (trtllm)", "atom": "ATOM (atom)"}


@dataclass
class Server:
    """The workers of one role."""

    flags: Options
    environments: tuple[Options, ...] = ()  # the first that sets a variable counts
    workers: int = 1
    gpus: int | None = None  # of one worker, where a scheduler was told
    publishes_events: bool = False  # of its cache, where a launcher adds the flag for that

    def variable(self, name: str, parse: Parser = parse_word) -> Any:
        values = [each.take(name, parse) for each in self.environments if name in each]
        return values[0] if values else None


@dataclass
class Labels:
    """What a benchmark says about a run. The engine sees none of it, so it can be wrong."""

    layout: dict[str, dict[str, int]] = field(default_factory=dict)  # scenario keys, by role
    precision: str | None = None
    offloading: str | None = None
    backend: str | None = None
    drafting: str | None = None
    budget_bytes: float | None = None  # of DRAM for KV, on one node
    dram_utilization: float | None = None  # gives the budget, where that is not stated
    node_dram_bytes: int | None = None


@dataclass
class Launch:
    engine: str
    servers: dict[str, Server] = field(default_factory=dict)  # by scenario section; none: only labels
    models: list[str] = field(default_factory=list)  # names of the checkpoint, the most trusted first
    gpu: str | None = None
    builds: list[str] = field(default_factory=list)  # images and versions, which date the engine
    router: str | None = None
    router_options: Server = field(default_factory=lambda: Server(Options()))
    store: Options = field(default_factory=Options)  # Mooncake's client config
    store_flags: Options = field(default_factory=Options)  # of Mooncake's master, or of LMCache's server
    store_servers: int = 0
    is_colaunched: bool = False  # whether the router started the workers, and so knows each of them
    folder: Path = field(default_factory=Path)  # where the relative paths of its variables start
    workload: dict[str, Any] = field(default_factory=dict)  # scenario keys
    concurrencies: tuple[int, ...] = ()
    named_concurrencies: tuple[int, ...] = ()  # as a name such as `1p1d-c64` suggests
    acceptance_length: float | None = None  # forced by the launcher
    is_inferencex: bool = False
    labels: Labels = field(default_factory=Labels)
    warnings: list[str] = field(default_factory=list)
    sources: list[Options] = field(default_factory=list)  # whose unread names are listed

    def config_file(self, server: Server, variable: str) -> Options:
        """The file that a variable names, or a copy of it beside the script. Empty if it names none."""
        if not (name := server.variable(variable)):
            return Options()
        paths = (self.folder / name, self.folder / Path(name).name)
        if not (path := next(filter(os.path.isfile, paths), None)):
            raise InputError(
                f"{variable}: {name} sizes the tier, and is not here; put a copy beside the script"
            )
        self.sources.append(options := Options(read_yaml(path), path.name))
        return options


@dataclass(frozen=True)
class Choice:
    """What one selector stands for. It is read only when asked, so that a refusal spares the others."""

    selector: str
    launches: Callable[[], list[Launch]]


def engine_named(framework: str) -> str:
    """From `vllm`, `dynamo-sglang` or `sglang-disagg`."""
    name = fold(framework).removeprefix("dynamo").removesuffix("disagg")
    if name not in ("vllm", "sglang"):
        raise InputError(
            f"the engine {_OTHER_ENGINES.get(name, framework)} is not modelled; kvsim has vLLM and SGLang"
        )
    return name
