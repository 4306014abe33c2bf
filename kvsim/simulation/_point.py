"""A scenario at one concurrency, with a workload for each of its seeds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kvsim.scenario._deploy import Deployed
from kvsim.scenario._scenario import Scenario
from kvsim.simulation._job import Job
from kvsim.trace._trace import Trace


@dataclass(frozen=True, eq=False)
class Point:
    name: str
    scenario: Scenario
    deployed: Deployed
    traces: tuple[Trace, ...]  # one for each seed, from the scenario's up
    varied: Mapping[str, Any] = field(default_factory=dict)  # in canonical form

    @cached_property
    def jobs(self) -> tuple[Job, ...]:
        spec = self.scenario.load_spec()
        return tuple(
            Job(self.deployed.deployment, replace(spec, seed=spec.seed + index), trace)
            for index, trace in enumerate(self.traces)
        )

    def labels(self) -> dict[str, Any]:
        """What a result says about its own making."""
        trace = self.traces[0]
        return {
            "gpus": self.deployed.deployment.gpus,
            "host_bytes": self.deployed.host_bytes,
            "trace": trace.name,
            "workload": "stand-in" if trace.stand_in else "real",
            "timing": self.deployed.timing_basis,
            "seed": self.scenario.workload.seed,
            "seeds": len(self.traces),
        }
