"""This module holds the time model's constants: how near each card comes to its data sheet.

`FITTED` and `KERNELS` are printed by `benchmarks/estimates.py --fit`, from times that NeuSight and
KernelBench measured. docs/estimates.md has the credit. Everything else here is assumed.
"""

from collections.abc import Mapping
from typing import NamedTuple

from kernelext.targets.card import Card


class Shares(NamedTuple):
    """Shares say how much of a card's peaks its kernels reach, and what else slows them."""

    memory: float = 0.85  # of the bandwidth
    rows: float = 0.92  # what is left of that for a reduction
    product: float = 0.7  # of the float32 peak
    ramp: float = 24  # starting and storing a tile costs as much as this much more depth
    narrow: float = 0.3  # how much slower a tile of 64 by 64 is than one of 128 by 128
    batched: float = 1  # the speed of a batch of float32 products, as a share of one product's
    direct: float = 0.7  # the same for a float32 convolution
    winograd: float = 0.6  # the same for the multiplications in cuDNN's one Winograd kernel
    transform: float = 0.5  # the share of the bandwidth that Winograd's separate transforms reach
    exposed: float = 0.15  # the share of a float32 product's loads that its arithmetic doesn't hide
    burst: float = 0.01  # the time that arithmetic saves at first, before a power limit sets in
    bias: float = 0.5  # what a bias adds to a float32 product, as a share of storing its result
    tensor: float = 0.8  # of the tensor cores' peaks; this one is never fitted


class Kernels(NamedTuple):
    """These describe libraries' kernels. They are fitted on the H100, and used for every card."""

    place: float = 100  # the issue slots that it takes to find an element by its strides
    tap: float = 28  # the slots for each element of a window
    operation: float = 1.3  # the slots for each operation of a generated kernel
    trip: float = 0.5  # the microseconds that a thread waits for memory
    convolution: float = 0.75  # a convolution's speed on tensor cores, as a share of a product's
    volume: float = 0.25  # what is left of that for the data of a 3D convolution without strides
    volume_direct: float = 0.8  # what is left of `direct` for a 3D convolution
    stored: float = 0.5  # the share of a transpose that it costs to store a result channels first
    strided: float = 0.6  # the speed for the data of a convolution with strides, as a share


KERNELS = Kernels(95.7, 31.9, 1.33, 0.495, 0.655, 0.23, 0.608, 0.298, 0.538)
FITTED: Mapping[str, Shares] = {
    "NVIDIA H100": Shares(
        0.894, 0.972, 0.772, 37.6, 0.305, 1.08, 0.7, 0.6, 0.5, 0.0826, 0.000238, 0.0795
    ),
    "NVIDIA A100 80GB PCIe": Shares(
        0.857, 0.909, 0.914, 8.18, 0.114, 1.05, 0.682, 0.645, 0.223, 0.0221, 0.00197, 0.0202
    ),
    "NVIDIA A100-PCIE-40GB": Shares(
        0.876, 0.948, 0.816, 9.19, 0.116, 1.07, 0.7, 0.6, 0.5, 0.0328, 0.0279, 0.0195
    ),
    "NVIDIA L4": Shares(0.782, 1.01, 0.303, 11.9, 0.125, 0.901, 0.7, 0.6, 0.5, 0.255, 0.13, 1.0),
    "Tesla T4": Shares(
        0.747, 0.983, 0.497, 1.5, 0.223, 1.01, 1.06, 0.866, 0.622, 0.473, 0.119, 0.593
    ),
}
# For each family of kernels that was measured on a card: the factors on an estimate between which
# four of five measured times lay.
RANGES: Mapping[str, Mapping[str, tuple[float, float]]] = {
    "NVIDIA H100": {
        "TF32 convolutions": (0.8, 1.4),
        "float32 products": (0.956, 1.137),
        "pointwise work": (0.976, 1.302),
        "reductions": (0.923, 1.193),
        "sliding windows": (0.762, 1.622),
    },
    "NVIDIA A100 80GB PCIe": {
        "float32 convolutions": (0.8, 1.753),
        "float32 products": (0.966, 1.061),
        "pointwise work": (0.979, 1.111),
        "reductions": (0.919, 1.432),
    },
    "NVIDIA A100-PCIE-40GB": {
        "float32 products": (0.923, 1.088),
        "pointwise work": (0.982, 1.032),
        "reductions": (0.94, 1.411),
    },
    "NVIDIA L4": {
        "float32 products": (0.686, 1.181),
        "pointwise work": (0.994, 1.006),
        "reductions": (0.96, 1.036),
    },
    "Tesla T4": {
        "float32 convolutions": (0.8, 1.577),
        "float32 products": (0.653, 1.183),
        "pointwise work": (0.971, 1.021),
        "reductions": (0.949, 1.301),
    },
}

# These have the chip of a board that was measured, and take its constants.
_SAME_CHIP = {
    **dict.fromkeys(("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H200"), "NVIDIA H100"),
    **dict.fromkeys(("NVIDIA A100", "NVIDIA A100-SXM4-80GB"), "NVIDIA A100 80GB PCIe"),
    "NVIDIA A100-SXM4-40GB": "NVIDIA A100 80GB PCIe",
}
# Large half-precision products are commonly reported to reach these shares of the peak. The T4 and
# the L4 have about 70 W, and lower their clocks to stay within that.
_TENSOR = {"T4": 0.4, "L4": 0.55, "L40S": 0.65, "A10G": 0.92, "A100": 0.88, "H100": 0.74}
_TENSOR |= {"H200": 0.74, "B200": 0.66, "4090": 0.98, "5090": 1.0, "MI300X": 0.5}
_UNMEASURED = {
    "NVIDIA L40S": Shares(memory=0.78, product=0.52),
    "NVIDIA A10G": Shares(memory=0.8, product=0.6),
    "NVIDIA B200": Shares(product=0.85),
    "AMD Instinct MI300X": Shares(memory=0.72, product=0.6),
}


def measured_board(card: Card) -> str | None:
    """Return the name of the board whose measurements stand for this card, if there is one."""
    return card.name if card.name in FITTED else _SAME_CHIP.get(card.name)


def shares(card: Card) -> Shares:
    board = measured_board(card)
    found = FITTED[board] if board else _UNMEASURED.get(card.name, Shares())
    words = card.name.replace("-", " ").split()
    return found._replace(tensor=next((_TENSOR[w] for w in words if w in _TENSOR), found.tensor))
