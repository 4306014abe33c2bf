"""What a workload generator provides.

A generator says what is asked: the requests, their lengths and the prefixes that they share. A driver decides when
each is sent. Every command that reads a scenario imports the generators, so they import numpy and the kernels only
inside `generate`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from kvsim.spec import LoadSpec, OfferedLoad
from kvsim.util.limits import MAX_TRACE_REQUESTS

if TYPE_CHECKING:
    from kvsim.config.scenario import Scenario
    from kvsim.trace.trace import Trace

S = TypeVar("S")

MAX_WARMUP_REQUESTS = 200_000
"""The most that a generator asks for by default."""


@dataclass(frozen=True)
class NoSettings:
    """The settings of a generator that has no table."""


def requests_at_rate(spec: LoadSpec) -> int:
    """Enough lone requests for a run. Unless their number is stated, nearby rates get the same, and share a trace."""
    from kvsim.workload.replay.arrivals import lone_requests

    needed = lone_requests(spec)
    return needed if spec.requests else min(1 << (needed - 1).bit_length(), MAX_TRACE_REQUESTS)


@dataclass(frozen=True, eq=False)
class WorkloadGenerator(Generic[S]):
    name: str
    """The value of `workload.trace` that picks it."""
    description: str
    """One line, for `kvsim list`."""
    settings: type[S]
    """A frozen dataclass with a default for each field. The fields are the keys of [workload.NAME]."""
    generate: Callable[[S, int], "Trace"]
    """From the settings and a seed. Equal arguments must give traces of equal fingerprints."""
    kind: Literal["synthetic", "stand-in"] = "synthetic"
    """A synthetic workload has the lengths that its settings state. A stand-in is replayed like a recording."""
    load_fields: Callable[[S, OfferedLoad], Mapping[str, Any]] = lambda settings, load: {}
    """The fields of the `LoadSpec` that the generator decides, such as `warmup_requests`."""
    at_load: Callable[[S, LoadSpec], S] | None = None
    """Makes absolute the settings that are relative to the load. `generate` gets the result."""
    has_default_trace: bool = True
    """Whether its name alone stands for a trace, as in `kvsim curve`: the one that its default settings give."""
    mean_prompt_tokens: Callable[[S], int | None] = lambda settings: None
    """For choosing step times before any trace is made. None stands for the long prompts of agents."""
    unused_settings: Callable[[S], Mapping[str, str]] = lambda settings: {}
    """The fields that the others leave without effect, each with the reason."""
    always_shown: tuple[str, ...] = ()
    """The fields that `kvsim show` prints even at their defaults."""
    max_context_tokens: int | None = None
    """The most input and output tokens of one request, if that is bounded whatever the settings."""

    @property
    def table(self) -> str | None:
        return None if self.settings is NoSettings else f"workload.{self.name}"

    def settings_in(self, scenario: "Scenario") -> S:
        prefix, given = f"{self.table}.", scenario.settings
        return self.settings(
            **{key.removeprefix(prefix): given[key] for key in given if key.startswith(prefix)}
        )
