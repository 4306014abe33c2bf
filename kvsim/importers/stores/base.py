"""One role's server as the readers of its stores see it, and what they share."""

from dataclasses import dataclass

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.engines.arguments import Server, Translation
from kvsim.importers.launch import Launch
from kvsim.spec import Parallelism


@dataclass(frozen=True)
class RoleStores:
    launch: Launch
    server: Server
    model: Model
    gpu: Gpu
    parallelism: Parallelism
    tier: Translation  # which the readers write to

    @property
    def latent_copies(self) -> int:
        """Of the GPUs of a rank that hold the same latent KV, only the first stores it."""
        return self.parallelism.tp if self.model.attention[0].latent_dim else 1

    @property
    def writers(self) -> int:
        """The role's processes that store KV."""
        return self.parallelism.gpus // self.latent_copies

    def put_disk(self, size_bytes: float | None, *, is_shared: bool = False) -> None:
        """No flag says what lies behind a path, so the device is a guess. Without a size, one of them is the disk."""
        device, what = ("shared-fs", "a shared file system") if is_shared else ("nvme-pcie5", "a local drive")
        sized = "" if size_bytes else ", or its size"
        self.tier.guess("disk.device", device, f"no flag gives the disk's speed{sized}; taken to be {what}")
        self.tier.put("disk.size", round(size_bytes) if size_bytes else None)

    def put_no_dram(self) -> None:
        """KV goes to the disk, and DRAM only stages it."""
        self.tier.put("host.size", 0)
