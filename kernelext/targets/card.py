"""A Card holds what a compiler needs to know about a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    arch: str  # "sm_90", "gfx942" or "apple"
    cores: int  # multiprocessors, compute units or GPU cores
    threads_per_core: int = 2048
    warp_size: int = 32
    shared_bytes: int = 0  # the most that one block can ask for
    l2_bytes: int = 0
    memory_bytes: int = 0
    gigabytes_per_second: int = 0  # this field and the next two are for XLA's cost model
    gigahertz: float = 0
    fpus_per_core: int = 0

    @property
    def capability(self) -> tuple[int, int]:
        """Return what `torch.cuda.get_device_capability` would, such as (9, 4) for gfx942."""
        if self.arch.startswith("gfx"):
            return int(self.arch[3:-2]), int(self.arch[-2], 16)
        return divmod(int(self.arch.removeprefix("sm_")), 10)
