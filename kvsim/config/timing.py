"""[timing]: where step times come from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TimingSettings:
    calibration: str | None = None
