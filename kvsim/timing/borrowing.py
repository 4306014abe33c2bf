"""How alike two systems are expected to be, which decides what one borrows from the other.

The logarithm of each coefficient is a shared value plus independent normal effects: one for the GPU's maker, one for
the engine, one for the build, and so on. Fits and ranges both rest on that prior.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvsim.catalog.gpu import vendor_of
from kvsim.catalog.model import Model
from kvsim.spec import PARTS
from kvsim.timing.coefficients import COEFFICIENTS, FITTED
from kvsim.timing.roofline import kernel_of

STEPS = "steps"  # the name of a factor on every part but the front end
Where = tuple[tuple[str, str], ...]  # the labels that a system must have for a factor to apply


@dataclass(frozen=True, order=True)
class System:
    """What a set of coefficients belongs to."""

    model: str
    gpu: str
    engine: str
    architecture: str  # equal for models of one shape, whatever their names
    gpu_family: str
    precision: str
    release: str  # of the engine
    parallelism: str = "tp"  # or "dp", for DP attention in any role
    workload: str = "sessions"  # or "fixed"
    is_front_end_known: bool = True
    attention: str = "dense"

    @property
    def name(self) -> tuple[str, str, str]:
        return self.model, self.gpu, self.engine

    @property
    def labels(self) -> dict[str, str]:
        labels = vars(self) | {"vendor": vendor_of(self.gpu_family)}
        return labels if labels.pop("is_front_end_known") else labels | {"front_end_kind": "unknown"}


def architecture_of(model: Model) -> str:
    kernels = "+".join(sorted({kernel_of(layers) for layers in model.attention}))
    return f"{kernels}-{model.layers}x{model.hidden_size}-{model.experts}"


def attention_of(model: Model) -> str:
    """Each way of choosing the top k has kernels of its own."""
    sparse = model.sparse_attention
    if sparse is None:
        return "dense"
    return "compressed" if model.traits.is_compressed else "sparse-mla" if sparse.latent_dim else "sparse-gqa"


class Effect(NamedTuple):
    """Systems that agree in `labels` share a factor on each name in `deviations`: a coefficient, a part or STEPS."""

    labels: tuple[str, ...]
    deviations: Mapping[str, float]
    has_outliers: bool = True  # most builds are near their relatives, and a few are far off

    def where(self, labels: Mapping[str, str]) -> Where | None:
        if not all(label in labels for label in self.labels):
            return None
        return tuple((label, labels[label]) for label in self.labels)


def _by_coefficient(scale: float) -> dict[str, float]:
    return {name: scale * COEFFICIENTS[name].deviation for name in FITTED}


def _by_part(steps: float, part: float) -> dict[str, float]:
    """Front ends and launches differ most between builds, and reading weights least."""
    scales = {
        "weights": 0.7,
        "launches": 3.0,
        "prefill_attention": 1.5,
        "decode_attention": 1.5,
    }
    # A front end's delay says nothing of its rate, so each has a factor of its own.
    front_end = {"front_end_ms": 4.0, "rust_token_us": 4.0}
    return {STEPS: steps} | {
        name: part * (scales | front_end).get(name, 1.0) for name in (*PARTS, *front_end)
    }


_OF_EXPERTS = {
    name: 0.2 for name in FITTED if name.startswith(("expert_", "experts_")) and name[-3:] != "_us"
}
_OF_TOP_K = {name: 0.25 for name in FITTED if name.startswith(("sparse_", "indexer_")) and name[-3:] != "_us"}
# Kernels differ by hardware and engine, one operation at a time.
HARDWARE_EFFECTS = (
    Effect(("vendor",), _by_coefficient(0.5), has_outliers=False),
    Effect(("gpu_family",), _by_coefficient(0.35), has_outliers=False),
    Effect(("gpu",), _by_coefficient(0.15), has_outliers=False),
    Effect(("engine",), _by_coefficient(0.35), has_outliers=False),
    Effect(("engine", "gpu_family"), _by_coefficient(0.25), has_outliers=False),
    # Each format of experts has kernels of its own, as has each kind of sparse attention.
    *(
        Effect(("precision", *labels), _OF_EXPERTS, has_outliers=False)
        for labels in ((), ("gpu_family",), ("engine", "gpu_family"))
    ),
    *(
        Effect(("attention", *labels), _OF_TOP_K, has_outliers=False)
        for labels in ((), ("engine",), ("gpu_family",))
    ),
)
# Random tokens route otherwise than text, and a fixed-length run's TTFT includes a cold start.
_BY_WORKLOAD = {"front_end_ms": 0.6, "front_end_steps": 0.4, "routing_evenness": 0.4, "launch_layer_us": 0.2}
USE_EFFECTS = (
    Effect(("workload",), _BY_WORKLOAD),
    Effect(("workload", "engine"), _BY_WORKLOAD),
    Effect(("engine", "parallelism"), _by_part(0.05, 0.1)),
    # A tuned run may have had a Rust front end or a faster tokenizer, which says nothing of a stock server.
    *(
        Effect(("front_end_kind", "engine", *labels), {"python_token_us": 0.35})
        for labels in (
            (),
            ("parallelism",),
            ("parallelism", "release"),
            ("architecture",),
            ("architecture", "parallelism", "gpu_family"),
        )
    ),
)
# What is particular to a model or a build is a small factor on whole parts of the time.
BUILD_EFFECTS = (
    Effect(("architecture",), _by_part(0.05, 0.1) | {"python_token_us": 0.2}),  # by its tokenizer
    Effect(("architecture", "engine", "vendor"), _by_part(0.05, 0.1)),
    Effect(("architecture", "engine", "parallelism"), _by_part(0.05, 0.1)),
    Effect(("architecture", "engine", "gpu_family", "precision"), _by_part(0.05, 0.1)),
    Effect(("architecture", "engine", "gpu", "precision", "release"), _by_part(0.05, 0.1)),
)
# Layouts and flags differ within a build.
SWEEP_EFFECT = Effect(("sweep",), _by_part(0.03, 0.07) | {"python_token_us": 0.2})

_PART_OF = np.array([COEFFICIENTS[name].part or "" for name in FITTED])
# What a factor of each name adds to the log times.
DIRECTIONS = {
    STEPS: (~np.isin(_PART_OF, ("", "front_end"))).astype(float),
    **{part: np.isin(_PART_OF, part).astype(float) for part in PARTS},
    **dict(zip(FITTED, np.eye(len(FITTED)), strict=True)),
}
