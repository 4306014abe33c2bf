"""Why a prompt token was computed and not reused, and what a user can do about it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    name: str
    label: str
    knob: str  # `{role}` is the section of the workers that prefill, `{keeping}` their key for checkpoints

    @property
    def field(self) -> str:
        """Of the kernel's `Row`."""
        return f"{self.name}_misses"

    @property
    def metric(self) -> str:
        return f"{self.name}_miss_tokens"


CAUSES = (
    Cause("new", "never seen before", "none: no cache can hold them"),
    Cause("evicted", "evicted from every tier", "raise host.size, or the GPU pool"),
    Cause("rounding", "lost to block rounding", "lower {role}.block_size or match_unit"),
    Cause("checkpoint", "no window or state kept", "raise host.size, or keep more: {role}.{keeping}"),
    Cause("other_rank", "cached on another rank", "router.policy or affinity, or a shared store"),
)
