"""What `kvsim import` asks of an engine: its launch command, its flags and its log.

An engine subclasses `EngineFlags` in its own flags.py, and names an instance in its profile. A flag that kvsim has
no setting for is refused if it changes what fits or what is cached. It is warned of if it changes only the timing,
or the memory by a little.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.engines.arguments import Options, Refused, Server, Translation, Unmodelled, dashed
from kvsim.util.errors import InputError
from kvsim.util.fields import fold

# Features that several engines have a flag for.
WEIGHTS_IN_DRAM = Refused("offloading weights to DRAM", harmless="-1")
LORA = Refused("LoRA, which takes memory and splits the cache by adapter,")
NO_GENERATION = Refused("a server that does not generate token by token", harmless="auto generate")
QUEUE_CAP = Unmodelled("a cap on the queue")
REDUNDANT_EXPERTS = Refused("the memory of redundant experts")
NO_GRAPHS = Unmodelled("the cost of decoding without CUDA graphs")
REPLAYED_STATES = Refused("the memory of replayed states")

Features = Mapping[str, Unmodelled]
"""By the flag or the variable that turns each on."""


class Stores(Protocol):
    """Reads the settings of the stores and disks behind an engine into one role's tier."""

    def check_connector(self, connector: Options) -> None:
        """Refuse or warn of what a connector's own table asks for and kvsim does not model."""

    def read_offloading(self, connector: Options, rank_bytes: int | None) -> None:
        """vLLM's OffloadingConnector, with the DRAM that each rank was given."""

    def read_mooncake(self, connector: Options) -> None:
        """Mooncake behind a connector, where each GPU lends a segment."""

    def read_hicache_storage(self, backend: str) -> None:
        """The level behind HiCache's host pool."""

    def read_lmcache_server(self) -> None:
        """LMCache as a server of its own, which workers share."""

    def read_lmcache_in_process(self, connector: Options) -> None:
        """LMCache inside each of the engine's processes."""


class EngineFlags(ABC):
    """Each `read_` method marks the flags that it takes as read, and writes their settings to its last argument."""

    command: ClassVar[str]  # a pattern whose last word is the last before the server's own arguments
    names_file: ClassVar[Path]  # every flag that the known releases accept
    short_flags: ClassVar[Mapping[str, str]] = {}
    negation: ClassVar[str] = ""  # the prefix that turns any switch off
    balancing_policy: ClassVar[str] = "round-robin"  # among its own DP ranks, where no router chooses
    events_flag: ClassVar[str] = "--kv-events-config"  # that makes it tell a router what it caches

    unmodelled: ClassVar[Features] = {}
    unmodelled_variables: ClassVar[Features] = {}
    unmodelled_in_decode: ClassVar[Features] = {}
    unmodelled_with_windows: ClassVar[Features] = {}
    unmodelled_with_states: ClassVar[Features] = {}
    unmodelled_with_cached_states: ClassVar[Features] = {}

    # Each pattern captures a number, and starts with plain text, which keeps the search of a large log quick.
    # "tokens" is the pool, and "tp" is checked against the flags.
    log_patterns: ClassVar[Mapping[str, bytes]]
    pool_log_line: ClassVar[str]  # for a message that says what a log lacks

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(self.names_file.read_text().split())

    def full_name(self, flag: str) -> str:
        """As the engine's parser takes a flag: by a short name, or by any start that only one flag has."""
        name, dot, member = flag.partition(".")
        if name in self.short_flags:
            return self.short_flags[name] + dot + member
        negation = self.negation if dashed(name).startswith(self.negation) else ""
        start = dashed(name).removeprefix(negation)
        if start in self.names or len(start) < 3:
            return flag
        fitting = sorted(each for each in self.names if each.startswith(start))
        if not all(each.startswith(fitting[0]) for each in fitting):
            raise InputError(f"--{name} is the start of {', '.join(fitting[:4])}; write the flag in full")
        # Where the longer ones came later, such as data-parallel-size-local, the script was written for the shortest.
        return negation + fitting[0] + dot + member if fitting else flag

    def with_config(self, flags: dict[str, Any], read: Callable[[str], Mapping[str, Any]]) -> dict[str, Any]:
        """A command's flags, with those of the YAML file that it names. `read` finds a file by its path."""
        if "config" not in flags:
            return flags
        given = set(map(fold, flags))
        config = {self.full_name(name): value for name, value in read(str(flags.pop("config"))).items()}
        return flags | {name: value for name, value in config.items() if fold(name) not in given}

    def is_config(self, document: Mapping[str, Any]) -> bool:
        """Whether a YAML file can only be such a file of this engine's."""
        return False

    def role_of(self, flags: Options) -> str | None:
        """`prefill` or `decode`, where a flag that only this engine has says so."""
        return None

    @abstractmethod
    def read_role(self, server: Server, role: str, model: Model, gpu: Gpu, out: Translation) -> None:
        """The layout, the memory and the scheduler's settings. It must set the role's `workers` and `tp`."""

    @abstractmethod
    def read_tier(self, server: Server, role: str, rank_gpus: int, stores: Stores, tier: Translation) -> None:
        """The keys of [host] and [disk], or none if the role has no tier."""

    @abstractmethod
    def read_drafting(self, server: Server, model: Model, out: Translation) -> None:
        """The keys of [speculation], or none if the role does not draft."""

    @abstractmethod
    def read_front_end(self, server: Server, out: Translation) -> None:
        """The server's own front end, which takes requests in and tokenises them."""

    def publishes_events(self, server: Server) -> bool:
        """Whether it tells a router what it caches."""
        return bool(server.flags.table("kv-events-config"))

    def check_release(self, server: Server, role: str, out: Translation) -> None:  # noqa: B027
        """Flags whose meaning depends on `engine_version`, which is settled by now."""

    def logged_pool(self, figures: Mapping[str, str]) -> str | None:
        """A value of `kv_pool`, from the figures that `log_patterns` found."""
        return f"{figures['tokens']} logged tokens" if "tokens" in figures else None

    def logged_tp(self, tp: int, dp: int) -> int:
        """What its log calls the TP size of a worker with these settings."""
        return tp

    def read_log(self, figures: Mapping[str, str], role: str, out: Translation) -> None:  # noqa: B027
        """What a log says besides the pool."""


def choose_draft(method: str, traits: str, model: Model, out: Translation) -> None:
    """A drafter named `eagle3-gqa` wins over `eagle3` where the launch says `gqa` too."""
    method = "eagle3" if method.lower() == "eagle" else method.lower()
    if method not in ("mtp", "eagle3", "dspark", "dflash"):
        raise InputError(
            f"speculative decoding by {method} is not modelled; kvsim has MTP, EAGLE, DSpark and DFlash"
        )
    words = {method, *re.split(r"[\W_]", traits.lower())}
    fitting = [name for name, draft in model.drafts.items() if draft.method == method]
    named = [name for name in fitting if words.issuperset(name.split("-"))]
    if fitting:
        out.put("speculation.method", max(named, key=len) if named else fitting[0])
    else:
        stand_in = next(iter(model.drafts), "a drafter of one layer")
        out.warn(f"the catalog has no {method} drafter for {model.name}; {stand_in} stands in for it")
