"""What `deploy` writes down as it works: warnings, the defaults that it filled in, and its arithmetic."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Derivation:
    """One line of arithmetic."""

    section: str  # a role, or "host"
    label: str
    result: str
    working: str = ""


def inert_warning(key: str, reason: str) -> str:
    return f"{key}: has no effect: {reason}"


@dataclass
class DeployLog:
    warnings: list[str] = field(default_factory=list)
    inert: dict[str, str] = field(default_factory=dict)  # the keys that have no effect, with the reason
    assumed: dict[str, Any] = field(default_factory=dict)
    derivations: list[Derivation] = field(default_factory=list)

    def fill(self, key: str, value: T | None, default: T) -> T:
        if value is not None:
            return value
        self.assumed[key] = default
        return default

    def warn(self, key: str, text: str) -> None:
        self.warnings.append(f"{key}: {text}")

    def warn_inert(self, key: str, reason: str) -> None:
        """The first reason is enough."""
        if key not in self.inert:
            self.inert[key] = reason
            self.warnings.append(inert_warning(key, reason))

    def derive(self, section: str, label: str, result: str, working: str = "") -> None:
        self.derivations.append(Derivation(section, label, result, working))
