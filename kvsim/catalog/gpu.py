"""A GPU and the node around it."""

from dataclasses import dataclass, field
from typing import Literal

from kvsim.util.errors import InputError
from kvsim.util.fields import Bytes, BytesPerSecond, Count, Label, Number

# Blackwell's RTX cards have other tensor cores than its data-centre GPUs, and run other kernels.
GpuFamily = Literal["ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "cdna3", "cdna4", "other"]


def vendor_of(family: str) -> str:
    return "amd" if family.startswith("cdna") else "nvidia"


@dataclass(frozen=True)
class Gpu:
    """Links are for one GPU in one direction, in bytes a second."""

    name: Label
    memory: Bytes  # as the engine sees it
    memory_bandwidth: BytesPerSecond
    bf16_tflops: Number  # dense
    fp8_tflops: Number = 0.0  # 0: the GPU lacks the format
    fp4_tflops: Number = 0.0
    family: GpuFamily = "other"
    scale_up_bandwidth: BytesPerSecond = 64e9
    scale_up_gpus: Count = 8
    network_bandwidth: BytesPerSecond = 50e9
    host_bandwidth: BytesPerSecond = 52e9  # as copies achieve it
    transfer_bandwidth: BytesPerSecond | None = None  # as paged KV transfers achieve it between nodes
    gpus_per_node: Count = 8
    node_dram: Bytes | None = None
    dollars_per_hour: Number | None = None  # to own, at a hyperscaler's costs
    sources: dict[str, str] = field(default_factory=dict, compare=False)
    estimated: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if not (self.memory and self.bf16_tflops):
            raise InputError("memory and bf16_tflops must be above 0")

    def flops_per_s(self, dtype: str) -> float:
        """The peak for weights of this type. A format that the GPU lacks is widened to BF16."""
        native = {"fp8": self.fp8_tflops, "nvfp4": self.fp4_tflops, "mxfp4": self.fp4_tflops}
        # Every GPU with tensor cores has INT8 at twice the rate of BF16, and FP32 runs without them.
        native |= {"int8": 2 * self.bf16_tflops, "fp32": self.bf16_tflops / 16}
        return (native.get(dtype) or self.bf16_tflops) * 1e12
