"""What every kind of input is read into: how a deployment was started, still in the engine's own words."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kvsim.config.workload import WorkloadSettings
from kvsim.engines import ENGINES
from kvsim.engines.arguments import (
    Options,
    Server,
)
from kvsim.engines.base import EngineProfile
from kvsim.engines.flags import EngineFlags
from kvsim.importers.files import Files
from kvsim.util.errors import InputError
from kvsim.util.fields import fold, parsers


class OtherEngine(NamedTuple):
    title: str
    command: str  # as `EngineFlags.command`


# Engines that are recognised only so that they can be refused by name.
OTHER_ENGINES = {
    "atom": OtherEngine("ATOM", r"atom\.entrypoints\.\w+"),
}
_WORKLOAD_PARSERS = parsers(WorkloadSettings)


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


class Balancer(NamedTuple):
    """What is taken to spread the requests over several servers, where no router is started."""

    policy: str
    reason: str


@dataclass(frozen=True)
class Script:
    """The commands of one file or container."""

    name: str  # for messages and selectors; empty for the source's own text
    text: str
    files: Files
    copies: int = 1
    role: str = ""  # as a label says, which the engine does not see
    gpu: str = ""
    is_optional: bool = False  # it starts only under a compose profile
    aliases: tuple[str, ...] = ()  # other selectors that choose it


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
    balancer: Balancer | None = None
    files: Files = field(default_factory=Files)  # that its variables may name
    workload: dict[str, Any] = field(default_factory=dict)  # scenario keys
    concurrencies: tuple[int, ...] = ()
    named_concurrencies: tuple[int, ...] = ()  # as a name such as `1p1d-c64` suggests
    acceptance_length: float | None = None  # forced by the launcher
    is_inferencex: bool = False
    labels: Labels = field(default_factory=Labels)
    warnings: list[str] = field(default_factory=list)
    sources: list[Options] = field(default_factory=list)  # whose unread names are listed

    @property
    def profile(self) -> EngineProfile:
        return ENGINES[self.engine]

    @property
    def engine_flags(self) -> EngineFlags:
        return importable_engines()[self.engine]

    def config_file(self, server: Server, variable: str) -> Options:
        """The file that a variable names, or a copy of it beside the script. Empty if it names none."""
        if not (name := server.variable(variable)):
            return Options()
        if self.files.text(name) is None:
            raise InputError(
                f"{variable}: {name} sizes the tier, and is not here; put a copy beside the script"
            )
        self.sources.append(options := Options(self.files.yaml(name), Path(name).name))
        return options


@dataclass(frozen=True)
class Choice:
    """What one selector stands for. It is read only when asked, so that a refusal spares the others."""

    selector: str
    launches: Callable[[], list[Launch]]


def importable_engines() -> dict[str, EngineFlags]:
    return {name: profile.flags for name, profile in ENGINES.items() if profile.flags}


def engine_named(framework: str) -> str:
    """From `vllm`, `dynamo-sglang` or `sglang-disagg`."""
    asked, engines = fold(framework).removeprefix("dynamo").removesuffix("disagg"), importable_engines()
    for name in engines:
        if asked in map(fold, (name, *ENGINES[name].aliases)):
            return name
    others = (f"{each.title} ({name})" for name, each in OTHER_ENGINES.items() if asked == name)
    known = ", ".join(ENGINES[name].title for name in engines)
    raise InputError(f"the engine {next(others, framework)} is not modelled; kvsim has {known}")


def parse_concurrencies(value: object) -> tuple[int, ...]:
    """A list, or text such as `4x8x16`."""
    listed = re.sub(r"(?<=\d)[x ](?=\d)", ",", value) if isinstance(value, str) else value
    return tuple(dict.fromkeys(_WORKLOAD_PARSERS["concurrency"](listed)))


def read_workload(options: Options, launch: Launch) -> None:
    """From aiperf's flags, or from the variables that InferenceX makes them of."""
    launch.workload = {
        "duration": options.take("DURATION benchmark-duration", _WORKLOAD_PARSERS["duration"]),
        "seed": options.take("random-seed", _WORKLOAD_PARSERS["seed"]),
    }
    corpora = [options.take(name) for name in ("WEKA_LOADER_OVERRIDE", "public-dataset", "HF_WEKA_DATASET")]
    if corpus := next(filter(None, corpora), options.take("input-file")):
        if re.search(r"weka.062126(.256k)?$", corpus):
            launch.workload["trace"] = "agentx-256k" if corpus.endswith("256k") else "agentx"
        else:
            launch.warnings.append(f"the data set {corpus} is not built in; give its file to --trace")
