"""A scenario at one load, with a workload for each of its seeds, and the members of its ensemble."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kvsim.config.scenario import Scenario
from kvsim.deploy.deploy import ResolvedDeployment
from kvsim.simulation.job import Job
from kvsim.simulation.perturbation import perturbed
from kvsim.spec import LoadSpec
from kvsim.trace.trace import Trace
from kvsim.util.units import Size
from kvsim.workload.replay.drivers import complete_spec

DEFAULT_MEMBERS = 8
_MEMBERS_PER_DRAW = 3  # a draw of the stand-in costs as much as dozens of small runs
_MEMBER_DURATION_SHARE = 0.25  # of a duration that kvsim chose to make one run steady
_LEAST_MEMBER_DURATION_S = 3600.0
_as_json = json.JSONEncoder(sort_keys=True).encode


def member_draws(members: int) -> int:
    """How many draws of a generated workload an ensemble shares, from the scenario's seed up."""
    return math.ceil(members / _MEMBERS_PER_DRAW)


def member_jobs(
    deployed: ResolvedDeployment, spec: LoadSpec, draws: Sequence[Trace], members: int
) -> tuple[Job, ...]:
    """Each member has its own step times, pools, and seed for the driver and the routers."""
    if members and spec.duration_s is None and (full := complete_spec(draws[0], spec)).driver == "sessions":
        assert full.duration_s
        shorter_s = max(full.duration_s * _MEMBER_DURATION_SHARE, _LEAST_MEMBER_DURATION_S)
        spec = replace(spec, duration_s=min(shorter_s, full.duration_s))
    return tuple(
        Job(
            perturbed(deployed.deployment, deployed.spread, member, members),
            replace(spec, seed=spec.seed + 1 + member),
            draws[member % len(draws)],
        )
        for member in range(members)
    )


@dataclass(frozen=True, eq=False)
class Point:
    name: str
    scenario: Scenario
    deployed: ResolvedDeployment
    traces: tuple[Trace, ...]  # one for each seed, from the scenario's up
    varied: Mapping[str, Any] = field(default_factory=dict)  # in canonical form
    ensemble: int = 0
    draws: tuple[Trace, ...] = ()  # that the members share

    @cached_property
    def jobs(self) -> tuple[Job, ...]:
        spec = self.scenario.load_spec()
        return tuple(
            Job(self.deployed.deployment, replace(spec, seed=spec.seed + index), trace)
            for index, trace in enumerate(self.traces)
        )

    @cached_property
    def members(self) -> tuple[Job, ...]:
        return member_jobs(self.deployed, self.jobs[0].spec, self.draws, self.ensemble)

    @cached_property
    def setting_texts(self) -> list[tuple[str, str]]:
        """Each key with its value as JSON, in the order of the keys."""
        settings = self.scenario.plain_settings()
        return [(key, _as_json(settings[key])) for key in sorted(settings)]

    @property
    def warnings(self) -> list[str]:
        """Those of the inputs."""
        trace = self.traces[0]
        return [*(f"{trace.name}: {note}." for note in trace._origin.notes), *self.deployed.warnings]

    @property
    def question(self) -> list[object]:
        """What was asked, as plain data."""
        fingerprints = [trace.fingerprint for trace in self.traces]
        return [self.name, self.scenario.plain_settings(), fingerprints, self.ensemble]

    def labels(self) -> dict[str, Any]:
        """What a result says about its own making."""
        trace, host = self.traces[0], self.scenario.host
        return {
            "gpus": self.deployed.deployment.gpus,
            "host_bytes": Size(
                self.deployed.host_bytes, getattr(host.size or host.size_per_rank, "prefix", "")
            ),
            "disk_bytes": Size(self.deployed.disk_bytes, getattr(self.scenario.disk.size, "prefix", "")),
            "trace": trace.name,
            "workload": trace._kind,
            "driver": self.jobs[0].driver,
            "timing": self.deployed.timing_basis,
            "seed": self.scenario.workload.seed,
            "seeds": len(self.traces),
        }
