"""The engine versions whose rules are known, as switches and defaults."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from kvsim.scenario._notes import Notes
from kvsim.scenario._scenario import Scenario

ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
VERSIONS = {"vllm": ("0.27", "0.35"), "sglang": ("0.5", "1.0")}
# The first version that is nearer to the newer one.
_MIDPOINTS = {"vllm": (0, 31), "sglang": (0, 8)}
NEWER_RULES_FROM = date(2026, 10, 1)  # the same for builds that have only a date, of either engine

# Each switch in the older and in the newer version.
SWITCHES = {
    "vllm": {
        "drop_last_block": (True, False),
        "key_covers_next_token": (False, True),
        "dcp_sub_block_hits": (False, True),
        "dcp_implies_match_unit": (False, True),
        "mid_chunk_checkpoint": (False, True),
        "threshold_spares_lone_request": (False, True),
        "interval_needs_dp": (True, False),
        "keeps_aligned_end": (False, True),
        "retires_old_states": (False, True),
        "host_refresh_on_hit": (False, True),
        "host_evicts_tail_first": (False, True),
        "host_stores_last_step": (False, True),
        "host_continues_attention_hit": (True, False),
        "lazy_scans_from_front": (False, True),
    },
    "sglang": {
        "write_back_reclaims_copies": (False, True),
        "spare_page": (True, True),
        "decode_spare_page": (True, True),
        "frees_window_in_prefill": (False, True),
        "keeps_window_at_forks": (False, True),
        "keeps_state_every_chunk": (True, False),
        "refreshes_waiting": (False, True),
        "reserves_whole_output": (False, True),
        "index_keys_in_every_layer": (True, False),
    },
}
_READ_BY_DEPLOY = (
    "drop_last_block",
    "key_covers_next_token",
    "dcp_sub_block_hits",
    "dcp_implies_match_unit",
    "mid_chunk_checkpoint",
    "index_keys_in_every_layer",
)


@dataclass(frozen=True)
class EngineRules:
    is_newer: bool
    switches: dict[str, bool]

    @property
    def core_switches(self) -> dict[str, Any]:
        """Those that the core's options take as they are, under the same names."""
        return {name: value for name, value in self.switches.items() if name not in _READ_BY_DEPLOY}


def engine_rules(scenario: Scenario, notes: Notes) -> EngineRules:
    engine = scenario.engine
    older, newer = VERSIONS[engine]
    asked = notes.fill("engine_version", scenario.engine_version, newer)
    is_newer = tuple(map(int, asked.split("."))) >= _MIDPOINTS[engine]
    version = newer if is_newer else older
    if asked != version:
        notes.warn(
            "engine_version",
            f"{ENGINE_NAMES[engine]} {asked} runs by the rules of {version}, the nearer of {older} and {newer};"
            " [switches] changes single ones",
        )
    if scenario.model.family == "deepseek-v4.1" and not is_newer:
        notes.warn("engine_version", f"{version} cannot run {scenario.model.name}; its paging is {newer}'s")
    switches = {
        name: notes.fill(f"switches.{name}", getattr(scenario.switches, name), values[is_newer])
        for name, values in SWITCHES[engine].items()
    }
    return EngineRules(is_newer, switches)
