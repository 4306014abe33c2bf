"""Fitted coefficients: the shared ones, the factors on them, and the look-up for one system."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from kvsim.spec import PARTS, Vector
from kvsim.timing.borrowing import (
    BUILD_EFFECTS,
    DIRECTIONS,
    HARDWARE_EFFECTS,
    STEPS,
    SWEEP_EFFECT,
    USE_EFFECTS,
    Effect,
    System,
    Where,
)
from kvsim.timing.coefficients import FITTED, GUESSES, Coefficients, from_log_times, log_times

SHIPPED = Path(__file__).parent / "data" / "calibration.json"
EFFECTS = (*HARDWARE_EFFECTS, *USE_EFFECTS, *BUILD_EFFECTS)
AGENT_PROMPT_TOKENS = 64_000  # what a workload's prompts are taken for, unless their length is set
_REACH = 4  # runs speak for prompts up to this many times as long as their own
_LEFT_AFTER_MEASURING = 0.4  # of an effect's deviation
# The deviation for a GPU that was never timed, and again for its family.
_NEW_HARDWARE = dict.fromkeys((STEPS, *PARTS), 0.08)

# calibrated: this model, GPU and engine were measured, in prefill and decode, on prompts nearly as long.
# borrowed: the model was measured, but otherwise. roofline: it never was.
Basis = Literal["calibrated", "borrowed", "roofline"]
Covariance = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Measured:
    """A system that a fit had runs of."""

    model: str
    gpu: str
    engine: str
    prompt_tokens: int  # the longest mean prompt of its runs; 0 unless they timed both prefill and decode
    precision: str = ""
    parallelism: str = ""  # of its runs, as in `System`; empty: any
    workload: str = ""
    # A user's own are kept whole, so that they outlast a change in the shipped ones.
    coefficients: Coefficients | None = None
    covariance: Covariance | None = None  # of the log times of the `PARTS`
    # False: its time for a token was fitted as a delay, with no limit on the rate.
    front_end_queues: bool = True

    @property
    def name(self) -> tuple[str, str, str]:
        return self.model, self.gpu, self.engine


@dataclass(frozen=True, eq=False)
class Calibration:
    """A user's lies on top of the shipped one, its `base`, and has no `shared` coefficients."""

    shared: Coefficients = field(default_factory=lambda: GUESSES)
    factors: Mapping[Where, Mapping[str, float]] = field(default_factory=dict)  # on times
    systems: Sequence[Measured] = ()
    base: "Calibration | None" = None

    def own(self, system: System) -> Measured | None:
        """The entry that holds the system's coefficients; one of its own precision, if there are several."""
        entries = [each for each in self.systems if each.name == system.name and each.coefficients]
        return max(entries, key=lambda each: each.precision == system.precision, default=None)

    def coefficients(self, system: System) -> Coefficients:
        entry = self.own(system)
        if not (entry and entry.coefficients):
            return from_log_times(self.log_times(system))
        fitted = replace(
            system,
            parallelism=entry.parallelism or system.parallelism,
            workload=entry.workload or system.workload,
        )
        if fitted == system:
            return entry.coefficients
        # Another use differs from the measured one as it does in the shipped calibration.
        moved = from_log_times(
            log_times(entry.coefficients) + self.log_times(system) - self.log_times(fitted)
        )
        return {**entry.coefficients, **{name: moved[name] for name in FITTED}}

    def log_times(self, system: System) -> Vector:
        times, labels = self.base.log_times(system) if self.base else log_times(self.shared), system.labels
        for effect in EFFECTS:
            if factors := self.factors.get(effect.where(labels) or ()):
                times = times + np.log(list(factors.values())) @ [DIRECTIONS[name] for name in factors]
        return times

    def basis(self, system: System, prompt_tokens: int = AGENT_PROMPT_TOKENS) -> Basis:
        measured = [each for each in self._measured() if each.model == system.model]
        entry = self.own(system)
        behind = [entry] if entry else [each for each in measured if each.name == system.name]
        if any(_REACH * each.prompt_tokens >= prompt_tokens for each in behind):
            return "calibrated"
        return "borrowed" if measured else "roofline"

    def _left_of(self, effect: Effect, system: System, prompt_tokens: int) -> dict[str, float]:
        """What is still unknown of an effect. Runs on short prompts say nothing of attention."""
        layers = (self, self.base) if self.base else (self,)
        if not any(effect.where(system.labels) in layer.factors for layer in layers):
            return dict(effect.deviations)
        shared = slice(1 if effect.labels == ("architecture",) else 3)
        longest = max(
            (each.prompt_tokens for each in self._measured() if each.name[shared] == system.name[shared]),
            default=0,
        )
        return {
            name: deviation
            * (1 if "attention" in name and _REACH * longest < prompt_tokens else _LEFT_AFTER_MEASURING)
            for name, deviation in effect.deviations.items()
        }

    def unknown(self, system: System, prompt_tokens: int = AGENT_PROMPT_TOKENS) -> dict[str, float]:
        """How far the system's log times may be from those of its coefficients: of all steps, and of each part."""
        left = [
            SWEEP_EFFECT.deviations,
            *(self._left_of(each, system, prompt_tokens) for each in BUILD_EFFECTS),
        ]
        known = (self.base or self).factors
        left += [
            _NEW_HARDWARE
            for labels in ("gpu_family", "gpu")
            if ((labels, system.labels[labels]),) not in known
        ]
        total = {name: math.hypot(*(each.get(name, 0) for each in left)) for name in SWEEP_EFFECT.deviations}
        total["front_end"] = math.hypot(total["front_end"], total["python_token_us"])
        return {name: total[name] for name in (STEPS, *PARTS)}

    def covariance(self, system: System, prompt_tokens: int = AGENT_PROMPT_TOKENS) -> Vector:
        """Of the log times of the `PARTS`."""
        entry = self.own(system)
        if entry and entry.covariance:
            return np.array(entry.covariance)
        return part_covariance(self.unknown(system, prompt_tokens))

    def _measured(self) -> list[Measured]:
        return [*self.systems, *(self.base.systems if self.base else ())]

    def to_json(self) -> str:
        """The form of the shipped one, which every run reads: JSON parses faster than TOML."""
        tables: dict[str, list[object]] = {
            "factors": [
                {"where": dict(where), **rounded(each)} for where, each in sorted(self.factors.items())
            ],
            "systems": [[*each.name, each.prompt_tokens] for each in self.systems],
        }
        lines = (
            f'"{name}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]" for name, rows in tables.items()
        )
        return f'{{"shared": {json.dumps(rounded(self.shared), indent=1)},\n' + ",\n".join(lines) + "}\n"


def part_covariance(deviations: Mapping[str, float]) -> Vector:
    is_step = np.array([part != "front_end" for part in PARTS])
    return deviations[STEPS] ** 2 * np.outer(is_step, is_step) + np.diag(
        [deviations[part] ** 2 for part in PARTS]
    )


def rounded(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.4g}") for name, value in values.items()}


@cache
def shipped_calibration() -> Calibration:
    document = json.loads(SHIPPED.read_bytes())
    factors = {tuple(each.pop("where").items()): each for each in document["factors"]}
    return Calibration(document["shared"], factors, [Measured(*each) for each in document["systems"]])


def load_calibration(source: Calibration | str | Path | None) -> Calibration:
    """A user's file on top of the shipped calibration, or that alone."""
    if isinstance(source, Calibration):
        return source
    if source is None:
        return shipped_calibration()
    from kvsim.timing.calibration_file import read_calibration

    return read_calibration(Path(source))
