"""Fitted efficiencies by system: the file that holds them, and the look-up that borrows where it has none."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kvsim._errors import InputError
from kvsim._fields import build, located, parse_list, parse_table, suggest
from kvsim._files import read_text
from kvsim._units import parse_number, parse_whole
from kvsim.catalog._gpu import Gpu
from kvsim.catalog._model import Model
from kvsim.simulation._borrowing import AttentionKind, System, borrowed_departure
from kvsim.simulation._efficiencies import BOUNDS, Efficiencies

VERSION = 1
SHIPPED = Path(__file__).parent / "data" / "calibration.toml"
_HEADER = "# Step-time efficiencies, written by `kvsim calibrate`. Name this file in [timing] calibration.\n"
_DIGITS = 4
_LABELS = tuple(label.name for label in fields(System))

# calibrated: this model, GPU and engine were measured. borrowed: the model was, elsewhere. roofline: never.
Basis = Literal["calibrated", "borrowed", "roofline"]


@dataclass(frozen=True)
class Calibration:
    """`fallback` gives the prior that `systems` were fitted from; without one it is the defaults."""

    systems: Mapping[System, Efficiencies]
    fallback: "Calibration | None" = None
    _borrowed: dict[System, Efficiencies] = field(default_factory=dict, init=False, repr=False, compare=False)

    def efficiencies(self, system: System) -> Efficiencies:
        if system in self.systems:
            return self.systems[system]
        if system not in self._borrowed:
            self._borrowed[system] = self._borrow(system)
        return self._borrowed[system]

    def _borrow(self, system: System) -> Efficiencies:
        log_times = self.prior(system).log_times()
        if self.systems:
            known = list(self.systems)
            departures = [self.systems[each].log_times() - self.prior(each).log_times() for each in known]
            log_times += borrowed_departure(system, known, np.array(departures))
        return Efficiencies.from_log_times(log_times)

    def prior(self, system: System) -> Efficiencies:
        return self.fallback.efficiencies(system) if self.fallback else Efficiencies()

    def basis(self, system: System) -> Basis:
        measured = [*self.systems, *(self.fallback.systems if self.fallback else ())]
        if system in measured:
            return "calibrated"
        return "borrowed" if any(each.model == system.model for each in measured) else "roofline"

    def to_toml(self) -> str:
        import tomli_w

        entries = [
            asdict(system) | {name: float(f"{value:.{_DIGITS}g}") for name, value in asdict(found).items()}
            for system, found in sorted(self.systems.items())
        ]
        tables = (f"\n[[systems]]\n{tomli_w.dumps(entry)}" for entry in entries)
        return f"{_HEADER}version = {VERSION}\n{''.join(tables)}"


def system_of(model: Model, gpu: Gpu, engine: str) -> System:
    attention: AttentionKind = "mla" if any(layers.latent_dim for layers in model.attention) else "gqa"
    if any(layers.top_k for layers in model.attention):
        attention = "sparse"
    return System(model.name, gpu.name, engine, attention, gpu.family)


@cache
def shipped_calibration() -> Calibration:
    return Calibration(_read_systems(SHIPPED))


def load_calibration(source: Calibration | str | Path | None) -> Calibration:
    """A user's file on top of the shipped calibration, or that alone."""
    if isinstance(source, Calibration):
        return source
    if source is None:
        return shipped_calibration()
    return Calibration(_read_systems(Path(source)), shipped_calibration())


def efficiencies_for(
    source: Calibration | str | Path | None, model: Model, gpu: Gpu, engine: str
) -> tuple[Efficiencies, Basis]:
    calibration, system = load_calibration(source), system_of(model, gpu, engine)
    return calibration.efficiencies(system), calibration.basis(system)


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Refuses to write a calibration over anything but an earlier one."""
    if os.path.isdir(path):
        raise InputError(f"{path}: is a folder. Name a file, such as mine.toml.")
    if (
        os.path.isfile(path)
        and os.path.getsize(path)
        and not re.search(r"(?m)^\[*systems\b", read_text(path))
    ):
        raise InputError(f"{path}: holds something other than a calibration. Name another file.")


def _read_systems(path: Path) -> dict[System, Efficiencies]:
    text = read_text(path)
    with located(str(path)):
        try:
            document = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"not TOML ({error}); write it again with `kvsim calibrate`") from None
        if "version" not in document or "systems" not in document:
            raise InputError("not a calibration: it needs `version` and `systems`; see `kvsim calibrate`")
        with located("version"):
            version = parse_whole(document["version"], least=1)
        if version > VERSION:
            raise InputError(
                f"calibration format {version} is newer than this kvsim's {VERSION}; upgrade kvsim"
            )
        _check_keys(document, ("version", "systems"))
        systems: dict[System, Efficiencies] = {}
        for number, entry in enumerate(parse_list(lambda entry: entry, document["systems"]), 1):
            with located(f"system {number}"):
                system, found = _read_entry(parse_table(entry))
                if any(astuple(system)[:3] == astuple(each)[:3] for each in systems):
                    raise InputError("repeats an earlier model, GPU and engine; keep one of them")
                systems[system] = found
        return systems


def _read_entry(entry: Mapping[str, Any]) -> tuple[System, Efficiencies]:
    _check_keys(entry, (*_LABELS, *BOUNDS))
    values = {}
    for name, (least, most) in BOUNDS.items():
        with located(name):
            values[name] = parse_number(entry[name])
            if not least <= values[name] <= most:
                raise InputError(f"expected {least:g} to {most:g}, not {values[name]:g}")
    return build(System, {name: entry[name] for name in _LABELS}), Efficiencies(**values)


def _check_keys(table: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in table:
        if key not in keys:
            raise InputError(f"unknown key {key}; {suggest(key, keys)}")
    if missing := [key for key in keys if key not in table]:
        raise InputError(f"add {', '.join(missing)}")
