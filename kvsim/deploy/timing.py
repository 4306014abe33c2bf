"""A scenario's step costs, its front end, and how far to trust them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from kvsim.engines.role import RoleConfig
from kvsim.spec import Spread, StepCosts
from kvsim.timing.borrowing import System, architecture_of, attention_of
from kvsim.timing.calibration import AGENT_PROMPT_TOKENS, Basis, Calibration
from kvsim.timing.coefficients import Coefficients
from kvsim.timing.pipeline import pipelined
from kvsim.timing.roofline import Layout, step_costs
from kvsim.workload import mean_prompt_tokens

_RUST_THREADS = 16
_TUNED_PROCESSES = 8
_UNLIMITED_PROCESSES = 256
_WORKING_SET_DEVIATION = 0.08  # on a log scale, between the real workload's and the replayed one's
_DERIVED_POOL_DEVIATION = 0.05  # of the memory arithmetic

# The points of a study mostly share their system. A calibration counts by its identity, and never changes.
_coefficients = lru_cache(maxsize=64)(Calibration.coefficients)
_covariance = lru_cache(maxsize=64)(Calibration.covariance)
_basis = lru_cache(maxsize=64)(Calibration.basis)


@dataclass(frozen=True)
class Timing:
    """Of all roles."""

    roles: tuple[RoleConfig, ...]
    calibration: Calibration

    @cached_property
    def system(self) -> System:
        scenario, precision = self.roles[0].scenario, self.roles[0].checkpoint.precision
        return System(
            model=scenario.model.name,
            gpu=scenario.gpu.name,
            engine=scenario.engine,
            architecture=architecture_of(scenario.model),
            gpu_family=scenario.gpu.family,
            precision=precision.experts,
            release=self.roles[0].rules.version,
            parallelism="dp" if any(role.settings.dp > 1 for role in self.roles) else "tp",
            workload="fixed" if self.prompt_tokens else "sessions",
            is_front_end_known=scenario.timing.front_end != "unknown",
            attention=attention_of(scenario.model),
        )

    @cached_property
    def coefficients(self) -> Coefficients:
        return _coefficients(self.calibration, self.system)

    @cached_property
    def prompt_tokens(self) -> int | None:
        """Their mean, where the scenario sets it."""
        return mean_prompt_tokens(self.roles[0].scenario)

    @property
    def basis(self) -> Basis:
        return _basis(self.calibration, self.system, self.prompt_tokens or AGENT_PROMPT_TOKENS)

    @cached_property
    def spread(self) -> Spread:
        covariance = _covariance(self.calibration, self.system, self.prompt_tokens or AGENT_PROMPT_TOKENS)
        pool = math.hypot(
            _WORKING_SET_DEVIATION, 0 if self.roles[0].settings.kv_pool else _DERIVED_POOL_DEVIATION
        )
        return Spread(tuple(map(tuple, covariance.tolist())), pool, _WORKING_SET_DEVIATION)

    def costs(self, role: RoleConfig, coefficients: Coefficients | None = None) -> StepCosts:
        checkpoint = role.checkpoint
        layout = Layout(
            precision=checkpoint.precision,
            cache=role.cache,
            parallelism=replace(role.parallelism, pp=1),
            draft=checkpoint.draft,
            draft_tokens=checkpoint.draft_tokens,
            decoder_replay=role.decoder_replay,
            front_end="rust" if role.scenario.timing.front_end == "rust" else "python",
            prompt_tokens=self.prompt_tokens,
        )
        # Windows bound what is read, even where all their KV is kept.
        model = role.model if role.has_idle_window else role.scenario.model
        costs = step_costs(model, role.gpu, layout, coefficients or self.coefficients)
        return pipelined(costs, model, role.gpu, role.parallelism, role.engine.micro_batch_tokens(role))

    def front_end_processes(self, role: RoleConfig) -> int:
        """Of one worker."""
        asked, entry = role.scenario.timing, self.calibration.own(self.system)
        if entry and not entry.front_end_queues:
            default = _UNLIMITED_PROCESSES
        elif asked.front_end == "rust":
            default = _RUST_THREADS
        else:
            least = _TUNED_PROCESSES if asked.front_end == "unknown" else 1
            default = max(role.engine.default_front_end_processes(role), least)
        return role.log.fill("timing.front_end_processes", asked.front_end_processes, default)
