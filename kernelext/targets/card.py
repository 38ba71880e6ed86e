"""A Card holds what a compiler and an estimate need to know about a GPU."""

from dataclasses import dataclass
from typing import NamedTuple


class Peaks(NamedTuple):
    """Peaks are in TFLOP/s, for dense products. Zero means that the card has no unit for a type."""

    float64: float = 0
    float32: float = 0
    tf32: float = 0
    float16: float = 0  # with sums in float32, as both frameworks ask for
    bfloat16: float = 0
    float8: float = 0
    int8: float = 0


@dataclass(frozen=True)
class Card:
    name: str
    arch: str  # "sm_90", "gfx942" or "apple"
    cores: int  # multiprocessors, compute units or GPU cores
    threads_per_core: int = 2048
    warp_size: int = 32
    shared_bytes: int = 0  # the most that one block can ask for
    l2_bytes: int = 0
    memory_bytes: int = 0  # what programs can have, which is less than the maker's figure
    gigabytes_per_second: int = 0
    gigahertz: float = 0
    fpus_per_core: int = 0
    peaks: Peaks = Peaks()  # noqa: RUF009 - it is a tuple
    link_gigabytes_per_second: int = 0  # to other cards, in one direction
    source: str = ""  # of these figures
    bus_bits: int = 0  # the width of its memory's bus

    @property
    def capability(self) -> tuple[int, int]:
        """Return what `torch.cuda.get_device_capability` would, such as (9, 4) for gfx942."""
        if self.arch.startswith("gfx"):
            return int(self.arch[3:-2]), int(self.arch[-2], 16)
        return divmod(int(self.arch.removeprefix("sm_")), 10)

    @property
    def for_triton(self) -> tuple[str, str | int, int]:
        """Return the arguments of Triton's `GPUTarget`."""
        if self.arch.startswith("gfx"):
            return "hip", self.arch, self.warp_size
        return "cuda", int(self.arch.removeprefix("sm_")), self.warp_size
