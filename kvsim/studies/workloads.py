"""The traces of a study."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kvsim.config.scenario import Scenario
from kvsim.scenario.resolve import concurrencies, rates, resolve
from kvsim.scenario.sources import Source
from kvsim.spec import ClosedLoad, OfferedLoad, OpenLoad
from kvsim.trace.sessions import has_one_clock
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError
from kvsim.util.fields import parse_table
from kvsim.util.limits import MAX_TRACE_REQUESTS
from kvsim.util.once import Once
from kvsim.workload import generator_of
from kvsim.workload.base import WorkloadGenerator
from kvsim.workload.sources import load_trace


def scenario_trace(scenario: Scenario, seed: int, skip_bad: bool = False, given: Any = None) -> Trace:
    """The scenario's workload, a generator's draw or a file; or else `given`."""
    workload, generator = scenario.workload, generator_of(scenario)
    source = workload.trace if given is None else given
    if generator and given is None:
        source = generator.generate(_generator_settings(generator, scenario), seed)
        if generator.kind == "synthetic":
            return source
    trace = load_trace(source, block_size=workload.trace_block_size, skip_bad=skip_bad)
    if not workload.output_tokens and not trace._requests.output_tokens.any():
        raise InputError(
            f"{trace.name}: has no output lengths, so it cannot be timed or priced. Add them to its records, "
            "or state one, as in --set workload.output_tokens=400. `kvsim curve` needs none."
        )
    return trace


def trace_key(scenario: Scenario, seed: int) -> tuple[Any, ...]:
    """Equal where `scenario_trace` gives equal traces."""
    generator = generator_of(scenario)
    draw = (seed, _generator_settings(generator, scenario)) if generator else ()
    return scenario.workload.trace, *draw, *_read_options(scenario)


def _generator_settings(generator: WorkloadGenerator[Any], scenario: Scenario) -> Any:
    settings = generator.settings_in(scenario)
    return generator.at_load(settings, scenario.load_spec()) if generator.at_load else settings


def _read_options(scenario: Scenario) -> tuple[Any, ...]:
    return scenario.workload.trace_block_size, bool(scenario.workload.output_tokens)


class Workloads:
    """Loads each trace once. A `trace` that is an object, not a path, stands in for every scenario's own."""

    def __init__(self, trace: Any = None, block_size: int | None = None, skip_bad: bool = False) -> None:
        is_named = trace is None or isinstance(trace, str | os.PathLike)
        self.given = None if is_named else trace  # a `Trace`, or a table
        self.skip_bad = skip_bad
        self._settings = {"workload.trace_block_size": block_size} if block_size is not None else {}
        self.path = os.fspath(trace) if is_named and trace is not None else None
        self._loaded = Once[Trace]()

    def resolve(
        self,
        source: Source,
        load: OfferedLoad | None,
        settings: Mapping[str, Any] | None,
        varied: Mapping[str, Any] | None = None,
    ) -> Scenario:
        """Unless `load` has a concurrency or a rate, the scenario's first holds.

        A concurrency that was chosen for a built-in trace yields to this trace's timestamps.
        """
        concurrency, rate = (load.concurrency, load.rate) if load else (None, None)
        settings = {**parse_table(settings or {}), **self._settings}
        scenario = resolve(
            source, concurrency=concurrency, rate=rate, trace=self.path, settings=settings, varied=varied
        )
        if not self._trace_sent_by_time(scenario):
            return scenario
        settings["workload.driver"] = "open-loop"
        return resolve(source, trace=self.path, settings=settings, varied=varied)

    def loads(self, source: Source, settings: Mapping[str, Any] | None) -> tuple[OfferedLoad, ...]:
        """The loads at which a scenario runs when the user gives none."""
        if listed_rates := rates(source, settings):
            return tuple(map(OpenLoad, listed_rates))
        listed = () if self.is_open(source, settings) else concurrencies(source, settings)
        return tuple(map(ClosedLoad, listed)) or (OpenLoad(),)

    def is_open(
        self,
        source: Source,
        settings: Mapping[str, Any] | None,
        varied: Mapping[str, Any] | None = None,
        *,
        sizing: bool = False,
    ) -> bool:
        """Whether timestamps set the load when the user gives no concurrency.

        With `sizing` the question is how many sessions fit, so a trace that has sessions plays them instead.
        """
        settings = {**parse_table(settings or {}), **self._settings}
        scenario = resolve(source, trace=self.path, settings=settings, varied=varied)
        trace = self._trace_sent_by_time(scenario)
        is_chosen = scenario.workload.driver == "open-loop" and scenario.rate is None
        return is_chosen or (trace is not None and not (sizing and trace._sessions))

    def traces(self, scenario: Scenario, seeds: int) -> tuple[Trace, ...]:
        first_seed = scenario.workload.seed
        is_drawn = self.given is None and generator_of(scenario)
        if (
            is_drawn
            and seeds > 1
            and seeds * (requests := len(self._trace(scenario, first_seed))) > MAX_TRACE_REQUESTS
        ):
            raise InputError(
                f"{seeds} draws of {requests:,} requests are over the limit of {MAX_TRACE_REQUESTS:,} in all. "
                "Lower --seeds or --ensemble, or generate fewer requests."
            )
        return tuple(self._trace(scenario, first_seed + index) for index in range(seeds))

    def _trace_sent_by_time(self, scenario: Scenario) -> Trace | None:
        """The trace, if it is a server's log and the concurrency was chosen for a built-in one."""
        workload = scenario.workload
        is_own = self.given is not None or generator_of(scenario) is None
        if is_own and workload.driver == "auto" and scenario.has_built_in_load:
            with suppress(InputError):  # each point reports a trace that cannot be read
                trace = self._trace(scenario, workload.seed)
                if has_one_clock(trace):
                    return trace
        return None

    def _trace(self, scenario: Scenario, seed: int) -> Trace:
        key = trace_key(scenario, seed) if self.given is None else _read_options(scenario)
        return self._loaded.get(key, lambda: scenario_trace(scenario, seed, self.skip_bad, self.given))
