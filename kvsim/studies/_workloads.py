"""The traces of a study."""

import os
from collections.abc import Mapping
from typing import Any

from kvsim._fields import parse_table
from kvsim.config.workload import FIXED
from kvsim.scenario._layers import Source
from kvsim.scenario._resolve import resolve
from kvsim.scenario._scenario import Scenario
from kvsim.trace._fixed import generate
from kvsim.trace._load import load_trace
from kvsim.trace._stand_in import STAND_INS
from kvsim.trace._trace import Trace


def scenario_trace(scenario: Scenario, seed: int, skip_bad: bool = False) -> Trace:
    """The scenario's workload: a draw of the fixed-length one or of a stand-in, or a file."""
    workload = scenario.workload
    if workload.trace == FIXED:
        return generate(scenario.fixed, seed, scenario.concurrency)
    return load_trace(workload.trace, block_size=workload.trace_block_size, skip_bad=skip_bad, seed=seed)


def trace_key(scenario: Scenario, seed: int) -> tuple[Any, ...]:
    """Equal where `scenario_trace` gives equal traces."""
    workload = scenario.workload
    if workload.trace == FIXED:
        return FIXED, scenario.fixed, scenario.concurrency, seed
    return workload.trace, workload.trace_block_size, seed if workload.trace in STAND_INS else None


class Workloads:
    """Loads each trace once. A `trace` that is an object, not a path, stands in for every scenario's own."""

    def __init__(self, trace: Any = None, block_size: int | None = None, skip_bad: bool = False) -> None:
        is_named = trace is None or isinstance(trace, str | os.PathLike)
        self.given = None if is_named else load_trace(trace, block_size=block_size, skip_bad=skip_bad)
        self.skip_bad = skip_bad
        self._settings = {"workload.trace_block_size": block_size} if block_size is not None else {}
        self.path = os.fspath(trace) if is_named and trace is not None else None
        self._loaded: dict[tuple[Any, ...], Trace] = {}

    def resolve(
        self,
        source: Source,
        concurrency: int | None,
        settings: Mapping[str, Any] | None,
        varied: Mapping[str, Any] | None = None,
    ) -> Scenario:
        settings = {**parse_table(settings or {}), **self._settings}
        return resolve(source, concurrency=concurrency, trace=self.path, settings=settings, varied=varied)

    def traces(self, scenario: Scenario, seeds: int) -> tuple[Trace, ...]:
        return tuple(self._trace(scenario, scenario.workload.seed + index) for index in range(seeds))

    def _trace(self, scenario: Scenario, seed: int) -> Trace:
        if self.given is not None:
            return self.given
        key = trace_key(scenario, seed)
        if key not in self._loaded:
            self._loaded[key] = scenario_trace(scenario, seed, self.skip_bad)
        return self._loaded[key]
