"""What is asked of a deployment, and when it is sent.

What is asked is a `Trace`, from a file (sources.py) or from one of `GENERATORS` (base.py has their contract).
When it is sent is up to a driver, which `replay` chooses and sets up.
"""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

from kvsim.workload.agentx import AGENTX, AGENTX_256K
from kvsim.workload.base import WorkloadGenerator
from kvsim.workload.chat import CHAT
from kvsim.workload.fixed import FIXED
from kvsim.workload.rag import RAG

if TYPE_CHECKING:
    from kvsim.config.scenario import Scenario

GENERATORS: dict[str, WorkloadGenerator[Any]] = {
    each.name: each for each in (AGENTX, AGENTX_256K, CHAT, RAG, FIXED)
}

_SET_BY_SYNTHETIC_WORKLOADS = ("trace_block_size", "overflow", "output_tokens")


def generator_of(scenario: "Scenario") -> WorkloadGenerator[Any] | None:
    """None if the workload is a file."""
    return GENERATORS.get(scenario.workload.trace)


def mean_prompt_tokens(scenario: "Scenario") -> int | None:
    """Where the settings decide it."""
    generator = generator_of(scenario)
    return generator.mean_prompt_tokens(generator.settings_in(scenario)) if generator else None


def unused_settings(scenario: "Scenario") -> dict[str, str]:
    """The dotted keys that have no effect under the scenario's workload, each with the reason."""
    chosen = generator_of(scenario)
    unused: dict[str, str] = {}
    if chosen and chosen.kind == "synthetic":
        reason = f"[workload.{chosen.name}] sets the lengths"
        unused = {f"workload.{name}": reason for name in _SET_BY_SYNTHETIC_WORKLOADS}
        if "overflow" not in chosen.load_fields(chosen.settings_in(scenario), scenario.load):
            del unused["workload.overflow"]
    for generator in GENERATORS.values():
        if generator is chosen:
            reasons = generator.unused_settings(generator.settings_in(scenario))
        else:
            reasons = {
                each.name: f"workload.trace is not {generator.name}" for each in fields(generator.settings)
            }
        unused |= {f"{generator.table}.{name}": reason for name, reason in reasons.items()}
    return unused
