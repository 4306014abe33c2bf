"""The lengths that a run reports, which tell whether it can have played a given workload."""

from collections.abc import Mapping
from dataclasses import dataclass

CHANCE_HITS = 0.05  # a chat template and a warm-up request give a few


@dataclass(frozen=True)
class Lengths:
    """Means over the requests. Each is None where it is unknown."""

    input_tokens: float | None = None
    output_tokens: float | None = None
    input_per_output: float | None = None
    shows_reuse: bool = False  # whether prompts were found in a cache

    @classmethod
    def of(cls, figures: Mapping[str, float | None]) -> "Lengths":
        """From measured or simulated metrics. The two throughputs give the ratio, and so a missing length."""
        prompt = figures.get("mean_input_tokens") or figures.get("p50_input_tokens")
        reply = figures.get("mean_output_tokens")
        total, output = figures.get("total_tokens_per_s"), figures.get("output_tokens_per_s")
        ratio = total / output - 1 if total and output and total > output else None
        if ratio:
            prompt, reply = prompt or (reply and reply * ratio), reply or (prompt and prompt / ratio)
        hits = (figures.get("gpu_hit") or 0) + (figures.get("host_hit") or 0)
        reuse = max(hits, figures.get("theoretical_hit") or 0)
        return cls(prompt or None, reply or None, ratio, reuse > CHANCE_HITS)

    @property
    def is_known(self) -> bool:
        return bool(self.input_tokens or self.output_tokens or self.input_per_output)

    def conflict(self, played: "Lengths", most_apart: float) -> str | None:
        """The first of its figures that differs from the workload's by more than that factor."""
        for what, own, other in (
            ("input tokens a request", self.input_tokens, played.input_tokens),
            ("output tokens a request", self.output_tokens, played.output_tokens),
            ("input tokens for each output token", self.input_per_output, played.input_per_output),
        ):
            if own and other and max(own / other, other / own) > most_apart:
                return f"it had {own:,.0f} {what}, and the workload has {other:,.0f}"
        return None
