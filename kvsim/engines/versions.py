"""The engines' releases whose source was read, and the one in which each rule changed."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from kvsim.config.scenario import Scenario
from kvsim.engines.log import DeployLog

ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
# The day on which each wheel was built. "0.5" stands for SGLang 0.5.16.
RELEASES = {
    "vllm": {
        "0.27": date(2026, 8, 11),
        "0.28": date(2026, 8, 25),
        "0.29": date(2026, 9, 9),
        "0.30": date(2026, 9, 22),
        "0.31": date(2026, 10, 3),
        "0.32": date(2026, 10, 17),
        "0.33": date(2026, 11, 1),
        "0.34": date(2026, 11, 16),
        "0.35": date(2026, 12, 8),
    },
    "sglang": {
        "0.5": date(2026, 7, 25),
        "0.5.17": date(2026, 8, 8),
        "0.5.18": date(2026, 8, 21),
        "0.5.19": date(2026, 9, 4),
        "0.5.20": date(2026, 9, 18),
        "0.5.21": date(2026, 10, 1),
        "0.5.22": date(2026, 10, 15),
        "0.5.23": date(2026, 10, 30),
        "1.0": date(2026, 12, 19),
    },
}
VERSIONS = {engine: (next(iter(known)), next(reversed(known))) for engine, known in RELEASES.items()}
_FIRST_WITH_FAMILY = {("vllm", "deepseek-v4.1"): "0.30", ("sglang", "deepseek-v4.1"): "0.5.21"}


@dataclass(frozen=True)
class Change:
    """A switch has `value` from `release` on, and the opposite before."""

    value: bool
    release: str = "0"


SWITCHES = {
    "vllm": {
        "drop_last_block": Change(False, "0.33"),
        "checkpoints_before_drop": Change(True, "0.30"),
        "key_covers_next_token": Change(True, "0.33"),
        "dcp_sub_block_hits": Change(True, "0.29"),
        "dcp_implies_match_unit": Change(True, "0.29"),
        "mid_chunk_checkpoint": Change(True, "0.29"),
        "threshold_spares_lone_request": Change(True, "0.31"),
        "interval_needs_dp": Change(False, "0.33"),
        "keeps_aligned_end": Change(True, "0.35"),
        "retires_old_states": Change(True, "0.35"),
        "host_refresh_on_hit": Change(True, "0.34"),
        "host_evicts_tail_first": Change(True, "0.35"),
        "host_stores_last_step": Change(True, "0.30"),
        "host_continues_attention_hit": Change(False, "0.28"),
        "lazy_scans_from_front": Change(True, "0.34"),
        "lmcache_skips_retried": Change(False, "0.32"),  # LMCache 0.5.6 came out two days before it
    },
    "sglang": {
        "write_back_reclaims_copies": Change(True, "0.5.18"),
        "spare_page": Change(True),
        "decode_spare_page": Change(True),
        "frees_window_in_prefill": Change(True, "0.5.18"),
        "keeps_window_at_forks": Change(True, "0.5.20"),
        "inserts_past_fork": Change(True, "1.0"),
        "keeps_state_every_chunk": Change(False, "1.0"),
        "refreshes_waiting": Change(True, "0.5.22"),
        "looks_up_when_spent": Change(False, "0.5.23"),
        "reserves_whole_output": Change(True, "1.0"),
        "index_keys_in_every_layer": Change(False, "0.5.18"),
    },
}
_READ_BY_DEPLOY = (
    "drop_last_block",
    "key_covers_next_token",
    "dcp_sub_block_hits",
    "dcp_implies_match_unit",
    "mid_chunk_checkpoint",
    "lmcache_skips_retried",
    "index_keys_in_every_layer",
)


def version_number(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _first_release(engine: str, family: str) -> str:
    return _FIRST_WITH_FAMILY.get((engine, family), VERSIONS[engine][0])


def release_at(engine: str, built: date, family: str = "standard") -> str:
    """For a build that has only a date: the nearest release that can run the model's family."""
    first = version_number(_first_release(engine, family))
    able = (release for release in RELEASES[engine] if version_number(release) >= first)
    return min(able, key=lambda release: abs(RELEASES[engine][release] - built))


def switches_of(engine: str, version: str) -> dict[str, bool]:
    return {
        name: change.value == (version_number(version) >= version_number(change.release))
        for name, change in SWITCHES[engine].items()
    }


@dataclass(frozen=True)
class EngineRules:
    release: str
    switches: dict[str, bool]

    def since(self, release: str) -> bool:
        return version_number(self.release) >= version_number(release)

    @property
    def core_switches(self) -> dict[str, Any]:
        """Those that the core's options take as they are, under the same names."""
        return {name: value for name, value in self.switches.items() if name not in _READ_BY_DEPLOY}


def engine_rules(scenario: Scenario, notes: DeployLog) -> EngineRules:
    engine, model = scenario.engine, scenario.model
    oldest, newest = VERSIONS[engine]
    asked = notes.fill("engine_version", scenario.engine_version, newest)
    earlier = [release for release in RELEASES[engine] if version_number(release) <= version_number(asked)]
    release = earlier[-1] if earlier else oldest
    if asked not in (release, "0.5.16"):
        notes.warn(
            "engine_version",
            f"{ENGINE_NAMES[engine]} {asked} runs by the rules of {release}, as only those of {oldest} to {newest}"
            " are known; [switches] changes single ones",
        )
    if version_number(release) < version_number(first := _first_release(engine, model.family)):
        notes.warn("engine_version", f"{release} cannot run {model.name}; its paging is {first}'s")
    switches = {
        name: notes.fill(f"switches.{name}", getattr(scenario.switches, name), value)
        for name, value in switches_of(engine, release).items()
    }
    return EngineRules(release, switches)
