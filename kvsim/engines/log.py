"""What `deploy` writes down as it works: warnings, the defaults that it filled in, and its arithmetic."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from kvsim.util.units import format_gib

T = TypeVar("T")


@dataclass(frozen=True)
class Derivation:
    """One line of arithmetic."""

    section: str  # a role, or "host"
    label: str
    result: str
    working: str = ""


@dataclass
class DeployLog:
    warnings: list[str] = field(default_factory=list)
    assumed: dict[str, Any] = field(default_factory=dict)
    steps: list[Derivation] = field(default_factory=list)

    def fill(self, key: str, value: T | None, default: T) -> T:
        if value is not None:
            return value
        self.assumed[key] = default
        return default

    def warn(self, key: str, text: str) -> None:
        self.warnings.append(f"{key}: {text}")

    def warn_inert(self, key: str, reason: str) -> None:
        """The first reason is enough."""
        if not any(warning.startswith(f"{key}: has no effect") for warning in self.warnings):
            self.warn(key, f"has no effect: {reason}")

    def step(self, section: str, label: str, result: str, working: str = "") -> None:
        self.steps.append(Derivation(section, label, result, working))

    def memory_step(self, section: str, label: str, size_bytes: float, working: str = "") -> None:
        self.step(section, label, format_gib(size_bytes), working)
