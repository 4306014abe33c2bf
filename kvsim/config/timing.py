"""[timing]: where step times come from, and the front end before the scheduler."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from kvsim.util.units import parse_whole


@dataclass(frozen=True)
class TimingSettings:
    calibration: str | None = None
    front_end: Literal["python", "rust"] = "python"
    front_end_processes: Annotated[int, partial(parse_whole, least=1, most=256)] | None = None  # of a worker
